"""Defaults that follow the data and the model. `Config`'s own are those of CapsNet on MNIST."""

import dataclasses
import math

import jax
from flax import nnx

from caps_jax.data.colour import is_colourful
from caps_jax.data.dataset import Dataset
from caps_jax.data.load import load
from caps_jax.models.kinds import defaults_of
from caps_jax.models.saved import EDITION
from caps_jax.support.errors import RunError, as_run_error
from caps_jax.training import hosts, transfer
from caps_jax.training.config import ARGUMENTS, Config, as_settings
from caps_jax.training.identity import Settings, without_effect

_EXAMPLES_IN_A_RUN = 100_000
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 100

_MNIST = ("mnist", "tfds:mnist")
# The preprocessing of the authors' code. These keep the paper's network too.
_PAPERS: dict[str, Settings] = {
    **{name: {} for name in _MNIST},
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

# By model, and then by routing. The capsules' were chosen on MNIST's validation split, and the CNNs
# have Adam's usual rate.
_RECIPES: dict[str, Settings] = {
    "efficient": {"batch_size": 32},
    "deep": {"batch_size": 32},
    "matrix": {
        "routing": "em",
        "routing_iters": 2,
        "loss": "spread",
        "batch_size": 16,
        "learning_rate": 1e-2,
    },
    "cnn": {"loss": "cross_entropy", "learning_rate": 1e-3},
    "matched_cnn": {"loss": "cross_entropy", "learning_rate": 1e-3},
    "inverted_attention": {"loss": "cross_entropy", "vote_scale": 1.0},
}
_EPOCHS_ON_MNIST = {"efficient": 6.0, "deep": 3.0, "inverted_attention": 2.0}
_BUDGET = ("epochs", "batch_size")

_MOST_LAST_DECODER_WEIGHTS, _NARROWEST_DECODER = 2**22, 8
# The settings of a capsule model that its size, and so that of matched_cnn, depends on.
_SIZES = (
    *("stem", "conv_features", "primary_types", "primary_dim", "hidden_types", "class_dim"),
    *("share_weights", "routing", "routing_bias"),
)

# What `load_for` reads.
DATA_SETTINGS = (
    *("dataset", "image_size", "validation_size", "init_from"),
    *("exclude", "layout", "label", "pixel_range"),
)


def load_for(asked: Config, edition: int = EDITION) -> Dataset:
    run = asked.init_from
    start = hosts.agreed(lambda: transfer.start_of(run)) if run else None
    dataset = load(
        asked.dataset,
        image_size=asked.image_size or _PAPERS.get(_name(asked), {}).get("image_size"),
        validation_size=asked.validation_size,
        image_shape=start.run.description.input_shape if start and not asked.image_size else None,
        reading=asked.reading(edition),
        earlier=start.run if start and edition > 1 else None,
    )
    return (
        dataclasses.replace(dataset, init_digest=start.digest) if start and edition > 1 else dataset
    )


def with_defaults(given: Settings, dataset: Dataset) -> Config:
    """Later ones win: the network's own defaults, the data's, the recipes, --init_from's, flags."""
    asked = Config(**given)
    inherited = transfer.settings_of(asked.init_from) if asked.init_from else {}
    usual = "matrix" if asked.routing == "em" else inherited.get("model", Config.model)
    model = given.get("model", usual)
    chosen = (inherited if inherited.get("model") == model else {}) | given | {"model": model}

    defaults = as_settings(defaults_of(model)) | _for_data(asked, dataset, model)
    routing = (defaults | chosen)["routing"] if "routing" in defaults else ""
    for name in (model, routing):
        defaults |= _RECIPES.get(name, {})
    if _name(asked) in _MNIST:
        defaults["epochs"] = max(_EPOCHS_ON_MNIST.get(x, Config.epochs) for x in (model, routing))
    if dataset.multi_label and defaults.get("loss") == "spread":
        defaults["loss"] = "margin"  # The spread loss sets no threshold for being present.
    if model == "matched_cnn":
        defaults |= _to_match(given, dataset)
    most = 2 ** int(math.log2(dataset.train.size))
    defaults["batch_size"] = min(defaults.get("batch_size", Config.batch_size), most)
    if asked.steps:
        defaults["epochs"] = Config.epochs
    return _checked(Config(**defaults | chosen))


def unused(given: Settings, config: Config, dataset: Dataset) -> list[str]:
    """A line for the flags that this run has no use for. A sweep over models has some."""
    taken = set(config.arguments()) | ({"routing"} if config.model == "matrix" else set())
    if config.model == "matched_cnn" and "parameters" not in given:
        match = _match_of(given, dataset)
        taken |= {"match"} | (set(_SIZES) & match.arguments().keys())
    idle = ({*ARGUMENTS, "match"} - taken) | without_effect(config.describe(dataset))
    flags = ", ".join(f"--{name}" for name in given if name in idle)
    routing = f" and --routing={config.routing}" * ("routing" in config.arguments())
    line = f"Without effect under --model={config.model}{routing}, with these settings: {flags}"
    return [line] if flags else []


def _checked(config: Config) -> Config:
    if (config.routing == "em") != (config.model == "matrix") and "cnn" not in config.model:
        raise RunError(
            f"--routing={config.routing} does not go with --model={config.model}: "
            "--model=matrix has matrix capsules, which --routing=em alone routes"
        )
    return config


def _to_match(given: Settings, dataset: Dataset) -> Settings:
    """The size of a capsule model without its decoder, and the budget that it is trained on."""
    config = _match_of(given, dataset)
    with as_run_error():
        network = nnx.eval_shape(lambda: config.describe(dataset).build(nnx.Rngs(0)))
    parameters = sum(x.size for x in jax.tree.leaves(nnx.state(network, nnx.Param)))
    return {"parameters": parameters} | {name: getattr(config, name) for name in _BUDGET}


def _match_of(given: Settings, dataset: Dataset) -> Config:
    own = {"model": Config(**given).match, "decoder": "none", "init_from": None}
    return with_defaults(given | own, dataset)


def _name(asked: Config) -> str:
    """Without a TFDS version."""
    return ":".join(asked.dataset.split(":")[:2])


def _for_data(asked: Config, dataset: Dataset, model: str) -> Settings:
    """Colour is taken for photos, in which a thing may stand anywhere and face either way."""
    if _name(asked) in _PAPERS:
        return _PAPERS[_name(asked)]
    first = dataset.edition == 1
    photos = dataset.image_shape[2] == 3 if first else is_colourful(dataset.train.images)
    hidden, last = (128, 256) if photos else map(int, Config.decoder_hidden.split(","))
    if not first:
        room = _MOST_LAST_DECODER_WEIGHTS // math.prod(asked.cropped(dataset.image_shape))
        last = min(last, max(room, _NARROWEST_DECODER))
    epochs = min(max(_EXAMPLES_IN_A_RUN // dataset.train.size, _FEWEST_EPOCHS), _MOST_EPOCHS)
    smaller = {"stem": "downsampling", "conv_features": 128, "primary_types": 16}
    return (smaller | {"share_weights": photos} if model == "capsnet" else {}) | {
        "decoder_hidden": f"{hidden},{last}",
        "epochs": float(epochs),
        "max_shift": min(dataset.image_shape[:2]) // (8 if photos else 16),
        "fill": "edge",
        "flip": photos and _name(asked) not in _NEVER_FLIPPED,
        "brightness": 0.1 * photos,
        "contrast": 0.2 * photos,
    }
