import dataclasses

import numpy as np
import pytest

from caps_jax.config import defaults
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from caps_jax.training.program import Program
from tests import tiny


def chosen(dataset=None, /, **given):
    return defaults.resolve(defaults.choose_model(given, {}), dataset or tiny.mnist())


def test_the_configs_own_defaults_are_the_papers_network_on_mnist():
    assert chosen() == Config(task="classification", max_shift=2)
    assert Config().max_shift == 0


def test_a_model_brings_its_own_defaults_and_a_flag_overrules_them():
    efficient, deep = chosen(model="efficient"), chosen(model="deep", class_dim=5, epochs=1.0)
    assert (efficient.routing, efficient.primary_types) == ("self_attention", 16)
    assert (deep.decoder, deep.class_dim, deep.epochs) == ("deconv", 5, 1)
    assert (chosen(routing="em").model, chosen(model="matrix").routing) == (
        "capsnet",
        "self_routing",
    )
    assert chosen(model="deep", routing="inverted_attention").loss == "cross_entropy"


SUBCLASSES = """
import jax.numpy as jnp

import caps_jax

class Wide(caps_jax.DeepCaps):
    def __init__(self, image_shape, num_classes, *, primary_types=16, **options):
        super().__init__(image_shape, num_classes, primary_types=primary_types, **options)

class Attending(caps_jax.EfficientCapsNet):
    def __init__(self, image_shape, num_classes, *, routing="inverted_attention", **options):
        super().__init__(image_shape, num_classes, routing=routing, **options)

def mean(votes, iters):
    return caps_jax.squash(votes.mean(1))

class Objects(caps_jax.CapsNet):
    def __init__(self, *sizes, routing=mean, dtype=jnp.float32, **options):
        super().__init__(*sizes, routing=routing, dtype=dtype, **options)

class Named(caps_jax.CapsNet):
    def __init__(self, *sizes, routing="subclasses:mean", **options):
        super().__init__(*sizes, routing=routing, **options)

class Same(caps_jax.CapsNet):
    pass
"""


@pytest.fixture
def subclasses(tmp_path, monkeypatch):
    (tmp_path / "subclasses.py").write_text(SUBCLASSES)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_default_that_is_an_object_is_never_replaced_in_silence(subclasses):
    with pytest.raises(RunError, match="default of routing in subclasses:Objects is an object"):
        chosen(model="subclasses:Objects")
    assert chosen(model="subclasses:Objects", routing="dynamic").dtype == "float32"
    assert chosen(model="subclasses:Named").routing == "subclasses:mean"


def test_a_subclass_keeps_the_defaults_that_it_states_and_takes_the_rest_from_its_base(subclasses):
    def differences(own, built_in, **given):
        ours, theirs = vars(chosen(model=own, **given)), vars(chosen(model=built_in, **given))
        return {name: x for name, x in ours.items() if name != "model" and x != theirs[name]}

    assert differences("subclasses:Wide", "deep") == {"primary_types": 16}
    assert differences("subclasses:Wide", "deep", primary_types=4) == {}
    assert differences("subclasses:Same", "capsnet", dataset="digits/") == {}
    attending = chosen(model="subclasses:Attending")
    assert (attending.routing, attending.loss) == ("inverted_attention", "cross_entropy")


def test_matrix_capsules_refuse_a_routing_of_vectors():
    with pytest.raises(RunError, match="self_routing"):
        Program(chosen(model="matrix", routing="dynamic"), tiny.mnist())


def test_several_labels_need_a_loss_with_a_threshold():
    data = tiny.mnist()
    several = dataclasses.replace(data, train=Split(data.train.images[:9], np.eye(9, 10) > 0))
    assert chosen(model="matrix").loss == "spread"
    assert chosen(several, model="matrix").loss == "margin"


@pytest.mark.parametrize(
    ("match", "count"), [("capsnet", 6_804_224), ("efficient", 161_824), ("matrix", 130_984)]
)
def test_the_matched_cnn_has_the_size_and_the_budget_of_its_match(match, count):
    cnn, capsules = chosen(model="matched_cnn", match=match), chosen(model=match)
    assert Program(cnn, tiny.mnist()).parameters == pytest.approx(count, rel=0.01)
    assert (cnn.epochs, cnn.batch_size) == (capsules.epochs, capsules.batch_size)


@pytest.mark.parametrize(
    ("given", "idle"),
    [
        ({"model": "cnn", "routing": "em", "dropout": 0.1, "match": "deep"}, "--routing, --match"),
        ({"routing": "uniform", "routing_iters": 2, "seed": 1}, "--routing_iters"),
        ({"model": "matched_cnn", "primary_types": 4, "hidden_types": 4}, "--hidden_types"),
        ({"stem": "downsampling", "conv_gain": 2.0}, "--conv_gain"),
        ({"decoder": "deconv", "decoder_hidden": "4"}, "--decoder_hidden"),
        (
            {"model": "cnn", "m_plus": 0.8, "reconstruction_weight": 1.0},
            "--m_plus, --reconstruction_weight",
        ),
        ({"model": "matched_cnn", "routing_iters": 2}, "--routing_iters"),
        ({"routing": "em", "routing_iters": 3, "eval_routing_iters": 1}, None),
    ],
)
def test_flags_without_effect_are_named(given, idle):
    lines = plan_run(given, tiny.mnist()).notes
    assert [line.split(": ")[1] for line in lines] == ([idle] if idle else [])


def test_a_flag_without_effect_does_not_make_another_run():
    one, three = (plan_run({"model": "cnn", "routing_iters": n}, tiny.mnist()) for n in (1, 3))
    assert (one.description, one.config.workdir) == (three.description, three.config.workdir)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_decoder_stays_in_proportion_on_large_images(channels):
    images = np.random.default_rng(0).integers(256, size=(4, 224, 224, channels), dtype=np.uint8)
    split = Split(images, np.arange(4) % 2)
    data = Dataset("large", ("a", "b"), split, split, split)
    assert Program(chosen(data, dataset="large"), data).parameters < 6e6
