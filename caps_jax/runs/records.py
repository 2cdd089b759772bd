"""The names of the files in a run's or a sweep's folder, and readers for the small ones.

docs/runs.md and docs/sweeps.md describe the files.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from caps_jax.support.errors import RunError
from caps_jax.support.writing import is_special_file

FORMAT_VERSION = 2

CONFIG = "config.json"
ORIGIN = "origin.json"
RESULT = "result.json"
FAILURE = "failure.json"
PRUNED = "pruned.json"
SWEEP = "sweep.json"
JSON_FILES = (CONFIG, ORIGIN, RESULT, FAILURE, PRUNED, SWEEP)
LOG = "metrics.jsonl"
PREDICTIONS = "predictions.csv"
FOLD_PREDICTIONS = "fold_predictions.csv"
LOCK = ".lock"
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
BEST_PREFIX = "best-"  # The weights that were best in validation are in checkpoints/best-STEP.
UNFINISHED_CHECKPOINT = ".orbax-checkpoint-tmp"  # Orbax has this in the name while it writes.


def read_record(path: Path, key: str) -> dict[str, Any] | None:
    """Returns a JSON file's object if it has this key. A damaged file counts as a missing one."""
    return _parse(path.read_bytes(), key) if path.is_file() else None


def read_log(run: Path) -> list[dict[str, Any]]:
    """Returns the lines of metrics.jsonl, without any that a crash or a full disk has cut."""
    lines = (run / LOG).read_bytes().splitlines() if (run / LOG).is_file() else []
    return [record for line in lines if (record := _parse(line, "step"))]


def checkpoint_steps(run: Path) -> list[int]:
    """Returns the steps of the complete checkpoints, in ascending order."""
    return sorted(int(x.name) for x in (run / CHECKPOINTS).glob("*") if x.name.isdecimal())


def check_no_links(folder: Path) -> None:
    """Raises RunError if the folder holds a link, a pipe or a device, at any depth.

    A run or a sweep may come from someone else, and a link in it would send writes elsewhere.
    """
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink() or is_special_file(path):
                raise RunError(
                    f"{path} is a link or a special file, which a run or a sweep may not hold: "
                    "remove it, or replace it with a copy of its contents"
                )


def _parse(text: bytes, key: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads(text), dict) and key in record:
            return record
    return None
