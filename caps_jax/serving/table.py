"""Writes the scores of files as CSV, and goes on past those that cannot be read."""

import collections
import contextlib
import dataclasses
import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from caps_jax.models.images import read
from caps_jax.models.trained import TrainedModel
from caps_jax.serving import regions
from caps_jax.serving.predict import Named, files_at, images_in, scored
from caps_jax.serving.settings import SavedRun
from caps_jax.support.console import complain
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import PATH, POSITIVE, ending_in, setting
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.support.writing import replacing, writable, write_png
from caps_jax.tasks.table import TASKS

_MOST_DRAWN = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(SavedRun):
    output: str | None = setting(None, "A file for the CSV, in place of stdout.", ending_in(".csv"))
    poses: str | None = setting(None, "A file for each image's capsules.", ending_in(".npz"))
    regions: str | None = setting(
        None, "A folder for a picture of each image, with the regions that made its answer.", PATH
    )
    batch_size: int = setting(32, "Images that are scored at once.", POSITIVE)
    exclude: tuple[str, ...] = setting(
        (), "Leaves out the files in folders that match.", repeated=True
    )
    paths: tuple[str, ...] = setting((), "Files and folders.", positional=True)


def write_table(settings: Settings) -> None:
    if not settings.paths:
        raise RunError("name at least one image, folder or .npz after the flags")
    files = [
        x for text in settings.paths for x in files_at(Path(text).expanduser(), settings.exclude)
    ]
    output, poses_file = (x and writable(x) for x in (settings.output, settings.poses))
    if poses_file and poses_file.resolve() in [path.resolve() for path in files]:
        raise RunError(f"--poses would overwrite the input {poses_file}")
    model = settings.open()
    task, names = TASKS[model.network.task], TASKS[model.network.task].score_names(model)
    answers = task.label(model, np.zeros(len(names))) is not None
    if settings.regions and not answers:
        raise RunError("--regions shows what made an answer, and this model gives none")
    if settings.regions and len(files) > _MOST_DRAWN:
        raise RunError(f"--regions takes at most {_MOST_DRAWN:,} files, got {len(files):,}")
    trouble, paths, poses = _Trouble(), [], []
    with open_csv(output) if output else contextlib.nullcontext(sys.stdout) as table:
        write_rows(table, [["path", *["label"] * answers, *names]])
        for path, lengths, capsules in scored(
            model, _images(model, files, trouble), settings.batch_size
        ):
            if not np.isfinite(lengths).all():
                trouble.failures.append(f"{path}: the model's output is not finite")
                continue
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


def _draw_regions(model: TrainedModel, files: list[Path], settings: Settings) -> None:
    """A picture has its image's name, and a number if that is taken."""
    taken: collections.Counter[str] = collections.Counter()
    for name, pixels in itertools.islice(_images(model, files, _Trouble()), _MOST_DRAWN):
        taken[stem := re.sub(r"[^\w.-]+", "_", Path(name).name)[:100]] += 1
        number = f"-{taken[stem]}" * (taken[stem] > 1)
        image = read(name, model.pixel_range) if Path(name).is_file() else pixels
        picture = regions.draw(image, regions.evidence(model, pixels, settings.batch_size))
        write_png(writable(f"{settings.regions}/{stem}{number}.regions.png"), picture)
    complain(f"Drew the regions of {taken.total():,} images in {settings.regions}")


class _Trouble:
    """The files that could not be scored, and those whose scores are in doubt, by the reason."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self.doubts: dict[str, list[str]] = {}

    def tell(self) -> None:
        complain(*(f"Warning: {reason}: {some_of(x, 3)}" for reason, x in self.doubts.items()))
        if self.failures:
            count = f"{len(self.failures)} of the files could not be scored"
            raise RunError("\n".join([*self.failures, count]))


def _images(model: TrainedModel, files: list[Path], trouble: _Trouble) -> Iterator[Named]:
    """A file that cannot be read does not stop the others."""
    for path in files:
        try:
            for name, image in images_in(path):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    pixels = model.prepare(image)
                for warning in caught or ():
                    trouble.doubts.setdefault(str(warning.message), []).append(name)
                yield name, pixels
        except ValueError as error:
            trouble.failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")
