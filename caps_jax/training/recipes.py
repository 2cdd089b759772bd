"""Defaults that follow the data and the model. `Config`'s own are those of CapsNet on MNIST."""

import dataclasses
import math
from typing import Any

import jax
from flax import nnx

from caps_jax.data.augment import Augmentation
from caps_jax.data.colour import is_colourful
from caps_jax.data.dataset import Dataset
from caps_jax.data.load import load
from caps_jax.data.source import Reading
from caps_jax.extensions import names
from caps_jax.models import kinds
from caps_jax.models.cnn import BaselineCNN
from caps_jax.models.network import Network
from caps_jax.models.own import OwnModel
from caps_jax.models.saved import EDITION
from caps_jax.models.segmenter import Segmenter
from caps_jax.routing.function import RoutingFunction
from caps_jax.support.errors import RunError, as_run_error
from caps_jax.tasks.table import TASKS
from caps_jax.training import continuing, hosts, transfer
from caps_jax.training.config import Config, as_settings
from caps_jax.training.identity import Settings, without_effect
from caps_jax.training.options import ARGUMENTS, defaults_of_part
from caps_jax.training.settings import ONLY_ROUTINGS

_EXAMPLES_IN_A_RUN = 100_000
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 100

_FINETUNED_EPOCHS, _FINETUNED_BATCH = 5, 32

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

_BUDGET = ("epochs", "batch_size")

_MOST_LAST_DECODER_WEIGHTS, _NARROWEST_DECODER = 2**22, 8
# The settings of a capsule model that its size, and so that of matched_cnn, depends on.
_SIZES = (
    *("stem", "conv_features", "primary_types", "primary_dim", "hidden_types", "class_dim"),
    *("share_weights", "routing", "routing_bias"),
)

# What `load_for` reads.
DATA_SETTINGS = (
    "dataset",
    "image_size",
    "validation_size",
    "init_from",
    "continue_from",
    *Reading.settings(),
)


