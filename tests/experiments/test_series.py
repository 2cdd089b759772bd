"""Signals, from arrays to a report, predictions and an export."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax
from caps_jax.config.networks import network_spec
from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import InMemory
from caps_jax.training.planning import plan_run
from experiments import export, predict, sweep
from tests import tiny

SERIES = Reading(input="series")
SMALL = {"input": "series", "conv_features": 8, "primary_types": 2, "batch_size": 8}


def waves(count=60, length=70, seed=0, offset=1e3):
    """The second channel's frequency is the class. The channels' units are far apart."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    phases = np.arange(length) * (0.3 + labels[:, None]) + 6 * rng.random((count, 1))
    x = np.dstack([offset + rng.normal(size=phases.shape), 1e-6 * np.sin(phases)])
    x[1:][np.arange(length) >= rng.integers(length // 2, length, (count - 1, 1))] = np.nan
    return x, labels


def padded(x, extra):
    return np.pad(x, [(0, 0), (0, extra), (0, 0)], constant_values=np.nan)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_channel_is_scaled_by_the_training_split_alone():
    def networks_input(x):
        plan = plan_run(SMALL | {"dataset": InMemory.of(x, labels), "workdir": "unused"})
        network = network_spec(plan.config, plan.dataset).shapes()
        return network.scaling(plan.dataset.train.images), plan.dataset.names["test"]

    x, labels = waves(offset=1e9)
    scaled, test_rows = networks_input(x)
    assert_allclose(np.nanmean(scaled, (0, 1)), 0, atol=1e-4)
    assert_allclose(np.nanstd(scaled, (0, 1)), 1, 1e-4)
    x[test_rows] += 2 * (x[test_rows] - np.nanmean(x, (0, 1)))
    assert_allclose(networks_input(x)[0], scaled, atol=1e-5)


def test_further_padding_and_a_lone_channel_axis_change_nothing():
    x, labels = waves()
    same = [x[..., 1:], padded(x[..., 1:], 9), x[..., 1]]
    assert len({load(InMemory.of(y, labels), reading=SERIES).digest for y in same}) == 1


@pytest.mark.parametrize(
    "flags",
    [{}, {"model": "linear"}, {"model": "twin_cnn"}, {"routing": "vb", "standardize": True}],
)
def test_padding_has_no_effect_in_training(flags):
    """A network for longer series has the same weights, and gets the same batch with more NaN."""
    x, labels = waves(length=97)
    plan = plan_run(SMALL | flags | {"dataset": InMemory.of(x, labels), "workdir": "unused"})
    spec, batch = network_spec(plan.config, plan.dataset), plan.dataset.train.images[:6]
    short = spec.build(nnx.Rngs(0))
    long = type(spec)(**vars(spec) | {"image_shape": (105, 2)}).build(nnx.Rngs(0))
    nnx.update(long, nnx.state(short))

    @nnx.jit
    def step(model, x):
        # The timing spans the network's own length.
        weights = nnx.DiffState(0, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("timing"))))
        loss, grads = nnx.value_and_grad(
            lambda m: (m(x).lengths[:, 0] ** 3).sum(), argnums=weights
        )(model)
        return loss, grads, nnx.state(model, nnx.BatchStat)

    results = step(short, batch), step(long, padded(batch, 8))
    for a, b in zip(*map(jax.tree.leaves, results), strict=True):
        assert_allclose(a, b, 2e-3, 2e-5, equal_nan=False)


@pytest.mark.parametrize("value", [0.1, 36.6, 9.81, 0.0])
def test_a_constant_channel_becomes_zero(value):
    x, labels = waves(200)
    x[..., 0] = 0 * x[..., 0] + value
    assert np.nanmax(np.abs(load(InMemory.of(x, labels), reading=SERIES).train.images[..., 0])) == 0


def test_what_a_masked_array_hides_is_padding():
    x, labels = waves()
    masked = np.ma.masked_equal(np.nan_to_num(x, nan=-9999), -9999)
    assert len({load(InMemory.of(y, labels), reading=SERIES).digest for y in (x, masked)}) == 1


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_a_test_split_in_other_units_is_refused(factor):
    (x, labels), (other, _) = waves(), waves(seed=1)
    np.savez("a.npz", x_train=x, y_train=labels, x_test=other * [[[1, factor]]], y_test=labels)
    with pytest.raises(ValueError, match=r"of the test examples, 100% .* the training data"):
        load("a.npz", reading=SERIES)


def test_whole_amounts_are_no_classes():
    with pytest.raises(ValueError, match="regression is not taken"):
        load(InMemory.of(waves(600)[0], 20.0 + np.arange(600) % 60), reading=SERIES)


