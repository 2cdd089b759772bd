"""Checkpoints are written in the background and by the clock, and the best can be kept."""

import shutil
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caps_jax
from caps_jax.data.splits.holding_out import in_proportion
from caps_jax.runs import checkpoints, records
from caps_jax.support.errors import RunError
from caps_jax.training.parallel import Evaluation, Steps
from caps_jax.training.run import Run
from caps_jax.training.tracker import Tracker
from tests import tiny


def validated(monkeypatch, accuracies):
    """Replaces the validation accuracy at each of these steps."""
    evaluate, validation = Steps.evaluate, tiny.mnist().validation
    scored = validation.take(in_proportion(validation.labels, tiny.SETTINGS["eval_limit"]))

    def replaced(steps, state, hyper, split, *more):
        scores, *others = evaluate(steps, state, hyper, split, *more)
        if np.array_equal(split.images, scored.images):
            scores |= {"accuracy": accuracies[int(state.step)], "loss": 1.0}
        return Evaluation(scores, *others)

    monkeypatch.setattr(Steps, "evaluate", replaced)


def test_steps_go_on_while_a_checkpoint_is_written(finished, tmp_path, monkeypatch):
    save, record, stepped = checkpoints.save, Tracker.record, threading.Event()

    def slow(*args, **trees):
        assert stepped.wait(60)
        save(*args, **trees)

    def noting(tracker, step, metrics):
        record(tracker, step, metrics)
        if step == 6:
            stepped.set()

    monkeypatch.setattr(checkpoints, "save", slow)
    monkeypatch.setattr(Tracker, "record", noting)
    tiny.train(tmp_path, checkpoint_every=None, checkpoint_seconds=1e-9, keep_checkpoints=9)
    assert records.checkpoint_steps(tmp_path) == [0, 6]
    assert tiny.metrics(tmp_path) == tiny.metrics(finished)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "steps"), [(1e-9, [*range(7)]), (1e9, [0, 6])])
def test_the_clock_decides_when_to_save(seconds, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "is_saving", False)
    flags = {"checkpoint_every": None, "keep_checkpoints": 9, "eval_every": 2}
    tiny.train(tmp_path, checkpoint_seconds=seconds, **flags)
    assert records.checkpoint_steps(tmp_path) == steps
    assert [x["step"] for x in tiny.metrics(tmp_path) if "validation_loss" in x] == [2, 4, 6]


@pytest.mark.slow
def test_a_run_stops_early_and_its_best_is_tested_and_loaded(tmp_path, monkeypatch):
    validated(monkeypatch, {1: 0.1, 2: 0.5, 3: 0.5, 4: 0.4})
    flags = {"eval_every": 1, "patience": 2, "keep_every": 1}
    result = tiny.train(tmp_path, **flags)
    assert (result["steps"], result["best_step"], result["validation_accuracy"]) == (4, 2, 0.5)
    assert sorted(x.name for x in tmp_path.glob("checkpoints/best*")) == ["best-1", "best-2"]
    losses = [
        caps_jax.evaluate(tmp_path, eval_limit=20, checkpoint=x)["test_loss"]
        for x in (None, "last")
    ]
    assert losses[0] == pytest.approx(result["test_loss"], rel=1e-6) != losses[1]
    best = tiny.weights(tmp_path)

    (tmp_path / "result.json").unlink()
    for name in ("3", "4"):
        shutil.rmtree(tmp_path / "checkpoints" / name)
    assert_array_equal(tiny.weights(tmp_path, checkpoint="last"), best)
    again = tiny.train(tmp_path, **flags)
    assert again | {"images_per_second": 0} == result | {"images_per_second": 0}
    with pytest.raises(RunError, match="eval_every is 1, not 2"):
        tiny.train(tmp_path, **flags | {"eval_every": 2})


@pytest.mark.slow
def test_the_checkpoint_before_the_newest_keeps_its_own_best(tmp_path, monkeypatch):
    validated(monkeypatch, {2: 0.1, 4: 0.2, 6: 0.3})
    flags = {"eval_every": 2, "checkpoint_every": 2, "keep_best": True}
    result = tiny.train(tmp_path, **flags)
    assert {x.name for x in tmp_path.glob("checkpoints/*")} == {"4", "6", "best-4", "best-6"}
    (tmp_path / "result.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/6")
    assert tiny.train(tmp_path, **flags)["test_loss"] == pytest.approx(result["test_loss"])


def test_a_checkpoint_is_chosen_by_its_step(finished):
    assert abs(tiny.weights(finished, checkpoint=3) - tiny.weights(finished)).max() > 1e-4
    with pytest.raises(
        ValueError, match=r"no checkpoint best\. It has 3, 6, last\. Only a run with"
    ):
        caps_jax.load(finished, checkpoint="best")


def test_keeping_the_best_needs_validation_images(tmp_path):
    with pytest.raises(RunError, match="--validation_size is 0"):
        caps_jax.fit("mnist", keep_best=True, validation_size=0, workdir=tmp_path)


def test_resuming_removes_no_checkpoint_that_was_kept_for_good(halfway):
    """The flag that kept them is given only on a first resume, and so is not stored."""
    tiny.train(halfway, keep_every=1)
    (halfway / "result.json").unlink()
    shutil.rmtree(halfway / "checkpoints/6")
    caps_jax.fit(workdir=halfway)
    assert {3, 5, 6} <= {int(x.name) for x in (halfway / "checkpoints").iterdir()}
