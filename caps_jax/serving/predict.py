"""The predict command, which writes a CSV row or a mask for each of a user's images.

A file that cannot be read does not stop the others. Such files are named at the end.
"""

import collections
import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import PngImagePlugin

from caps_jax.data.decoding import images
from caps_jax.data.decoding.mask_values import as_picture
from caps_jax.data.kind import Kind
from caps_jax.runs.outputs import recognises, writable
from caps_jax.serving import regions
from caps_jax.serving.model import TrainedModel, files_at, images_in, open_workdir
from caps_jax.serving.predictions import Prepared, Scored
from caps_jax.serving.settings import PredictSettings
from caps_jax.support.console import complain, say
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.writing import CSV_ENCODING, replacing, write_png, write_rows

_MOST_REGION_PICTURES = 1000
_PROBABILITIES, _REGIONS = ".probabilities.npy", ".regions.png"
_PNG_KEY, _PNG_MAKER = "Software", "caps_jax"  # Only a mask with this text is ever overwritten.


def predict(settings: PredictSettings) -> None:
    if not settings.paths:
        raise RunError("name at least one image, folder or .npz after the flags")
    paths = [Path(text).expanduser() for text in settings.paths]
    files = [x for path in paths for x in files_at(path, (*settings.exclude, f"*{_REGIONS}"))]
    model = open_workdir(settings)
    _WRITERS[model.network.task](model, files, settings)


class _Reader:
    """Reads and scores files, and collects the failures on the way."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        self._failures: list[str] = []

    def prepared(self, files: list[Path]) -> Iterator[Prepared]:
        for path in files:
            try:
                for name, image in images_in(path, self._model.image_shape):
                    yield self._model.prepare_named(name, image)
            except ValueError as error:
                self._failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")

    def scored(self, files: list[Path], settings: PredictSettings) -> Iterator[Scored]:
        images, size = self.prepared(files), settings.batch_size
        for image in self._model.score(images, size, settings.probabilities, settings.check_scale):
            if image.is_finite:
                yield image
            else:
                self._failures.append(f"{image.name}: the model's output is not finite")

    def report(self) -> None:
        """Raises RunError if any file has failed."""
        if self._failures:
            count = f"{len(self._failures)} of the files could not be scored"
            raise RunError("\n".join([*self._failures, count]))


def _write_table(model: TrainedModel, files: list[Path], settings: PredictSettings) -> None:
    if settings.output and Path(settings.output).suffix.lower() != ".csv":
        raise RunError(f"--output must be a file name that ends in .csv, got {settings.output!r}")
    output = writable(settings.output, _is_our_table) if settings.output else None
    poses_file = writable(settings.poses, _are_our_poses) if settings.poses else None
    predictor = model.predictor
    if settings.probabilities:
        raise RunError("--probabilities is for segmentation: the CSV has every class's score")
    if settings.regions and model.kind is Kind.SERIES:
        raise RunError("--regions is for images, and this model takes series")
    if settings.regions and not predictor.has_labels:
        raise RunError("--regions shows what made an answer, and this model gives none")
    if settings.regions and len(files) > _MOST_REGION_PICTURES:
        raise RunError(
            f"--regions takes at most {_MOST_REGION_PICTURES:,} files, got {len(files):,}"
        )
    reader, paths, poses = _Reader(model), [], []
    header = ["path", "label"] if predictor.has_labels else ["path"]
    with replacing(output, CSV_ENCODING) if output else contextlib.nullcontext(sys.stdout) as table:
        write_rows(table, [header + predictor.score_names()])
        for path, (scores, capsules), _ in reader.scored(files, settings):
            start = [path, predictor.label(scores)] if predictor.has_labels else [path]
            write_rows(table, [start + [f"{score:.6f}" for score in scores]])
            paths.append(path)
            if poses_file:
                poses.append(capsules)
        if not paths:  # Raising within the block keeps any earlier file of this name.
            reader.report()
    if poses_file:
        with replacing(poses_file) as file:
            np.savez(file, paths=paths, poses=poses, class_names=predictor.score_names())
    if settings.regions:
        _draw_regions(model, files, settings)
    reader.report()


def _draw_regions(model: TrainedModel, files: list[Path], settings: PredictSettings) -> None:
    """Each picture is named after its image, with a number if that name is taken."""
    taken: collections.Counter[str] = collections.Counter()
    prepared = _Reader(model).prepared(files)  # The table's reader reports the failures.
    for name, _, pixels, _ in itertools.islice(prepared, _MOST_REGION_PICTURES):
        stem = re.sub(r"[^\w.-]+", "_", Path(name).name)[:100]
        taken[stem] += 1
        number = f"-{taken[stem]}" if taken[stem] > 1 else ""
        image = model.decoding.read(name) if Path(name).is_file() else pixels
        picture = regions.draw(image, regions.evidence(model, pixels, settings.batch_size))
        path = f"{settings.regions}/{stem}{number}{_REGIONS}"
        write_png(writable(path, lambda x: x.name.endswith(_REGIONS)), picture)
    complain(f"Drew the regions of {taken.total():,} images in {settings.regions}")


def _write_masks(model: TrainedModel, files: list[Path], settings: PredictSettings) -> None:
    if settings.poses or settings.regions:
        raise RunError("--poses and --regions are for classifiers, and this model segments")
    if not settings.output or Path(settings.output).suffix.lower() in (".csv", ".png", ".npz"):
        raise RunError("this model segments: give --output=FOLDER, for a mask of each image")
    if arrays := [str(x) for x in files if x.suffix.lower() == ".npz"]:
        raise RunError(f"a mask takes its image's name: give {arrays[0]} to TrainedModel.predict")
    targets = _mask_paths(files, settings)
    text = PngImagePlugin.PngInfo()
    text.add_text(_PNG_KEY, _PNG_MAKER)
    reader, count = _Reader(model), 0
    for name, (mask, probabilities), _ in reader.scored([*map(Path, targets)], settings):
        with replacing(targets[name]) as file:
            as_picture(mask, model.class_names).save(file, "PNG", pnginfo=text)
        if settings.probabilities:
            with replacing(targets[name].with_suffix(_PROBABILITIES)) as file:
                np.save(file, probabilities)
        count += 1
    say(f"Wrote {count:,} masks in {settings.output}")
    reader.report()


def _mask_paths(files: list[Path], settings: PredictSettings) -> dict[str, Path]:
    """Returns each image's mask file. The subfolders of a searched folder are kept."""
    output = Path(str(settings.output)).expanduser()
    roots = [x for text in settings.paths if (x := Path(text).expanduser()).is_dir()]
    sources = collections.defaultdict(list)
    for path in dict.fromkeys(files):
        is_in_output = path.resolve().is_relative_to(output.resolve())
        if not (is_in_output and recognises(_is_our_mask, path)):
            root = next((x for x in roots if path.is_relative_to(x)), path.parent)
            sources[output / path.relative_to(root).with_suffix(".png")].append(str(path))
    if clashes := [" and ".join(x) for x in sources.values() if x[1:]]:
        raise RunError(f"these would share a mask, so give them apart: {some_of(clashes, 3, '; ')}")
    for target in sources:
        writable(target, _is_our_mask)
        if settings.probabilities:
            writable(target.with_suffix(_PROBABILITIES), _are_our_probabilities)
    return {name: target for target, (name,) in sources.items()}


