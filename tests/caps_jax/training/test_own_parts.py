"""A user's loss, further terms, optimiser, augmentation and callback, given to `fit`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax
from caps_jax.config import parts, user_code
from caps_jax.runs.description import identity_key
from caps_jax.training.step import without_traced_settings
from tests import shapes, tiny

DATA = shapes.coloured(60, (8, 8))
SETTINGS = tiny.SETTINGS | {"decoder": "none"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(**settings):
    return caps_jax.fit(DATA, **SETTINGS | settings)


def weights(run):
    return tiny.weights(run.path, trust_code=True)


def margin(output, targets, m_plus=0.9):
    return caps_jax.margin_loss(output.lengths, targets, m_plus=m_plus)


def adam(learning_rate):
    assert callable(learning_rate)
    return optax.adam(learning_rate, b2=0.99)


def unchanged(key, image):
    return image


@pytest.mark.slow
def test_copies_of_the_built_in_parts_train_as_those_do_and_the_callback_gets_the_log():
    common = {"m_plus": 0.8, "weight_decay": 0.1, "class_weights": "balanced", "clip_norm": 1.0}
    lines = []
    own = {"loss": margin, "optimizer": adam, "augment": unchanged}
    run = fit(**own, **common, callback=lambda step, x: lines.append({"step": step} | x))
    built_in = fit(**common)
    assert_allclose(weights(run), weights(built_in), atol=1e-5)
    assert lines == tiny.metrics(run.path)
    assert lines[0]["own_loss"] == pytest.approx(tiny.metrics(built_in.path)[0]["margin_loss"])
    again = [caps_jax.evaluate(x.path, DATA, trust_code=True)["test_loss"] for x in (run, built_in)]
    assert again[0] == pytest.approx(again[1], 1e-3)


class Probe(nnx.Module):
    """Logs the mean and the spread of the first pixel, and is paid for a large `free`."""

    def __init__(self, image_shape, num_classes, *, rngs, name="prize"):
        self.linear, self.name = nnx.Linear(3, num_classes, rngs=rngs), name
        self.free = nnx.Param(jnp.zeros(()))
        self(jnp.zeros((1, *image_shape)))

    def __call__(self, images):
        self.sow(caps_jax.AuxLoss, "pixel", images[:, 0, 0, 0])
        for _ in range(2):
            self.sow(caps_jax.AuxLoss, self.name, 1 - self.free[...])
        return self.linear(images.mean((1, 2)))


def random_shade(key, image, least=10.0):
    return jnp.full_like(image, least + jax.random.uniform(key))


@pytest.mark.slow
def test_further_terms_are_trained_and_logged_and_the_augmentation_is_for_training_alone():
    run = caps_jax.fit(
        DATA,
        model=Probe,
        augment=random_shade,
        scale_input=False,
        steps=6,
        batch_size=8,
        log_every=1,
    )
    steps = [x for x in tiny.metrics(run.path) if "loss" in x]
    for x in steps:
        assert x["loss"] == pytest.approx(x["cross_entropy_loss"] + x["pixel"] + x["prize"])
    assert steps[0]["prize"] == 2 > steps[-1]["prize"]
    shades = [x["pixel"] for x in steps]
    assert len({*shades}) == 6 and all(10.2 < x < 10.8 for x in shades)  # means of 8 draws
    assert run.result["test_loss"] < 2
    run.model.predict(DATA[0][:2])
    assert not nnx.state(run.model, caps_jax.AuxLoss)


def two_momenta(learning_rate):
    return optax.chain(optax.trace(0.9), optax.trace(0.5), optax.sgd(learning_rate))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [two_momenta, optax.adafactor, optax.contrib.muon])
def test_any_state_of_an_optimiser_resumes(optimizer):
    run = fit(optimizer=optimizer, average=0.5)
    whole = weights(run)
    (run.path / "result.json").unlink()
    shutil.rmtree(run.path / "checkpoints/6")
    assert_array_equal(weights(fit(optimizer=optimizer, average=0.5)), whole)


def test_an_optimiser_of_optax_has_one_name_and_takes_the_weight_decay():
    assert user_code.register(optax.adamw) == "optax:adamw"
    usual, given = (tiny.plan(optimizer="optax:adamw", **x) for x in ({}, {"weight_decay": 0.5}))
    assert usual.description.options["optimizer"]["weight_decay"] == 1e-4
    shared = without_traced_settings(given.config)
    assert parts.option_values(shared, "optimizer")["weight_decay"] == 0.5


def test_the_options_and_the_code_are_part_of_the_identity():
    def key(**flags):
        return identity_key(tiny.plan(**flags).description)

    shade, same = map(user_code.register, (random_shade, unchanged))
    keys = [key(), key(augment=same), key(augment=shade), key(augment=shade, least=1)]
    assert len({*keys}) == 4
    assert key(augment="none") == keys[0]
    assert key(optimizer="optax:radam") == key(optimizer="optax:radam", adam_b1=0.5)


def mean_loss(output, targets):
    return margin(output, targets).mean()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": mean_loss}, r"a loss for each example, \(2,\), got \(\)"),
        ({"loss": lambda output: output}, r"must take \(output, targets\)"),
        ({"augment": lambda key, x: x[1:]}, "must keep an example's shape"),
        ({"augment": lambda key, x, flip=True: x}, "the option flip .* rename it"),
        ({"optimizer": optax.adam(0.1)}, "give optax.radam, and not"),
        ({"optimizer": lambda rate: 1}, "must return an optax transformation"),
        (
            {"optimizer": optax.adam, "augment": lambda key, x, eps=1.0: x, "eps": 0.1},
            "--eps is an option of --optimizer and of --augment",
        ),
        ({"model": Probe, "name": "accuracy"}, "give the AuxLoss another name"),
        ({"callback": "wandb"}, "callback must be a function"),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(**settings)
    assert not list(tmp_path.glob("runs/*"))


def test_two_lambdas_in_one_call_stay_two_parts():
    run = fit(loss=lambda output, targets: margin(output, targets), augment=lambda key, x: x)
    training = json.loads((run.path / "config.json").read_text())["training"]
    assert training["loss"] != training["augment"]


def flip_both(key, example):
    return tuple(x[::-1] for x in example)


def pixel_loss(output, targets):
    return jnp.square(output.probabilities - targets).mean((1, 2, 3))


@pytest.mark.slow
def test_in_segmentation_an_example_is_an_image_with_its_mask():
    masks = np.zeros((60, 8, 8), np.uint8)
    masks[:, :2, 3:6] = 1
    np.savez("masks.npz", images=DATA[0], masks=masks)
    settings = {"model": "unet", "conv_features": 2, "steps": 2, "batch_size": 8}
    run = caps_jax.fit("masks.npz", **settings, augment=flip_both, loss=pixel_loss)
    assert 0 < run.result["test_loss"] < 1
    with pytest.raises(ValueError, match="a pair of an image and its one-hot mask"):
        caps_jax.fit("masks.npz", **settings, augment=random_shade)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "routing"), [("capsnet", "dynamic"), ("matrix", "vb")])
def test_each_layer_is_probed_and_can_be_inspected(model, routing):
    sizes = {"hidden_caps": [(5, 3), (4, 2)], "hidden_types": 2, "decoder": "dense"}
    run = fit(model=model, routing=routing, **sizes)
    probe = next(x for x in tiny.metrics(run.path) if "dead_primary" in x)
    assert {"dead_hidden_1", "dead_hidden_2", "dead_classes"} < probe.keys()
    assert json.loads((run.path / "config.json").read_text())["arguments"]["routing"] == routing

    image = DATA[0][0]
    layers, output = run.model.inspect(image), run.model(image)
    inner = ["hidden.0", "hidden.1"] if model == "capsnet" else ["first", "second"]
    assert [*layers] == ["primary", *inner, "classes"]
    classes = layers["classes"]
    assert_allclose(classes.activations, output.lengths, atol=1e-5)
    iters = run.model.network.classes.iters
    assert classes.couplings.shape == (iters, layers[inner[1]].activations.size, 3)
    assert_allclose(classes.couplings.sum(-1), 1, 1e-5)
    best = int(classes.activations.argmax())
    if model == "matrix":
        with pytest.raises(ValueError, match="no decoder"):
            run.model.decode(classes.poses[best], best)
        return
    for label in (best, run.model.class_names[best]):
        drawn = run.model.decode(classes.poses[best], label)
        assert_allclose(drawn, output.reconstructions, atol=1e-5)
    with pytest.raises(ValueError, match="label must be"):
        run.model.decode(classes.poses[best], 3)
