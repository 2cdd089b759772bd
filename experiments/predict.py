"""Scores images with a trained run, and prints CSV: path, label, and each class's length.

python -m experiments.predict --workdir=RUN FILE_OR_FOLDER...

A folder is searched for images at any depth. An .npz gives a row for each of its images.
"""

import contextlib
import dataclasses
import itertools
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flax import nnx

import caps_jax
from caps_jax.data import arrays, npz
from caps_jax.data.files import Tree
from caps_jax.models.trained import name_of, predicted
from caps_jax.support.console import complain
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import ITERATIONS, PATH, POSITIVE, check, ending_in, setting
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.support.writing import replacing, writable
from caps_jax.training import opening
from experiments import command


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workdir: str | None = setting(None, "The folder of a training run.", PATH, required=True)
    output: str | None = setting(None, "Writes the CSV there, not to stdout.", ending_in(".csv"))
    poses: str | None = setting(None, "Also writes the class capsules there.", ending_in(".npz"))
    batch_size: int = setting(32, "Images that are scored at once.", POSITIVE)
    routing_iters: int | None = setting(None, "By default as in training.", ITERATIONS)
    exclude: tuple[str, ...] = setting((), "Leaves out what matches, in folders.", repeated=True)
    paths: tuple[str, ...] = setting((), "Files and folders.", positional=True)

    def __post_init__(self) -> None:
        check(self)


def main(settings: Settings) -> None:
    files = _files(settings.paths, settings.exclude)
    output, poses_file = (x and writable(x) for x in (settings.output, settings.poses))
    if poses_file and poses_file.resolve() in [path.resolve() for path in files]:
        raise RunError(f"--poses would overwrite the input {poses_file}")
    model = opening.load(str(settings.workdir), "workdir", settings.routing_iters)
    trouble, paths, poses = _Trouble(), [], []
    with open_csv(output) if output else contextlib.nullcontext(sys.stdout) as table:
        write_rows(table, [["path", "label", *model.class_names]])
        for path, lengths, capsules in _scored(model, _images(model, files, trouble), settings):
            if not np.isfinite(lengths).all():
                trouble.failures.append(f"{path}: the model's output is not finite")
                continue
            label = name_of(predicted(lengths, model.multi_label), model.class_names)
            write_rows(table, [[path, label, *(f"{length:.6f}" for length in lengths)]])
            paths.append(path)
            poses += [capsules] if poses_file else []
        if not paths:  # Earlier files of these names are then kept.
            trouble.tell()
    if poses_file:
        with replacing(poses_file) as file:
            np.savez(file, paths=paths, poses=poses, class_names=model.class_names)
    trouble.tell()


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


def _files(paths: tuple[str, ...], exclude: tuple[str, ...]) -> list[Path]:
    if not paths:
        raise RunError("name at least one image, folder or .npz after the flags")
    files = []
    for path in (Path(text).expanduser() for text in paths):
        if not path.exists():
            raise RunError(f"{path} does not exist")
        if not (found := Tree(path, exclude).images(path) if path.is_dir() else [path]):
            raise RunError(f"{path} holds no images")
        files += found
    return files


def _images(
    model: caps_jax.TrainedModel, files: list[Path], trouble: _Trouble
) -> Iterator[tuple[str, np.ndarray]]:
    """A file that cannot be read does not stop the others."""
    for path in files:
        try:
            for name, image in _within(path):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    pixels = model.prepare(image)
                for warning in caught or ():
                    trouble.doubts.setdefault(str(warning.message), []).append(name)
                yield name, pixels
        except (ValueError, RunError) as error:
            trouble.failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")


def _within(path: Path) -> Iterator[tuple[str, Path | np.ndarray]]:
    if path.suffix.lower() != ".npz":
        yield str(path), path
        return
    for stored in (x for (_, role), x in npz.find_arrays(path).items() if role == "images"):
        rows = itertools.chain.from_iterable(arrays.image_chunks(stored))
        yield from ((f"{stored.name}[{n}]", image) for n, image in enumerate(rows))


def _scored(
    model: caps_jax.TrainedModel, images: Iterator[tuple[str, np.ndarray]], settings: Settings
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Every batch is filled up to the size of the first, so that one program serves them all."""
    size = 0
    while batch := list(itertools.islice(images, settings.batch_size)):
        paths, pixels = zip(*batch, strict=True)
        size = size or len(batch)
        outputs = _run(model, np.resize(pixels, (size, *model.image_shape)))
        yield from zip(paths, *(np.asarray(x, np.float32) for x in outputs), strict=False)


@nnx.jit
def _run(model: caps_jax.TrainedModel, images: np.ndarray) -> tuple[object, object]:
    output = model(images)
    return output.lengths, output.capsules


if __name__ == "__main__":
    command.run(Settings, main)
