import dataclasses
import json
import shutil
import signal

import filelock
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import caps_jax
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.splits.holding_out import in_proportion
from caps_jax.support.errors import RunError
from caps_jax.training.parallel import Steps
from tests import tiny


def after_step(monkeypatch, step, action):
    """Lets `action(state, metrics)` replace the results of one training step."""
    train = Steps.train

    def patched(*args):
        results = train(*args)
        return action(*results) if int(results[0].step) == step else results

    monkeypatch.setattr(Steps, "train", patched)


def test_the_run_folder(finished):
    assert json.loads((finished / "config.json").read_text())["format_version"] == 3
    result = json.loads((finished / "result.json").read_text())
    model, test = caps_jax.load(finished), tiny.mnist().test
    test = test.take(in_proportion(test.labels, 20))
    assert result.pop("images_per_second") > 0
    assert result.pop("test_loss") > 0
    assert result.pop("versions")["jax"] == jax.__version__
    for name in ("accuracy", "loss", "balanced_accuracy", "macro_f1", "auroc"):
        assert result.pop(f"validation_{name}") == tiny.metrics(finished)[-2][f"validation_{name}"]
    for name in ("balanced_accuracy", "macro_f1", "auroc"):
        low, high = result["test_intervals"][name]
        assert low <= result.pop(f"test_{name}") <= high
    assert result.pop("test_baseline")["accuracy"] == 0.1
    assert [x["examples"] for x in result.pop("test_classes").values()] == [2] * 10
    assert "no better than a constant answer" in result.pop("not_learnt")
    del result["test_intervals"], result["run"]
    assert result == {
        "test_accuracy": np.mean(
            np.argmax(np.asarray(model(test.images).lengths), -1) == test.labels
        ),
        "test_examples": 20,
        "steps": 6,
        "parameters": tiny.weights(finished).size,
        "implementation": "cpu",
        "devices": 4,
    }
    assert [line["step"] for line in tiny.metrics(finished)] == [1, 2, 3, 4, 5, 6, 6, 6]
    assert tiny.metrics(finished)[-2]["validation_examples"] == 20
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["3", "6"]
    with Image.open(finished / "reconstructions.png") as picture:
        first_zero = test.images[test.labels == 0][0, ..., 0]
        assert_array_equal(np.asarray(picture)[48:132:3, 16:100:3, 0], first_zero)


@pytest.mark.slow
def test_a_small_network_learns(tmp_path):
    sizes = {"conv_features": 16, "primary_types": 4, "primary_dim": 8, "class_dim": 8}
    length = {"steps": 120, "batch_size": 32, "eval_limit": 500, "checkpoint_every": 1000}
    result = tiny.train(tmp_path, learning_rate=0.01, decoder="none", **sizes, **length)
    assert result["test_accuracy"] > 0.85
    assert not (tmp_path / "reconstructions.png").exists()


@pytest.mark.slow
def test_other_data_in_bfloat16_validates_after_whole_epochs(tmp_path):
    """The fewest epochs that have 200 steps are 77, which are 202.125 steps."""
    rng = np.random.default_rng(0)
    split = Split(rng.integers(0, 256, (21, 18, 25, 3), np.uint8), rng.integers(0, 2, 21))
    data = Dataset("noise", ("café", "b"), split, split, split)
    tiny.train(tmp_path, data, dtype="bfloat16", steps=410, checkpoint_every=None)
    assert [x["step"] for x in tiny.metrics(tmp_path) if "validation_loss" in x] == [203, 405, 410]
    assert caps_jax.load(tmp_path).class_names == ("café", "b")


@pytest.mark.slow
def test_the_test_set_changes_nothing_but_the_score(finished, tmp_path):
    data = tiny.mnist()
    tiny.train(
        tmp_path, dataclasses.replace(data, test=Split(data.test.images, 9 - data.test.labels))
    )
    assert_array_equal(tiny.weights(tmp_path), tiny.weights(finished))
    assert tiny.metrics(tmp_path) == tiny.metrics(finished)


def test_a_finished_run_is_recalled_untouched(copy, capsys):
    before = tiny.contents(copy)
    result = tiny.train(copy, implementation="xla", log_every=5)
    assert result == json.loads((copy / "result.json").read_text())
    assert f"Test accuracy {result['test_accuracy']:.2%}" in capsys.readouterr().out
    assert tiny.contents(copy) == before


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 2), (signal.SIGTERM, 6)])
@pytest.mark.slow
def test_a_signal_saves_and_the_run_resumes_exactly(number, step, finished, tmp_path, monkeypatch):
    handler = signal.getsignal(number)
    after_step(monkeypatch, step, lambda *results: signal.raise_signal(number) or results)
    with pytest.raises(RunError, match=f"saved at step {step}") as stop:
        tiny.train(tmp_path)
    assert stop.value.exit_code == 128 + number
    assert signal.getsignal(number) is handler
    tiny.train(tmp_path)
    assert_array_equal(tiny.weights(tmp_path), tiny.weights(finished))
    assert tiny.metrics(tmp_path) == tiny.metrics(finished)


