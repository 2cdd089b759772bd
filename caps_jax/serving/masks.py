"""Writes a mask for each file, and goes on past those that cannot be read."""

import collections
from pathlib import Path

from PIL import Image, PngImagePlugin

from caps_jax.data.image_files import look
from caps_jax.data.mask_values import as_picture
from caps_jax.models.trained import TrainedModel
from caps_jax.serving.inputs import Trouble, answered
from caps_jax.serving.predict import mask_at
from caps_jax.serving.settings import Predicting
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.writing import replacing, writable

_KEY, _MAKER = "Software", "caps_jax"  # Only a file that says so is ever replaced.


def write_masks(model: TrainedModel, files: list[Path], settings: Predicting) -> None:
    if settings.poses or settings.regions:
        raise RunError("--poses and --regions are for classifiers, and this model segments")
    if not settings.output or Path(settings.output).suffix.lower() in (".csv", ".png", ".npz"):
        raise RunError("this model segments: give --output=FOLDER, for a mask of each image")
    if arrays := [str(x) for x in files if x.suffix.lower() == ".npz"]:
        raise RunError(f"a mask takes its image's name: give {arrays[0]} to TrainedModel.predict")
    targets = _targets(files, settings)
    mark = PngImagePlugin.PngInfo()
    mark.add_text(_KEY, _MAKER)
    trouble, count = Trouble(), 0
    answers = answered(model, [*map(Path, targets)], settings.batch_size, trouble)
    for (name, size), probabilities in answers:
        with replacing(writable(str(targets[name]))) as file:
            as_picture(mask_at(size, probabilities), model.class_names).save(
                file, "PNG", pnginfo=mark
            )
        count += 1
    say(f"Wrote {count:,} masks in {settings.output}")
    trouble.tell()


def _targets(files: list[Path], settings: Predicting) -> dict[str, Path]:
    """Each image's mask. One that was found in a folder keeps the folders below that."""
    output = Path(str(settings.output)).expanduser()
    roots = [x for text in settings.paths if (x := Path(text).expanduser()).is_dir()]
    sources = collections.defaultdict(list)
    for path in dict.fromkeys(files):
        if not (path.resolve().is_relative_to(output.resolve()) and _is_ours(path)):
            root = next((x for x in roots if path.is_relative_to(x)), path.parent)
            sources[output / path.relative_to(root).with_suffix(".png")].append(str(path))
    if clashes := [" and ".join(x) for x in sources.values() if x[1:]]:
        raise RunError(f"these would share a mask, so give them apart: {some_of(clashes, 3, '; ')}")
    if others := [str(x) for x in sources if x.exists() and not _is_ours(x)]:
        raise RunError(f"--output would overwrite {some_of(others)}: give another folder")
    return {name: target for target, (name,) in sources.items()}


def _is_ours(path: Path) -> bool:
    def maker(image: Image.Image) -> object:
        return image.info.get(_KEY)

    return look(maker, path) == _MAKER
