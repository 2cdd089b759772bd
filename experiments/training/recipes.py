"""Defaults that follow the data. `Config`'s own are the recipe for MNIST."""

import math
from typing import Any

from experiments.data.dataset import Dataset
from experiments.data.load import load
from experiments.training import transfer
from experiments.training.config import Config

_EXAMPLES_IN_A_RUN = 100_000
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 100

# These train the paper's network, with the preprocessing of its authors' code.
_PAPERS: dict[str, dict[str, Any]] = {
    "mnist": {},
    "tfds:mnist": {},
    "tfds:smallnorb": {
        "image_size": 48,
        "crop": 32,
        "max_shift": 0,
        "brightness": 63 / 255,
        "contrast": 0.8,
        "standardize": True,
        "epochs": 5.0,
    },
}
_NEVER_FLIPPED = ("tfds:svhn_cropped",)


DATA_SETTINGS = ("dataset", "image_size", "validation_size", "init_from")  # what `load_for` reads


def resolve(given: dict[str, Any]) -> tuple[Config, Dataset]:
    """Loads the data, and fills in the flags that were not given."""
    dataset = load_for(Config(**given))
    return with_defaults(given, dataset), dataset


def load_for(asked: Config) -> Dataset:
    inherits = asked.init_from is not None and not asked.image_size
    return load(
        asked.dataset,
        image_size=asked.image_size or _PAPERS.get(_name(asked), {}).get("image_size"),
        validation_size=asked.validation_size,
        image_shape=transfer.settings_of(str(asked.init_from))[1] if inherits else None,
    )


def with_defaults(given: dict[str, Any], dataset: Dataset) -> Config:
    asked = Config(**given)
    name = _name(asked)
    defaults = _PAPERS[name] if name in _PAPERS else _for_any(dataset, name not in _NEVER_FLIPPED)
    if asked.steps:
        defaults = defaults | {"epochs": Config.epochs}
    inherited = transfer.settings_of(asked.init_from)[0] if asked.init_from else {}
    return Config(**defaults | inherited | given)


def _name(asked: Config) -> str:
    """Without a TFDS version."""
    return ":".join(asked.dataset.split(":")[:2])


def _for_any(dataset: Dataset, may_flip: bool) -> dict[str, Any]:
    """Colour is taken for photos, in which a thing may stand anywhere and face either way."""
    photos, size = dataset.image_shape[2] == 3, dataset.train.size
    epochs = min(max(_EXAMPLES_IN_A_RUN // size, _FEWEST_EPOCHS), _MOST_EPOCHS)
    return {
        "stem": "downsampling",
        "conv_features": 128,
        "primary_types": 16,
        "share_weights": photos,
        "decoder_hidden": "128,256" if photos else Config.decoder_hidden,
        "epochs": float(epochs),
        "batch_size": min(Config.batch_size, 2 ** int(math.log2(size))),
        "max_shift": min(dataset.image_shape[:2]) // (8 if photos else 16),
        "fill": "edge",
        "flip": photos and may_flip,
        "brightness": 0.1 * photos,
        "contrast": 0.2 * photos,
    }
