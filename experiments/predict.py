"""Scores images with a trained run, and prints CSV: path, label, and each class's length.

python -m experiments.predict --workdir=RUN FILE_OR_FOLDER...

A folder is searched for images at any depth. An .npz gives a row for each of its images.
"""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flax import nnx

import caps_jax
from caps_jax.models.trained import name_of, predicted
from experiments import classifiers, command
from experiments.command import PATH, POSITIVE, ending_in, setting
from experiments.data import arrays, npz
from experiments.data.files import find_images
from experiments.errors import RunError
from experiments.spreadsheet import open_csv, write_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workdir: str | None = setting(None, "The folder of a training run.", PATH, required=True)
    output: str | None = setting(None, "Writes the CSV there, not to stdout.", ending_in(".csv"))
    poses: str | None = setting(None, "Also writes the class capsules there.", ending_in(".npz"))
    batch_size: int = setting(32, "Images that are scored at once.", POSITIVE)
    routing_iters: int | None = setting(None, "By default as in training.", POSITIVE)
    paths: tuple[str, ...] = setting((), "Files and folders.", positional=True)

    def __post_init__(self) -> None:
        command.check(self)


def main(settings: Settings) -> None:
    files = _files(settings.paths)
    output, poses_file = (x and command.writable(x) for x in (settings.output, settings.poses))
    if poses_file and poses_file.resolve() in [path.resolve() for path in files]:
        raise RunError(f"--poses would overwrite the input {poses_file}")
    model = classifiers.load(str(settings.workdir), "workdir", settings.routing_iters)
    failures: list[str] = []
    paths, poses = [], []
    with open_csv(output) if output else contextlib.nullcontext(sys.stdout) as table:
        write_rows(table, [["path", "label", *model.class_names]])
        for path, lengths, capsules in _scored(model, _images(model, files, failures), settings):
            label = name_of(predicted(lengths, model.multi_label), model.class_names)
            write_rows(table, [[path, label, *(f"{length:.6f}" for length in lengths)]])
            if poses_file:
                paths.append(path)
                poses.append(capsules)
    if poses_file:
        with poses_file.open("wb") as file:
            np.savez(file, paths=paths, poses=poses, class_names=model.class_names)
    if failures:
        raise RunError("\n".join([*failures, f"{len(failures)} of the files could not be scored"]))


def _files(paths: tuple[str, ...]) -> list[Path]:
    if not paths:
        raise RunError("name at least one image, folder or .npz after the flags")
    files = []
    for path in (Path(text).expanduser() for text in paths):
        if not path.exists():
            raise RunError(f"{path} does not exist")
        if not (found := find_images(path, []) if path.is_dir() else [path]):
            raise RunError(f"{path} holds no images")
        files += found
    return files


def _images(
    model: caps_jax.TrainedModel, files: list[Path], failures: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """A file that cannot be read is added to `failures`, and does not stop the others."""
    for path in files:
        try:
            if path.suffix.lower() != ".npz":
                yield str(path), model.prepare(path)
                continue
            for stored in (x for (_, role), x in npz.find_arrays(path).items() if role == "images"):
                for row, pixels in enumerate(
                    itertools.chain.from_iterable(arrays.pixel_chunks(stored))
                ):
                    yield f"{stored.name}[{row}]", model.prepare(pixels)
        except (ValueError, RunError) as error:
            failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")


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
