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


def resolve(given: dict[str, Any]) -> tuple[Config, Dataset]:
    """Loads the data, and fills in the flags that were not given."""
    asked = Config(**given)
    name = ":".join(asked.dataset.split(":")[:2])  # without a TFDS version
    inherited, shape = transfer.settings_of(asked.init_from) if asked.init_from else ({}, None)
    dataset = load(
        asked.dataset,
        image_size=asked.image_size or _PAPERS.get(name, {}).get("image_size"),
        validation_size=asked.validation_size,
        image_shape=None if asked.image_size else shape,
    )
    defaults = _PAPERS[name] if name in _PAPERS else _for_any(dataset, name not in _NEVER_FLIPPED)
    if "steps" in given:
        defaults = defaults | {"epochs": Config.epochs}
    return Config(**defaults | inherited | given), dataset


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
