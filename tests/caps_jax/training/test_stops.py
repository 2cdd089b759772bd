"""No signal, closed terminal or full disk loses a run's work."""

import errno
import os
import signal
import subprocess
import sys

import filelock
import pytest
from numpy.testing import assert_array_equal

from caps_jax.reports import classification
from caps_jax.runs import records
from caps_jax.runs.folder import read_result
from caps_jax.support.errors import RunError
from caps_jax.training.parallel import Steps
from caps_jax.training.tracker import Tracker
from experiments import sweep
from tests import tiny

# From step 4 on, no file can grow beyond so many bytes.
_FULL = """
import resource, runpy, sys
from caps_jax.training.tracker import Tracker

limit, record = int(sys.argv.pop()), Tracker.record

def filling(tracker, step, metrics):
    if step == 4:
        tracker.run.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    record(tracker, step, metrics)

Tracker.record = filling
runpy.run_module("experiments.mnist", run_name="__main__")
"""


def while_validating(monkeypatch, number):
    evaluate = Steps.evaluate

    def signalling(steps, state, *args):
        if state.step == tiny.SETTINGS["steps"]:
            signal.raise_signal(number)
        return evaluate(steps, state, *args)

    monkeypatch.setattr(Steps, "evaluate", signalling)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_in_the_last_validation_saves_and_stops(number, halfway, monkeypatch, request):
    before = signal.signal(number, lambda *_: pytest.fail("it would have killed the run"))
    request.addfinalizer(lambda: signal.signal(number, before))
    while_validating(monkeypatch, number)
    with pytest.raises(RunError, match="saved at step 6") as stop:
        tiny.train(halfway)
    assert (stop.value.exit_code, records.checkpoint_steps(halfway)) == (128 + number, [3, 6])


@pytest.mark.slow
def test_it_stops_a_sweep_too(tmp_path, monkeypatch):
    record = Tracker.record

    def signalling(tracker, step, metrics):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        record(tracker, step, metrics)

    monkeypatch.setattr(Tracker, "record", signalling)
    flags = {"workdir": str(tmp_path), "grid": ["seed=0"], "steps": 10**6, "decoder": "none"}
    with pytest.raises(RunError) as stop:
        sweep.main(tiny.SETTINGS | flags | {"checkpoint_every": 10**6})
    assert stop.value.exit_code == 143
    assert records.checkpoint_steps(next(tmp_path.glob("mnist-*")))[-1] >= 2


@pytest.mark.parametrize("limit", [100, 8000], ids=["in the log", "in a checkpoint"])
@pytest.mark.slow
def test_a_full_disk_ends_the_run_with_one_line(limit, finished, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    process = tiny.python("-c", _FULL, *tiny.FLAGS, f"--workdir={tmp_path}", limit)
    assert (process.returncode, "Traceback" in process.stderr) == (1, False), process.stderr
    assert "File too large. The checkpoint of step 3 is kept" in process.stderr.splitlines()[-1]
    assert sorted(x.name for x in (tmp_path / "checkpoints").iterdir()) == ["0", "3"]
    tiny.train(tmp_path)
    assert_array_equal(tiny.weights(tmp_path), tiny.weights(finished))


@pytest.mark.slow
def test_a_run_goes_on_without_its_terminal(halfway):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "experiments.mnist", *tiny.FLAGS, f"--workdir={halfway}"]
    process = subprocess.run(command, stdout=writing, stderr=writing, env=tiny.environment())
    os.close(writing)
    assert (process.returncode, read_result(halfway)["steps"]) == (0, 6)


def test_failed_pictures_do_not_cost_the_result(copy, monkeypatch, capsys):
    def too_large(*_):
        raise MemoryError

    monkeypatch.setattr(classification, "perturb", too_large)
    (copy / "result.json").unlink()
    assert tiny.train(copy) == read_result(copy)
    assert "its pictures failed (MemoryError" in capsys.readouterr().err


def test_a_stale_lock_names_the_cure(halfway, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (halfway / ".lock").write_text("")
    with pytest.raises(RunError, match=r"If none is running, remove .*\.lock"):
        tiny.train(halfway)


def test_only_a_finished_run_opens_in_a_read_only_folder(copy, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert tiny.train(copy) == read_result(copy)
    (copy / "result.json").unlink()
    with pytest.raises(RunError, match=r"Read-only file system.*copy the folder"):
        tiny.train(copy)


@pytest.mark.parametrize("kept", [0, 150])
@pytest.mark.slow
def test_a_cut_log(kept, halfway, finished):
    os.truncate(halfway / "metrics.jsonl", kept)
    tiny.train(halfway)
    assert tiny.metrics(halfway)[-5:] == tiny.metrics(finished)[-5:]
