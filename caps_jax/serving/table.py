"""Writes the scores of files as CSV, and goes on past those that cannot be read."""

import collections
import contextlib
import itertools
import re
import sys
from pathlib import Path

import numpy as np

from caps_jax.models.images import read
from caps_jax.models.trained import TrainedModel
from caps_jax.serving import regions
from caps_jax.serving.inputs import Trouble, answered, readable
from caps_jax.serving.settings import Predicting
from caps_jax.support.console import complain
from caps_jax.support.errors import RunError
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.support.writing import replacing, writable, write_png
from caps_jax.tasks.table import task_of

_MOST_DRAWN = 1000


def write_table(model: TrainedModel, files: list[Path], settings: Predicting) -> None:
    if settings.output and Path(settings.output).suffix.lower() != ".csv":
        raise RunError(f"--output must be a file name that ends in .csv, got {settings.output!r}")
    output, poses_file = (x and writable(x) for x in (settings.output, settings.poses))
    if poses_file and poses_file.resolve() in [path.resolve() for path in files]:
        raise RunError(f"--poses would overwrite the input {poses_file}")
    task, names = task_of(model), task_of(model).score_names(model)
    answers = task.label(model, np.zeros(len(names))) is not None
    if settings.regions and not answers:
        raise RunError("--regions shows what made an answer, and this model gives none")
    if settings.regions and len(files) > _MOST_DRAWN:
        raise RunError(f"--regions takes at most {_MOST_DRAWN:,} files, got {len(files):,}")
    trouble, paths, poses = Trouble(), [], []
    with open_csv(output) if output else contextlib.nullcontext(sys.stdout) as table:
        write_rows(table, [["path", *["label"] * answers, *names]])
        for (path, _), lengths, capsules in answered(model, files, settings.batch_size, trouble):
            label = [task.label(model, lengths)] * answers
            write_rows(table, [[path, *label, *(f"{length:.6f}" for length in lengths)]])
            paths.append(path)
            poses += [capsules] if poses_file else []
        if not paths:  # Earlier files of these names are then kept.
            trouble.tell()
    if poses_file:
        with replacing(poses_file) as file:
            np.savez(file, paths=paths, poses=poses, class_names=names)
    if settings.regions:
        _draw_regions(model, files, settings)
    trouble.tell()


def _draw_regions(model: TrainedModel, files: list[Path], settings: Predicting) -> None:
    """A picture has its image's name, and a number if that is taken."""
    taken: collections.Counter[str] = collections.Counter()
    for (name, _), pixels in itertools.islice(readable(model, files, Trouble()), _MOST_DRAWN):
        taken[stem := re.sub(r"[^\w.-]+", "_", Path(name).name)[:100]] += 1
        number = f"-{taken[stem]}" * (taken[stem] > 1)
        image = read(name, model.pixel_range) if Path(name).is_file() else pixels
        picture = regions.draw(image, regions.evidence(model, pixels, settings.batch_size))
        write_png(writable(f"{settings.regions}/{stem}{number}.regions.png"), picture)
    complain(f"Drew the regions of {taken.total():,} images in {settings.regions}")
