"""A run or a sweep that is killed after any write ends with the files of one that was not.

A kill leaves the folder as it is at that moment. So the command runs once, its folder is copied
before each change, and the command then runs again on each copy.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import threading

import numpy as np
import pytest

from caps_jax.runs import checkpoints, records
from caps_jax.sweeps import report
from experiments import sweep, train
from tests import shapes, tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sweeps_on_one_device")]

FLAGS = tiny.SETTINGS | {"model": "linear", "decoder_hidden": None, "eval_limit": None}
FLAGS = {name: x for name, x in FLAGS.items() if x and not name.startswith(("primary", "class"))}
TIMES = "images_per_second", "training_seconds"
_watchers = []


def _on_audit_event(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
        for watcher in _watchers:
            watcher()


sys.addaudithook(_on_audit_event)


def state_of(folder):
    """Names a folder's state. What is within a checkpoint or a temporary file does not count."""
    names = set()
    for path in folder.rglob("*"):
        name = re.sub(r"(checkpoints/[^/]+|tensorboard|\.tmp).*", r"\1", str(path))
        with contextlib.suppress(FileNotFoundError):
            names.add((name, path.name == records.LOG and path.stat().st_size))
    return frozenset(names)


def copies_after_each_write(command, folder):
    copies, lock, busy = {}, threading.Lock(), threading.local()

    def copy():
        if getattr(busy, "value", False):
            return
        with lock:
            busy.value = True
            if folder.exists() and (state := state_of(folder)) not in copies:
                copies[state] = folder.with_name(f"killed {len(copies)}")
                with contextlib.suppress(shutil.Error):  # TensorStore writes without Python.
                    shutil.copytree(folder, copies[state])
            busy.value = False

    _watchers.append(copy)
    try:
        command(folder)
    finally:
        _watchers.remove(copy)
    return [*copies.values()]


def essence(folder):
    """Returns what each file says, without times. Of pictures and pages it has only the name."""
    found = {}
    for path in tiny.files(folder):
        name = str(path.relative_to(folder))
        if path.name == "metadata" and path.parent.name == "about":
            notes = checkpoints.restore(path.parents[3], path.parents[1].name)[0]
            found[name] = json.loads(path.read_text())["checksums"]["model"], notes.get("best")
        elif "checkpoints" in name or "tensorboard" in name:
            found[re.sub(r"(checkpoints/[^/]+|tensorboard).*", r"\1", name)] = None
        elif path.suffix == ".json":
            found[name] = json.loads(path.read_text()) | dict.fromkeys(TIMES)
        else:
            found[name] = path.read_bytes() if path.suffix in (".csv", ".jsonl", ".npz") else None
    return found


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Plots take most of the time, so each is an empty file."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr(report, "_plots", lambda *_: [])
    images, labels = shapes.coloured(60, (8, 8))
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    return {"dataset": str(tmp_path / "data.npz")}


def check(command, folder, at_least):
    copies = copies_after_each_write(command, folder)
    assert len(copies) >= at_least
    for copy in copies:
        command(copy)
        assert essence(copy) == essence(folder), copy


def test_a_run(data, tmp_path):
    flags = FLAGS | data | {"keep_best": True, "eval_every": 2, "keep_checkpoints": 1}
    check(lambda folder: train.main(flags | {"workdir": str(folder)}), tmp_path / "run", 30)


def test_a_sweep_over_folds(data, tmp_path):
    flags = FLAGS | data | {"folds": 2, "steps": 2, "log_every": 2, "prune": True}
    check(lambda folder: sweep.main(flags | {"workdir": str(folder)}), tmp_path / "sweep", 50)
