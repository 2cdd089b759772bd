"""Runs on a tiny DINOv2 with random weights, in a local folder."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import caps_jax
from caps_jax.models.backbones import dinov2, hub
from caps_jax.models.backbones.backbone import Backbone, key_of
from caps_jax.support.errors import RunError
from caps_jax.training import features, planning
from caps_jax.training.step import Learner, make_task
from experiments import export
from tests import shapes, tiny

DATA = shapes.coloured(60, (12, 17))
FLAGS = {"batch_size": 8, "steps": 4, "primary_types": 2, "class_dim": 4}
CONFIG = {"model_type": "dinov2", "hidden_act": "gelu", "layer_norm_eps": 1e-6, "mlp_ratio": 2}
CONFIG |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG |= {"image_size": 20, "patch_size": 4}
PREPROCESSING = {"crop_size": {"height": 12}, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}


@pytest.fixture
def stem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "dino").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING))
    about = dinov2.describe(CONFIG, lambda _: PREPROCESSING) | {"architecture": "dinov2"}
    backbone, rng = Backbone(about, (4, 4, 3)), np.random.default_rng(0)
    shapes = {name: backbone.weights[key_of(name)].shape for name in backbone.names}
    save_file(
        {k: np.float32(rng.normal(0, 0.3, x)) for k, x in shapes.items()},
        folder / "model.safetensors",
    )
    return folder


def planned(**flags):
    np.savez("data.npz", images=DATA[0], labels=DATA[1])
    return planning.plan_run({"dataset": "data.npz", "stem": "dino"} | flags).config


def moved(run, stem):
    """How far the stem's weights are from the published ones."""
    backbone = run.model.network.stem
    published = hub.weights(str(stem), backbone)
    return max(np.abs(backbone.weights[name][...] - x).max() for name, x in published.items())


@pytest.mark.slow
def test_a_frozen_stem_runs_once_and_the_run_needs_none_of_its_files(stem, monkeypatch):
    compute, seen = Learner.features, []

    def watched(learner, state, images):
        jax.debug.callback(lambda x: seen.extend(map(np.ndarray.tobytes, np.asarray(x))), images)
        return compute(learner, state, images)

    monkeypatch.setattr(Learner, "features", watched)
    run = caps_jax.fit(DATA, stem=stem, **FLAGS)
    assert (run.model.image_shape, moved(run, stem)) == ((8, 12, 3), 0)
    assert (len({*seen}), len(seen)) == (60, 64)  # The last batch is padded.

    monkeypatch.setattr(features, "host_bytes", lambda: 0)
    stepwise = caps_jax.fit(DATA, stem=stem, workdir="stepwise", **FLAGS)
    assert (len(seen), moved(stepwise, stem)) == (64, 0)
    assert_allclose(tiny.weights(stepwise.path), tiny.weights(run.path), atol=1e-5)

    assert caps_jax.fit(DATA, stem=f"hf:{stem.rename('moved')}", **FLAGS).path == run.path
    shutil.rmtree("moved")
    assert caps_jax.evaluate(run.path, DATA)["test_loss"] == pytest.approx(
        run.result["test_loss"], 1e-5
    )
    export.main(export.Settings(workdir=str(run.path), output="model.jax"))
    exported = jax.export.deserialize(bytearray((stem.parent / "model.jax").read_bytes()))
    pixels = run.model.prepare(DATA[0][0])[None]
    assert_allclose(
        exported.call(np.float32(pixels / 255))[0], run.model(pixels).lengths, atol=1e-5
    )


@pytest.mark.slow
def test_a_linear_head_finetunes_the_stem_at_a_lower_rate(stem):
    """Adam's first step moves a weight by the rate."""
    flags = {"batch_size": 8, "steps": 1, "learning_rate": 0.1, "finetune_rate": 0.02}
    run = caps_jax.fit(DATA, stem=stem, model="linear", finetune=True, **flags)
    assert moved(run, stem) == pytest.approx(0.002, rel=1e-3)
    assert_allclose(abs(run.model.network.read_out.bias[...]), 0.1, rtol=1e-3)
    assert_array_equal(run.model.predict(DATA[0][:2]).lengths.sum(1).round(5), 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", json.dumps({"model_type": "vit"}), "none of the architectures"),
        ("config.json", "{", "not as published"),
        ("config.json", json.dumps(CONFIG | {"mlp_ratio": 4}), "does not fit its config.json"),
        ("model.safetensors", "version https://git-lfs", "cannot be read"),
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
    ],
)
def test_bad_files_are_named(name, text, message, stem):
    (stem / name).write_text(text) if text else (stem / name).unlink()
    with pytest.raises(RunError, match=message):
        hub.weights(str(stem), Backbone(hub.describe(str(stem)), (4, 4, 3)))


def test_other_weights_make_another_run(stem):
    before = planned()
    with (stem / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    assert planned().workdir != before.workdir
    augmentation = make_task(before, ("a", "b")).augmentation
    assert (before.decoder, str(augmentation)) == ("none", "no augmentation")


def test_finetuning_and_its_rate_make_other_runs(stem):
    same = FLAGS | {"max_shift": 0, "flip": False, "brightness": 0.0, "contrast": 0.0}
    changes = {}, {"finetune": True}, {"finetune": True, "finetune_rate": 0.5}
    assert len({planned(**same | x).workdir for x in changes}) == 3