@pytest.mark.slow
def test_an_averaged_run_saves_the_mean_of_the_plain_ones_weights(tmp_path, monkeypatch):
    plain, averaged, weights = tmp_path / "plain", tmp_path / "averaged", []
    tiny.train(plain, checkpoint_every=1, keep_checkpoints=6)
    (plain / "result.json").unlink()
    for step in range(6, 0, -1):
        weights.append(tiny.weights(plain))
        shutil.rmtree(plain / "checkpoints" / str(step))
    after_step(monkeypatch, 4, lambda *results: signal.raise_signal(signal.SIGINT) or results)
    with pytest.raises(RunError, match="saved at step 4"):
        tiny.train(averaged, average=1.0)
    with pytest.raises(RunError, match=r"average is 1\.0, not 0\.0"):
        tiny.train(averaged, average=0.0)
    tiny.train(averaged, average=1.0)
    assert_allclose(tiny.weights(averaged), np.mean(weights, 0), atol=2e-5)
    assert abs(tiny.weights(averaged) - weights[0]).max() > 1e-3


@pytest.mark.slow
def test_a_checkpoint_moves_between_device_counts_and_back_ends(finished, halfway):
    flags = [*tiny.FLAGS, f"--workdir={halfway}", "--implementation=xla"]
    process = tiny.python("-m", "experiments.mnist", *flags, devices=1)
    assert process.stdout.startswith('Devices: 1 x cpu. Back end: "xla"\n'), process.stderr
    assert "Resuming" in process.stdout
    assert_allclose(tiny.weights(halfway), tiny.weights(finished), atol=1e-4)
    (halfway / "result.json").unlink()
    assert tiny.train(halfway)["devices"] == 4


@pytest.mark.parametrize(
    ("step", "what"), [(4, "the loss"), (6, "the validation loss"), (3, "a weight")]
)
@pytest.mark.slow
def test_nan_stops_the_run_and_is_never_saved(step, what, tmp_path, monkeypatch):
    def poison(state, metrics):
        return state._replace(params=jax.tree.map(lambda x: x * np.nan, state.params)), metrics

    after_step(monkeypatch, step, poison)
    kept = 0 if step == 3 else 3
    with pytest.raises(RunError, match=f"{what} is not finite .* step {kept} is kept"):
        tiny.train(tmp_path)
    assert np.isfinite(tiny.weights(tmp_path)).all()
    assert not (tmp_path / "result.json").exists()


def truncate(run):
    largest = max((run / "checkpoints/6/model").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])


def mismatch(run):
    about = run / "checkpoints/6/about/metadata"
    about.write_text(about.read_text().replace('"routing_iters": 3', '"routing_iters": 2'))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: shutil.rmtree(run / "checkpoints"), "no checkpoint"),
        (lambda run: shutil.rmtree(run / "checkpoints/6"), "final checkpoint .* is missing"),
        (lambda run: shutil.rmtree(run / "checkpoints/6/model"), "damaged"),
        (truncate, "damaged"),
        (mismatch, "other settings"),
    ],
)
def test_a_bad_checkpoint_gives_no_result(damage, message, copy, capsys):
    damage(copy)
    before = tiny.contents(copy)
    with pytest.raises(RunError, match=message):
        tiny.train(copy)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        caps_jax.load(copy)
    assert "accuracy" not in capsys.readouterr().out
    assert tiny.contents(copy) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "", "holds no run"),
        ("config.json", "[1]", "not a caps_jax run"),
        ("config.json", '{"format_version": 1}', "not a caps_jax run"),
        ("config.json", '{"format_version": 2}', "not a caps_jax run"),
        ("config.json", '{"format_version": 99}', "upgrade"),
    ],
)
def test_a_foreign_folder_is_left_alone(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=message):
        tiny.train(tmp_path)
    with pytest.raises(RunError, match="not a folder"):
        tiny.train(tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, text)]


def test_a_run_with_other_settings_or_in_use_is_left_alone(halfway):
    before = tiny.contents(halfway)
    with pytest.raises(RunError, match="routing_iters is 3, not 1"):
        tiny.train(halfway, routing_iters=1)
    with filelock.FileLock(halfway / ".lock"), pytest.raises(RunError, match="in use"):
        tiny.train(halfway)
    assert tiny.contents(halfway) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 6}, "does not divide over 4 devices: try 8"),
        ({"batch_size": 60_000}, "at most the 55000"),
        ({"max_shift": 28}, "below the images' side"),
        ({"crop": 29}, "at most the images' side"),
        ({"crop": 16}, "17x17"),
        ({"init_from": "absent"}, "--init_from: absent is not a run"),
        ({"steps": 2**31}, "at most"),
        ({"implementation": "cpu"}, "C\\+\\+ kernel is missing"),
    ],
)
def test_a_refused_run_writes_nothing(change, message, tmp_path, without_kernel):
    with pytest.raises(RunError, match=message):
        tiny.train(tmp_path / "run", **change)
    assert not list(tmp_path.iterdir())


def test_the_first_line_says_why_a_run_is_on_xla(copy, without_kernel, capsys):
    tiny.train(copy)
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith('Devices: 4 x cpu. Back end: "xla"')
    assert "install a C++17 compiler" in first