def _is_our_table(path: Path) -> bool:
    """A user's list of labels lacks the scores, and a corrected table disagrees with them."""
    with path.open(encoding=CSV_ENCODING, newline="") as file:
        header, *rows = ([cell.lstrip("'") for cell in row] for row in csv.reader(file))
    has_labels = header[:2] == ["path", "label"]
    if not rows or not (has_labels or header[:2] == ["path", "presence 0"]):
        return False
    for row in rows:
        scores = dict(zip(header[1 + has_labels :], row[1 + has_labels :], strict=True))
        if not scores or not all(re.fullmatch(r"-?\d+\.\d{6}", x) for x in scores.values()):
            return False
        best = max(map(float, scores.values()))
        answers = [name for name, x in scores.items() if float(x) == best]
        answers.append("|".join(name for name, x in scores.items() if float(x) > 0.5))
        if has_labels and row[1] not in answers:
            return False
    return True


def _are_our_poses(path: Path) -> bool:
    with np.load(path) as arrays:
        return set(arrays) == {"paths", "poses", "class_names"}


def _is_our_mask(path: Path) -> bool:
    with images.opened(path) as image:
        return image.info.get(_PNG_KEY) == _PNG_MAKER


def _are_our_probabilities(path: Path) -> bool:
    return _is_our_mask(path.with_name(path.name.removesuffix(_PROBABILITIES) + ".png"))


_WRITERS = {"classification": _write_table, "segmentation": _write_masks, "redrawing": _write_table}
