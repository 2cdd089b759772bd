"""Resolves a run's settings: each one that is not given gets a default for the data and model."""

import dataclasses
import inspect
import math
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from caps_jax.config import networks, parts, recipes, user_code
from caps_jax.config.recipes import MODELS, Recipe
from caps_jax.config.settings import DATA, FIELDS, STEM_NAMES, Config
from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.colour import is_colourful
from caps_jax.data.dataset import Dataset
from caps_jax.data.kind import Kind
from caps_jax.models.backbones import hub
from caps_jax.models.classifier import STEMS
from caps_jax.models.network import Network
from caps_jax.models.own import OwnModel
from caps_jax.support.errors import RunError, as_run_error
from caps_jax.support.settings import Settings, is_plain, keywords_of, values_of
from caps_jax.tasks.registry import TASKS

# By default a run sees about this many images or series, within the bounds on its epochs.
_EXAMPLES_IN_A_RUN, _SERIES_IN_A_RUN = 100_000, 24_000
_FEWEST_EPOCHS, _MOST_EPOCHS, _MOST_FINETUNING_EPOCHS = 3, 100, 5
_PHOTO_DECODER = 128, 256  # The widths of its hidden layers.
# The decoder's last layer has weights for each pixel, so it is narrowed on large images.
_MOST_LAST_DECODER_WEIGHTS, _NARROWEST_DECODER = 2**22, 8
_RECONSTRUCTION_WEIGHT_OF_A_MEAN = 0.0005 * 784  # The paper weighs a sum over MNIST's 784 pixels.
# The flags that decide the size of the model that matched_cnn is matched to.
_MATCH_FLAGS = {
    *("match", "stem", "conv_features", "primary_types", "primary_dim", "hidden_types"),
    *("hidden_caps", "class_dim", "share_weights", "routing", "routing_bias"),
    *("primary_kernel_size", "primary_stride", "batch_norm", "learn_agreement_scale"),
}
# The settings whose values the defaults of other settings depend on.
DECIDING = (
    *DATA,
    *("model", "task", "match", "stem", "routing", "finetune", "optimizer", "crop"),
    *("init_from", "continue_from"),
)


def choose_model(flags: Settings, inherited: Settings) -> Settings:
    """Merges the flags onto the settings from a saved run, and adds the model and the task.

    If the flags ask for another model than the saved run's, nothing is inherited.
    """
    task = flags.get("task")
    if task not in (None, inherited.get("task")):
        inherited = {}
    default = inherited.get("model", TASKS[task or Network.task].default_model)
    model = flags.get("model", default)
    settings = inherited.copy() if inherited.get("model") == model else {}
    if flags.keys() & {"steps", "epochs"}:
        settings |= {"steps": None, "epochs": Config.epochs}  # Either flag replaces the old length.
    if flags.keys() & _MATCH_FLAGS:
        settings.pop("parameters", None)  # The matched model's size must be counted again.
    settings |= flags | {"model": model}
    settings["task"] = networks.recipe_of(str(model), settings.get("task")).network.task
    if task not in (None, settings["task"]):
        fitting = [name for name, x in MODELS.items() if x.network.task == task]
        raise RunError(f"--task={task} takes --model={' or '.join(fitting)}, not {model}")
    if "stem" in settings:
        settings["stem"] = _stem_name(settings["stem"])
    return settings


