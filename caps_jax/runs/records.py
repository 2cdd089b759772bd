"""The names of the files in a run's or a sweep's folder, and readers for the small ones.

docs/reference.md describes the files.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from caps_jax.support.errors import Damaged, RunError
from caps_jax.support.writing import is_special_file

FORMAT_VERSION = 3

CONFIG = "config.json"
ORIGIN = "origin.json"
RESULT = "result.json"
FAILURE = "failure.json"
PRUNED = "pruned.json"
SWEEP = "sweep.json"
JACKKNIFE = "jackknife.json"
REPORT = "report.html"
LOG = "metrics.jsonl"
PREDICTIONS = "predictions.csv"
FOLD_PREDICTIONS = "fold_predictions.csv"
LOCK = ".lock"
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
BEST_PREFIX = "best-"  # The weights that were best in validation are in checkpoints/best-STEP.
UNFINISHED_CHECKPOINT = ".orbax-checkpoint-tmp"  # Orbax has this in the name while it writes.

# For each JSON file, a key that it always has, and the cure if it is damaged.
_RECORDS = {
    CONFIG: ("format_version", "restore it from a copy, or remove its folder"),
    ORIGIN: ("versions", "remove it, and give --dataset"),
    RESULT: ("steps", "remove it, and the same command scores the run again"),
    JACKKNIFE: ("monitor", "remove it, and the same command writes it again"),
    FAILURE: ("reason", "remove it, and the trial is tried again"),
    PRUNED: ("reason", "remove it, and the trial is judged again"),
    SWEEP: ("format_version", "restore it from a copy, or give a new --workdir"),
}
JSON_FILES = tuple(_RECORDS)


def read_record(path: Path) -> dict[str, Any] | None:
    """Returns the object in one of a folder's JSON files, or None if there is no such file."""
    if not path.is_file():
        return None
    key, cure = _RECORDS[path.name]
    record = _parse(path.read_bytes(), key)
    if record is None:
        raise Damaged(path, cure)
    return record


def read_log(run: Path) -> list[dict[str, Any]]:
    """Returns the lines of metrics.jsonl, without a last one that a crash has cut."""
    lines = (run / LOG).read_bytes().splitlines() if (run / LOG).is_file() else []
    parsed = [_parse(line, "step") for line in lines]
    if None in parsed[:-1]:
        raise Damaged(run / LOG, f"remove its line {parsed.index(None) + 1}")
    return [record for record in parsed if record]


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


def digest(text: str) -> str:
    """Returns the short hash that a run's files and its name are made with."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _parse(text: bytes, key: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        record = json.loads(text)
        if isinstance(record, dict) and key in record:
            return record
    return None
