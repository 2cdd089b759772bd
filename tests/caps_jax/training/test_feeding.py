"""The loop of an accelerator, on simulated devices: many steps a call, from data held there."""

import json
import signal

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caps_jax.data.dataset import Split
from caps_jax.support.errors import RunError
from caps_jax.training import program
from caps_jax.training.parallel import Steps
from caps_jax.training.program import Program
from caps_jax.training.timetable import Timetable
from tests import tiny

# The pauses are uneven, so some calls end early whatever their length is.
SETTINGS = {"steps": 23, "checkpoint_every": 10, "eval_every": 8, "keep_best": True}


@pytest.fixture(scope="module")
def step_by_step(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("step_by_step")
    tiny.train(workdir, **SETTINGS)
    return workdir


@pytest.fixture
def calls(monkeypatch):
    """What the host sent in each call of the training steps, and how many of them counted."""
    train, calls = Steps.train, []

    def recording(steps, state, hyper, fed, count, held):
        calls.append((fed, count))
        return train(steps, state, hyper, fed, count, held)

    monkeypatch.setattr(Steps, "train", recording)
    return calls


def assert_same_run(folder, other):
    np.testing.assert_allclose(tiny.weights(folder), tiny.weights(other), atol=2e-6)
    assert tiny.metrics(folder) == [pytest.approx(x, 1e-4, 1e-6) for x in tiny.metrics(other)]
    results = [json.loads((x / "result.json").read_text()) for x in (folder, other)]
    for name in ("steps", "best_step", "test_loss", "test_accuracy", "validation_loss"):
        assert results[0][name] == pytest.approx(results[1][name], rel=1e-4)


def test_held_data_gives_the_same_run_and_only_rows_are_sent(step_by_step, calls, tmp_path):
    tiny.train(tmp_path, **SETTINGS, steps_per_call=64)
    assert_same_run(tmp_path, step_by_step)
    assert [count for _, count in calls] == [4, 4, 2, 4, 2, 4, 3]
    assert {(fed.dtype, fed.shape) for fed, _ in calls} == {(np.dtype("int32"), (4, 8))}


@pytest.mark.slow
@pytest.mark.parametrize("shortage", ["for the data", "beside the step"])
def test_data_that_does_not_fit_is_fed(shortage, step_by_step, calls, tmp_path, monkeypatch):
    if shortage == "for the data":
        monkeypatch.setattr(program, "_HELD_SHARE", 1e-6)
    else:
        monkeypatch.setattr(program, "room_for_step", lambda _: 30 * 2**20)
    tiny.train(tmp_path, **SETTINGS, steps_per_call=5)
    assert_same_run(tmp_path, step_by_step)
    assert all(isinstance(fed, Split) for fed, _ in calls)


@pytest.mark.slow
def test_a_stopped_run_resumes_with_calls_of_another_length(step_by_step, tmp_path, monkeypatch):
    train = Steps.train

    def signalling(steps, state, *others):
        if int(state.step) == 10:
            signal.raise_signal(signal.SIGTERM)
        return train(steps, state, *others)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"saved at step 1[2-4]"):
        patch.setattr(Steps, "train", signalling)
        tiny.train(tmp_path, **SETTINGS, steps_per_call=4)
    tiny.train(tmp_path, **SETTINGS, steps_per_call=64)
    assert_same_run(tmp_path, step_by_step)


@pytest.mark.slow
def test_validation_is_sent_once_and_takes_many_batches_a_call(tmp_path, monkeypatch):
    deal, sent = Steps.deal, []

    def recording(steps, split):
        dealt = list(deal(steps, split))
        sent.append((split.size, len(dealt)))
        return iter(dealt)

    monkeypatch.setattr(Steps, "deal", recording)
    tiny.train(tmp_path, eval_every=2, eval_limit=100, steps_per_call=64)
    assert len([x for x in tiny.metrics(tmp_path) if "validation_loss" in x]) == 3
    assert [x for x in sent if x[0] == 100] == [(100, 1)] * 2  # the validation, and the test


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("in_sweep", [False, True])
def test_it_is_the_default_on_an_accelerator(platform, in_sweep, monkeypatch):
    config = tiny.config(steps=5000, checkpoint_every=None, eval_limit=None, implementation="xla")
    assert Program(config, tiny.mnist(), in_sweep).feeding == (1, 16, 0)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert Program(config, tiny.mnist(), in_sweep).feeding == (50, 16, 55_000)


def test_a_calls_loop_has_a_fixed_length():
    ready = Program(tiny.config(steps_per_call=3), tiny.mnist())
    steps, batch = ready.steps_on(ready.devices), tiny.mnist().train.take(slice(8))
    text = steps.compile(ready.shapes, program.Hyperparameters.of(ready.config), batch).as_text()
    loops = [line for line in text.splitlines() if " while(" in line]
    assert loops and all("known_trip_count" in line for line in loops)
    assert " conditional(" not in text


@given(st.integers(300, 10**6), st.integers(8, 512), st.integers(600, 60_000), st.booleans())
def test_by_default_few_steps_are_thrown_away(steps, batch_size, train_size, is_trial):
    config = tiny.config(steps=steps, batch_size=batch_size, checkpoint_every=None)
    timetable = Timetable(config, train_size, is_trial)
    length, step, taken = timetable.steps_per_call(64), 0, 0
    while step < min(steps, 5000):
        step, taken = min(step + length, timetable.next_pause(step)), taken + length
    assert length >= 8 and taken < 1.4 * step