def resolve(settings: Settings, dataset: Dataset) -> Config:
    """Fills in the settings that `choose_model` has left open.

    Later defaults replace earlier ones: the data's, the model's, the routing's, a pretrained
    stem's, those in a user's network, the task's, and those in a user's loss or optimiser.
    """
    given = Config.of(settings)
    recipe = networks.recipe_of(given.model, given.task)
    # A user's model may choose its own stem and routing, whose defaults come next.
    defaults = _defaults_for_data(given, recipe, dataset)
    defaults |= _defaults_in_user_code("model", given.model)

    # The default of --epochs is left out here, since `Config` refuses one beside --steps.
    so_far = Config.of(defaults | settings | {"epochs": Config.epochs})
    named = parts.parts_of(so_far)
    routing = named.get("routing", "")
    defaults |= recipes.ROUTING_DEFAULTS.get(routing, {}) | recipe.by_routing.get(routing, {})
    if routing and not parts.find_routing(routing).has_logits:
        defaults["routing_bias"] = False
    if dataset_name(given) in recipes.MNIST:
        defaults["epochs"] = max(recipe.mnist_epochs, recipes.ROUTING_MNIST_EPOCHS.get(routing, 0))
    if hub.is_pretrained(named.get("stem")):
        if dataset.kind is Kind.SERIES:
            raise RunError("a pretrained --stem is for images")
        defaults |= _defaults_for_backbone(given.finetune, dataset)
    for role, name in named.items():  # The model's come again, to replace those just added.
        defaults |= _defaults_in_user_code(role, name)
    if recipe.network is OwnModel and getattr(_shapes(so_far, dataset), "gives_logits", False):
        defaults |= recipes.LOGIT_DEFAULTS
    if recipe.is_matched:
        defaults |= _defaults_to_match(settings, dataset)

    task = TASKS[recipe.network.task]
    defaults = task.defaults(defaults, settings, dataset)
    if not dataset.kind.is_tiled:  # Of such an image, a batch may hold several crops.
        largest_batch = 2 ** int(math.log2(dataset.train.size))
        defaults["batch_size"] = min(defaults.get("batch_size", Config.batch_size), largest_batch)
    defaults["scale_input"] = dataset_name(given) not in recipes.DATASETS
    defaults["weight_decay"] = recipes.WEIGHT_DECAYS.get(given.optimizer, 0.0)
    for role, name in parts.training_parts(given).items():
        defaults |= _defaults_in_user_code(role, name)
    shape = task.network_shape(dataset.image_shape, (defaults | settings).get("crop"))
    defaults["reconstruction_weight"] = _RECONSTRUCTION_WEIGHT_OF_A_MEAN / math.prod(shape)
    config = Config.of(defaults | settings)
    _check_no_default_is_lost(config, settings)
    return config


def used_by_match(flags: Settings, dataset: Dataset) -> set[str]:
    """Returns the flags that matched_cnn's size depends on, through the model that it matches."""
    spec = networks.network_spec(_matched_config(flags, dataset), dataset)
    return {"match"} | (_MATCH_FLAGS & spec.arguments.keys())


def dataset_name(config: Config) -> str:
    """Returns the value of --dataset, without any TFDS version."""
    return ":".join(config.dataset.split(":")[:2])


def _stem_name(stem: str) -> str:
    """Checks --stem, and gives a local folder the prefix of a pretrained stem."""
    if stem not in STEMS and stem and Path(stem).expanduser().is_dir():
        return hub.PREFIX + stem
    if not hub.is_pretrained(stem) and not STEM_NAMES.holds(stem):
        raise RunError(
            f"--stem must be hf:REPOSITORY, a folder with its files, or {STEM_NAMES.wording}, "
            f"got {stem!r}"
        )
    return stem


