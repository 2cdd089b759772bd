"""The backbones against their publishers' own code, on the published weights."""

import sys
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
from flax import nnx

from caps_jax.models.backbones import hub
from caps_jax.models.backbones.backbone import Backbone

pytestmark = pytest.mark.pretrained

MEAN, STD = np.float32([[[[0.485, 0.456, 0.406]]]]), np.float32([[[[0.229, 0.224, 0.225]]]])


def by_timm(repository, x, monkeypatch):
    """timm imports torchvision for its transforms, which are not used here."""
    with monkeypatch.context() as patch:
        for name in ("", ".transforms", ".transforms.functional", ".ops", ".ops.misc", ".datasets"):
            patch.setitem(sys.modules, f"torchvision{name}", MagicMock())
        sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("Unused", (), {})
        sys.modules["torchvision.transforms"].RandomCrop = object
        import timm

        model = timm.create_model(f"hf-hub:{repository}", pretrained=True).eval()
    return model.forward_features(x).permute(0, 2, 3, 1)


def by_transformers(repository, x, _):
    import transformers

    tokens = transformers.Dinov2Model.from_pretrained(repository).eval()(x).last_hidden_state
    return tokens[:, 1:].reshape(len(x), x.shape[2] // 14, x.shape[3] // 14, -1)


@pytest.mark.parametrize(
    ("repository", "theirs"),
    [
        ("facebook/dinov2-small", by_transformers),
        ("timm/resnet18.a1_in1k", by_timm),
        ("timm/resnet50.a1_in1k", by_timm),
    ],
)
def test_the_features_are_the_publishers(repository, theirs, monkeypatch):
    import torch

    about = hub.describe(f"hf:{repository}")
    assert about["side"] == 224
    for shape in ((224, 224, 3), (75, 130, 1)):
        coarse = jax.random.uniform(jax.random.key(0), (2, 20, 20, shape[2]))
        images = np.array(jax.image.resize(coarse, (2, *shape), "linear"))
        ours = Backbone(about, shape)
        nnx.update(ours, {"weights": hub.weights(f"hf:{repository}", ours)})
        with torch.no_grad():
            x = torch.from_numpy((images - MEAN) / STD).permute(0, 3, 1, 2)
            expected = theirs(repository, x, monkeypatch).numpy()
        error = np.abs(nnx.jit(Backbone.__call__)(ours, images) - expected).max()
        assert error < 2e-5 * np.abs(expected).max()