def load_for(asked: Config, edition: int = EDITION) -> Dataset:
    if asked.continue_from:
        return continuing.load(asked)
    start = hosts.agreed(lambda: transfer.start_of(asked)) if asked.init_from else None
    if start and not asked.task and Config.of(transfer.settings_of(asked)).has_masks:
        asked = dataclasses.replace(asked, task=Segmenter.task)
    backbone = asked.backbone() or {}
    usual = backbone.get("side") or _PAPERS.get(_name(asked), {}).get("image_size")
    dataset = load(
        asked.dataset,
        image_size=asked.image_size or usual,
        multiple=backbone.get("multiple", 1),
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
    asked = Config.of(given)
    inherited = transfer.settings_of(asked) if asked.init_from else {}
    model = _model_of(given, inherited)
    chosen = (inherited if inherited.get("model") == model else {}) | given | {"model": model}
    network = kinds.class_of(model, chosen.get("task"))
    _check_task(model, network, asked, dataset)
    # Only a user's own module needs to be told its task.
    chosen["task"] = None if network.task == kinds.class_of(model).task else network.task

    declared = as_settings({k: x for k, x in kinds.defaults_of(model).items() if k in ARGUMENTS})
    defaults = declared | _for_data(asked, dataset, network)
    parts = Config.of(defaults | chosen | {"epochs": Config.epochs})
    defaults |= network.recipe
    rule = kinds.rule_of(parts.routing) if parts.part_named("routing") else None
    if isinstance(rule, RoutingFunction):
        defaults["routing_bias"] = False
    if is_attention := bool(rule and not rule.length_is_score):
        defaults |= {"loss": "cross_entropy", "vote_scale": 1.0}
    if _name(asked) in _MNIST:
        defaults["epochs"] = max(network.mnist_epochs, 2.0 * is_attention)
    if names.is_pretrained(parts.part_named("stem")):
        defaults |= _for_backbone(parts, dataset)
    is_adapted = network is not kinds.maker_of(model)
    for role in names.ROLES if is_adapted else ("stem", "routing"):
        options = defaults_of_part(role, name) if (name := parts.part_named(role)) else {}
        defaults |= as_settings({k: x for k, x in options.items() if k in ARGUMENTS})
    if network is OwnModel and getattr(_shapes(parts, dataset), "gives_logits", False):
        defaults |= BaselineCNN.recipe
    if network.is_matched:
        defaults |= _to_match(given, dataset)
    defaults = TASKS[network.task].defaults(defaults, asked, dataset)
    most = 2 ** int(math.log2(dataset.train.size))
    defaults["batch_size"] = min(defaults.get("batch_size", Config.batch_size), most)
    if asked.steps:
        defaults["epochs"] = Config.epochs
    return _checked(Config.of(defaults | chosen))


def _model_of(given: Settings, inherited: Settings) -> str:
    usual = kinds.OF_TASKS[given.get("task") or Network.task].default
    earlier = inherited.get("model", usual)
    if given.get("task") and kinds.class_of(earlier, inherited.get("task")).task != given["task"]:
        earlier = usual
    return str(given.get("model", ONLY_ROUTINGS.get(given.get("routing", ""), earlier)))


def _check_task(model: str, network: type[Network], asked: Config, dataset: Dataset) -> None:
    if asked.task not in (None, network.task):
        fitting = [name for name, x in kinds.NETWORKS.items() if x.task == asked.task]
        raise RunError(f"--task={asked.task} takes --model={' or '.join(fitting)}, not {model}")
    if dataset.has_masks != (network.task == Segmenter.task):
        raise RunError(f"--init_from is a run of another task: give --task={network.task}")


def unused(given: Settings, config: Config, dataset: Dataset) -> list[str]:
    """A line for the flags that this run has no use for. A sweep over models has some."""
    network = config.network
    taken = set(config.arguments()) | ({"routing"} if network.only_routing else set())
    if network.is_matched and "parameters" not in given:
        taken |= {"match"} | (set(_SIZES) & _match_of(given, dataset).arguments().keys())
    idle = {*ARGUMENTS, "match", *dict(config.options)} - taken
    idle |= without_effect(config.describe(dataset))
    idle -= {*config.options_of("stem"), *config.options_of("routing")}
    flags = ", ".join(f"--{name}" for name in given if name in idle)
    routing = f" and --routing={config.routing}" * ("routing" in config.arguments())
    line = f"Without effect under --model={config.model}{routing}, with these settings: {flags}"
    return [line] if flags else []


def _checked(config: Config) -> Config:
    """A routing that belongs to one network goes with no other that routes, and the reverse."""
    only = config.network.only_routing
    routes = only or "routing" in kinds.defaults_of(config.model)
    if routes and (only or config.routing in ONLY_ROUTINGS) and config.routing != only:
        routing = only or config.routing
        raise RunError(
            f"--routing={config.routing} does not go with --model={config.model}: only "
            f"--routing={routing} routes the capsules of --model={ONLY_ROUTINGS[routing]}"
        )
    return config


def _shapes(config: Config, dataset: Dataset) -> Any:
    """The network, with mere shapes for weights."""
    with as_run_error():
        return nnx.eval_shape(lambda: config.describe(dataset).build(nnx.Rngs(0)))


def _to_match(given: Settings, dataset: Dataset) -> Settings:
    """The size of a capsule model without its decoder, and the budget that it is trained on."""
    config = _match_of(given, dataset)
    parameters = sum(
        x.size for x in jax.tree.leaves(nnx.state(_shapes(config, dataset), nnx.Param))
    )
    return {"parameters": parameters} | {name: getattr(config, name) for name in _BUDGET}


def _match_of(given: Settings, dataset: Dataset) -> Config:
    own = {"model": given.get("match", Config.match), "decoder": "none", "init_from": None}
    return with_defaults(given | own, dataset)


def _for_backbone(parts: Config, dataset: Dataset) -> Settings:
    """Without augmentation or a decoder, a frozen stem's features are computed only once."""
    recipe = {"decoder": "none", "share_weights": True, "primary_types": 16, "standardize": False}
    if parts.finetune:
        epochs = min(_FINETUNED_EPOCHS, max(1, _EXAMPLES_IN_A_RUN // dataset.train.size))
        return recipe | {"epochs": float(epochs), "batch_size": _FINETUNED_BATCH}
    return recipe | dataclasses.asdict(Augmentation())


def _name(asked: Config) -> str:
    """The data set's name, without a TFDS version."""
    return ":".join(asked.dataset.split(":")[:2])


def _for_data(asked: Config, dataset: Dataset, network: type[Network]) -> Settings:
    """The data's defaults. In photos a thing may stand anywhere and face either way."""
    if _name(asked) in _PAPERS:
        return _PAPERS[_name(asked)]
    first = dataset.edition == 1
    photos = dataset.image_shape[2] == 3 if first else is_colourful(dataset.train.images)
    hidden, last = (128, 256) if photos else map(int, Config.decoder_hidden.split(","))
    if not first:
        room = _MOST_LAST_DECODER_WEIGHTS // math.prod(asked.cropped(dataset.image_shape))
        last = min(last, max(room, _NARROWEST_DECODER))
    epochs = min(max(_EXAMPLES_IN_A_RUN // dataset.train.size, _FEWEST_EPOCHS), _MOST_EPOCHS)
    return network.recipe_for_own_images(photos) | {
        "decoder_hidden": f"{hidden},{last}",
        "epochs": float(epochs),
        "max_shift": min(dataset.image_shape[:2]) // (8 if photos else 16),
        "fill": "edge",
        "flip": photos and _name(asked) not in _NEVER_FLIPPED,
        "brightness": 0.1 * photos,
        "contrast": 0.2 * photos,
    }