def with_value(index, value):
    x = waves()[0]
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("x", "flags", "message"),
    [
        (waves()[0].swapaxes(1, 2), {}, r"\[N, C, L\]: use transpose\(0, 2, 1\)"),
        (with_value((7, 3, 0), np.nan), {}, "series 7 has NaN that is not at the end"),
        (with_value(5, np.nan), {}, "series 5 is all NaN"),
        (with_value((2, 0), np.inf), {}, "series 2 has an infinite value"),
        (with_value((3, 5, 0), -9.97e36), {}, r"give --nodata=-9\.97e\+36"),
        ([np.zeros(20 + n) for n in range(60)], {}, "pad series with NaN"),
        (np.zeros((60, 8, 8, 3)), {}, "if these are images, drop --input"),
        (np.zeros((60, 80)), {"input": "images"}, "if these are signals, give --input=series"),
        (waves()[0], {"model": "efficient"}, "series take capsnet, twin_cnn or linear"),
        (waves()[0], {"flip": True}, "--flip is for images"),
        (waves()[0], {"stem": "paper"}, "the paper stem does not take series"),
        (waves()[0], {"decoder": "dense"}, "a decoder draws images"),
        (waves()[0], {"image_size": 32}, "series keep their length"),
        (waves()[0], {"task": "segmentation"}, "is for classification"),
    ],
)
def test_refusals(x, flags, message):
    with pytest.raises(ValueError, match=message):
        caps_jax.fit((x, waves()[1]), **SMALL | flags)


@pytest.mark.slow
def test_a_run_learns_resumes_predicts_scores_and_exports(capsys):
    x, labels = waves()
    np.savez("waves.npz", x=x, y=labels, groups=np.arange(60) // 4)
    settings = SMALL | {"steps": 80, "checkpoint_every": 40, "class_weights": "balanced"}
    run = caps_jax.fit("waves.npz", workdir="run", **settings)
    assert run.result["test_accuracy"] == caps_jax.evaluate("run")["test_accuracy"] == 1
    assert "data:image/png" in (run.path / "report.html").read_text().partition("Routing")[2]
    whole = tiny.weights("run")
    (run.path / "result.json").unlink()
    shutil.rmtree("run/checkpoints/80")
    caps_jax.fit(workdir="run")
    assert_array_equal(tiny.weights("run"), whole)

    new, truth = waves(10, 60, seed=1)
    assert caps_jax.evaluate("run", (new, truth))["test_accuracy"] == 1
    found = run.model.predict(new)
    assert found.labels == [*map(str, truth)]
    trimmed = [y[~np.isnan(y[:, 0])] for y in new]
    assert_array_equal(run.model.predict(trimmed).lengths, found.lengths)
    assert_allclose(run.model(run.model.prepare(trimmed[3])).lengths, found.lengths[3], atol=1e-5)
    assert_allclose(run.model.inspect(new[3])["classes"].activations, found.lengths[3], atol=1e-5)
    with pytest.raises(ValueError, match="cut this into windows"):
        run.model.predict(np.zeros((100, 2)))
    with pytest.raises(ValueError, match="--nocheck_scale"):
        run.model.predict(new * 1000)
    with pytest.raises(ValueError, match="--nocheck_scale"):
        run.model.predict(new * [[[1, 1e-3]]])
    assert_array_equal(run.model.predict(trimmed[3].tolist()).lengths[0].argmax(), truth[3])
    capsys.readouterr()
    predict.main(predict.Settings(workdir="run", paths=("waves.npz",)))
    assert len(capsys.readouterr().out.splitlines()) == 61

    export.main(export.Settings(workdir="run", output="model"))
    exported = jax.export.deserialize(bytearray((run.path.parent / "model").read_bytes()))
    single = np.float32([run.model.prepare(y) for y in new])
    assert_allclose(exported.call(single)[0], run.model(single).lengths, atol=1e-4)


class Mean(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs):
        self.linear = nnx.Linear(image_shape[1], num_classes, rngs=rngs)

    def __call__(self, series, mask):
        return self.linear(series).mean(1, where=mask[..., None])


@pytest.mark.slow
def test_own_parts_and_a_sweep_over_folds_and_baselines():
    x, labels = waves()
    np.savez("waves.npz", x=x, y=labels)
    own = {"model": Mean, "augment": lambda key, x: x + jax.random.normal(key), "steps": 2}
    assert np.isfinite(caps_jax.fit("waves.npz", input="series", **own).result["test_loss"])
    flags = {"dataset": "waves.npz", "workdir": "sweep", "folds": 2, "steps": 2}
    sweep.main(SMALL | flags | {"grid": ["model=linear,twin_cnn"]})
    assert len(tiny.table(Path("sweep/comparison.csv"))) == 2
