"""With default flags, a run learns what is plain, in any units, and says so if it has not."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.config.networks import network_spec
from caps_jax.data.sources.arrays import InMemory
from caps_jax.training.planning import plan_run
from tests import shapes

SMALL = {"conv_features": 16, "primary_types": 4, "primary_dim": 4, "class_dim": 4}
SMALL |= {"batch_size": 32, "decoder": "none"}
LABELS = np.arange(400) % 2
LEVELS = np.random.default_rng(0).integers(101, size=(60, 12, 12))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spots(background, spot, noise):
    """Every other image has a spot at a random place."""
    rng = np.random.default_rng(0)
    images = background + rng.uniform(-noise, noise, (400, 20, 20))
    for image in images[1::2]:
        top, left = rng.integers(2, 14, 2)
        image[top : top + 4, left : left + 4] += spot
    return images


def networks_input(values, **flags):
    """Returns the first training examples of a run, as its first layer gets them."""
    source = InMemory.of(values, LABELS[:60])
    plan = plan_run(SMALL | flags | {"dataset": source, "workdir": "unused"})
    network = network_spec(plan.config, plan.dataset).shapes()
    examples = plan.dataset.train.images[:8]
    return np.asarray(network.scaling(examples / 255 if examples.dtype == np.uint8 else examples))


@settings(max_examples=12)
@given(dtype=st.sampled_from(["u1", "i1", "u2", "i2", ">u2", "u4", "i8", "f2", "f4", "f8"]))
def test_the_type_of_number_does_not_reach_the_network(dtype):
    assert_allclose(networks_input(LEVELS.astype(dtype)), networks_input(LEVELS), atol=1e-5)


@pytest.mark.parametrize("kind", ["images", "bands", "series"])
@settings(max_examples=8)
@given(exponent=st.floats(-6, 6), offset=st.floats(-1000, 1000))
def test_units_do_not_reach_the_network(kind, exponent, offset):
    shape = {"images": (12, 12), "bands": (6, 6, 4), "series": (72, 2)}[kind]
    values, flags = LEVELS.reshape(60, *shape), {"input": "series"} if kind == "series" else {}
    converted = (values + offset) * 10**exponent
    assert_allclose(networks_input(converted, **flags), networks_input(values, **flags), atol=2e-3)


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_no_augmentation_can_change_a_label(task):
    data = shapes.blobs(36, (32, 32)) if task == "segmentation" else shapes.coloured(36, (32, 32))
    config = plan_run({"dataset": InMemory.of(*data), "task": task, "workdir": "unused"}).config
    assert (config.flip, config.brightness, config.contrast, config.max_turn) == (False, 0, 0, 0)


@pytest.mark.slow
def test_left_is_told_from_right():
    images = np.random.default_rng(0).integers(0, 60, (400, 24, 24, 3), np.uint8)
    rows, columns = np.indices((24, 24))
    arrow = (columns >= 4 + abs(rows - 12)) & (columns < 16)
    images[0::2, arrow], images[1::2, arrow[:, ::-1]] = (220, 40, 40), (220, 40, 40)
    assert caps_jax.fit((images, LABELS), **SMALL, steps=600).result["test_accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("images", [spots(180, -20, 2), spots(2, 12, 2)], ids=["grey", "0..16"])
def test_a_faint_spot_is_learnt(images):
    result = caps_jax.fit((np.uint8(images), LABELS), **SMALL, steps=300).result
    assert result["test_accuracy"] > 0.95 and "not_learnt" not in result


@pytest.mark.slow
def test_when_a_bump_comes_is_learnt():
    rng = np.random.default_rng(0)
    times = np.where(LABELS, 150, 100) + rng.integers(-10, 11, 400)
    series = np.exp(-((np.arange(256) - times[:, None]) ** 2) / 18)
    series += rng.normal(0, 0.05, series.shape)
    run = caps_jax.fit((series, LABELS), input="series", steps=300)
    assert run.result["test_accuracy"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["margin", "cross_entropy"])
def test_a_run_on_noise_says_that_it_has_not_learnt(loss, capsys):
    noise = np.uint8(spots(128, 0, 100))
    run = caps_jax.fit((noise, np.arange(400) % 4 == 0), **SMALL, loss=loss, steps=20)
    said = json.loads(Path(run.path, "result.json").read_text())["not_learnt"]
    assert "no better than a constant answer" in said
    assert said in "".join(capsys.readouterr().out.splitlines()[-3:])


@pytest.fixture(scope="module")
def of_12_bits(tmp_path_factory):
    images = np.uint16(spots(2000, -1000, 1000))
    workdir = tmp_path_factory.mktemp("deep") / "run"
    return caps_jax.fit((images, LABELS), **SMALL, steps=2, workdir=workdir), images


@pytest.mark.parametrize("factor", [16, 4, 2, 1 / 4])
def test_every_command_refuses_data_on_another_scale(factor, of_12_bits):
    run, images = of_12_bits
    other, labels = np.uint16(images[:40, ::-1] * factor), LABELS[:40]
    np.savez("a.npz", x_train=images, y_train=LABELS, x_test=other, y_test=labels)
    commands = [
        lambda: caps_jax.fit("a.npz", **SMALL),
        lambda: caps_jax.evaluate(run.path, (other, labels)),
        lambda: run.model.predict(other),
    ]
    for command in commands:
        with pytest.raises(ValueError, match="--nocheck_scale"):
            command()
    assert len(run.model.predict(other, check_scale=False).labels) == 40
    assert len(run.model.predict(images[:40, ::-1]).labels) == 40


def test_one_dark_picture_is_not_refused():
    run = caps_jax.fit((np.uint8(spots(128, 0, 127)), LABELS), **SMALL, steps=1)
    assert len(run.model.predict(np.uint8(spots(40, 0, 40)[0])).labels) == 1


@pytest.mark.slow
def test_a_run_keeps_the_values_of_its_labels():
    images, labels = shapes.coloured(90)
    np.savez("all.npz", x=images[:60], y=labels[:60] + 1, class_names=list("abc"))
    run = caps_jax.fit("all.npz", **SMALL, steps=100)
    later = np.flatnonzero(labels < 2)[40:]
    assert caps_jax.evaluate(run.path, (images[later], labels[later] + 1))["test_accuracy"] == 1