def _defaults_for_data(given: Config, recipe: Recipe, dataset: Dataset) -> Settings:
    """Returns the defaults for the decoder, the epochs and the augmentation on this data."""
    if dataset_name(given) in recipes.DATASETS:
        return recipes.DATASETS[dataset_name(given)] | recipe.defaults
    if dataset.kind is Kind.SERIES:
        return _defaults_for_series(given, recipe, dataset)
    photos = is_colourful(dataset.train.images)
    hidden, last = _PHOTO_DECODER if photos else map(int, Config.decoder_hidden.split(","))
    pixels = math.prod(TASKS[recipe.network.task].network_shape(dataset.image_shape, given.crop))
    last = min(last, max(_MOST_LAST_DECODER_WEIGHTS // pixels, _NARROWEST_DECODER))
    epochs = _EXAMPLES_IN_A_RUN // dataset.train.size
    epochs = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)
    defaults = {
        "decoder_hidden": f"{hidden},{last}",
        "epochs": float(epochs),
        "max_shift": min(dataset.image_shape[:2]) // (8 if photos else 16),
        "fill": "edge",
    }
    # Photos, and images of several bands, are alike all over. A matrix for each position would
    # saturate on them.
    has_bands = dataset.image_shape[2] not in (1, 3)
    of_kind = recipe.photo_defaults if photos or has_bands else recipe.grey_defaults
    return defaults | recipe.defaults | of_kind


def _defaults_for_series(given: Config, recipe: Recipe, dataset: Dataset) -> Settings:
    """Returns the defaults on signals. It refuses the models and flags that are for images."""
    if not recipe.network.takes_series:
        raise RunError(
            f"--model={given.model} is for images: series take capsnet, twin_cnn or linear"
        )
    for name, usual in dataclasses.asdict(Augmentation()).items():
        if getattr(given, name) != usual:
            raise RunError(f"--{name} is for images: to augment series, give your own --augment")
    size = dataset.train.size
    epochs = float(max(math.ceil(_SERIES_IN_A_RUN / size), _FEWEST_EPOCHS))
    batch_size = 16 if size < _SERIES_IN_A_RUN / _FEWEST_EPOCHS else 64
    return recipe.defaults | recipes.SERIES_DEFAULTS | {"epochs": epochs, "batch_size": batch_size}


def _defaults_for_backbone(finetune: bool, dataset: Dataset) -> Settings:
    """Returns a pretrained stem's defaults, under which a frozen one runs only once."""
    defaults = {"decoder": "none", "share_weights": True, "primary_types": 16, "standardize": False}
    if finetune:
        epochs = min(_MOST_FINETUNING_EPOCHS, max(1, _EXAMPLES_IN_A_RUN // dataset.train.size))
        return defaults | {"epochs": float(epochs), "batch_size": 32}
    return defaults | dataclasses.asdict(Augmentation())


def _defaults_in_user_code(role: str, name: str) -> Settings:
    """Returns the defaults of a part's options that are named like settings.

    What a subclass only inherits from a built-in network is left to that network's recipe.
    """
    options = parts.option_defaults(role, name)
    stated = options.keys() & FIELDS.keys()
    if role == "model" and user_code.is_user_code(name):
        stated -= recipes.inherited_arguments(user_code.find(name))
    return parts.to_settings({k: options[k] for k in stated})


def _check_no_default_is_lost(config: Config, given: Settings) -> None:
    """Refuses a user's model whose default for a setting is an object, which a run cannot save.

    The runner would pass the setting in its place. That is harmless if it is what the object is
    called, as with `dtype=jnp.float32`.
    """
    if not user_code.is_user_code(config.model):
        return
    keywords = keywords_of(user_code.find(config.model))
    for name in parts.settings_taken(config.model):
        default, value = keywords.get(name), getattr(config, name)
        is_object = not is_plain(default) and default is not inspect.Parameter.empty
        if is_object and name not in given and getattr(default, "__name__", None) != value:
            raise RunError(
                f"the default of {name} in {config.model} is an object, which --{name}={value} "
                f'would replace. Write it as text, like "my_file:my_idea" or "bfloat16", or give '
                f"--{name}"
            )


def _defaults_to_match(settings: Settings, dataset: Dataset) -> Settings:
    """Returns the parameter count of --match without its decoder, and its training budget."""
    config = _matched_config(settings, dataset)
    parameters = jax.tree.leaves(nnx.state(_shapes(config, dataset), nnx.Param))
    budget = values_of(config, ["epochs", "batch_size"])
    return {"parameters": sum(x.size for x in parameters)} | budget


def _matched_config(settings: Settings, dataset: Dataset) -> Config:
    match = {"model": settings.get("match", Config.match), "decoder": "none"}
    return resolve(choose_model(settings | match, {}), dataset)


def _shapes(config: Config, dataset: Dataset) -> Any:
    """Returns the network with shapes in place of its weights."""
    with as_run_error():
        return networks.network_spec(config, dataset).shapes()
