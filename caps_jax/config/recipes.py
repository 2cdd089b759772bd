"""The built-in models, with the options that each takes and the defaults that suit it.

`defaults.py` and each task add defaults for the data. Any other is the one in `settings.py`. A
saved run holds all of its settings, so these defaults may change.
"""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple, Unpack

from caps_jax.layers.options import LayerOptions
from caps_jax.models.autoencoder import TransformingAutoencoder
from caps_jax.models.baselines import BaselineCNN, LinearHead, MatchedCNN, TwinCNN
from caps_jax.models.capsnet import CapsNet
from caps_jax.models.deep import DeepCaps
from caps_jax.models.efficient import EfficientCapsNet
from caps_jax.models.matrix import MatrixCapsNet
from caps_jax.models.network import Network
from caps_jax.models.routing_options import RoutingOptions
from caps_jax.models.segcaps import SegCaps
from caps_jax.models.unet import UNet
from caps_jax.support.settings import Settings, keywords_of

# The arguments that the runner itself passes to a model or a stem.
SUPPLIED = ("image_shape", "num_classes", "multi_label", "implementation", "rngs")


class Option(NamedTuple):
    """A flag that belongs to a model, a stem or a routing. A user's code may reuse its name."""

    default: Any
    doc: str


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the runner builds and trains one model.

    Attributes:
        network: The model's class.
        options: The arguments of its constructor that are no settings. Each becomes a flag.
        defaults: Its defaults on any data.
        grey_defaults, photo_defaults: Further defaults on data that has no recipe in `DATASETS`.
            Images of several bands get those of photos.
        by_routing: Further defaults under a routing, which replace that routing's own.
        mnist_epochs: The length of its run on MNIST.
    """

    network: type[Network]
    options: dict[str, Option] = dataclasses.field(default_factory=dict)
    defaults: Settings = dataclasses.field(default_factory=dict)
    grey_defaults: Settings = dataclasses.field(default_factory=dict)
    photo_defaults: Settings = dataclasses.field(default_factory=dict)
    by_routing: dict[str, Settings] = dataclasses.field(default_factory=dict)
    mnist_epochs: float = 1.0

    @functools.cached_property
    def settings(self) -> tuple[str, ...]:
        """The settings that a built-in constructor is given, as arguments of the same names."""
        others = {*SUPPLIED, *self.options, "param_dtype"}  # A run's weights are always float32.
        return tuple(name for name in argument_names(self.network) if name not in others)

    @property
    def is_matched(self) -> bool:
        """Whether the network takes its size from the model of --match."""
        return issubclass(self.network, MatchedCNN)


def argument_names(constructor: Any) -> list[str]:
    """Returns a model's arguments, with those that its `**options` or a base class's stand for."""
    names = list(keywords_of(constructor))
    for cls in getattr(constructor, "__mro__", ()):
        signature = inspect.getfullargspec(cls.__init__)
        if not signature.varkw:  # It passes nothing on to its base class.
            break
        for group in (RoutingOptions, LayerOptions):
            if signature.annotations.get(signature.varkw) == Unpack[group]:
                return names + [name for name in group.__annotations__ if name not in names]
    return names


def inherited_arguments(constructor: Any) -> set[str]:
    """Returns the arguments of a model's built-in base classes that the user's own do not name."""
    built_in, own = set[str](), set[str]()
    for cls in getattr(constructor, "__mro__", ()):
        if "__init__" in vars(cls):
            names = built_in if cls.__module__.startswith("caps_jax.") else own
            names.update(inspect.signature(cls.__init__).parameters)
    return built_in - own


_PRIMARY_WINDOW = {
    "primary_kernel_size": Option(
        None, "The primary capsules' filter size. It is 9 after the paper's stem, and otherwise 1."
    ),
    "primary_stride": Option(
        None, "The primary capsules' stride. It is 2 after the paper's stem, and otherwise 1."
    ),
}
_BATCH_NORM = Option(
    True, "Whether the stem of matrix, or all of segcaps, has batch norms. Under em, it has none."
)
_SMALL_STEM = {"stem": "downsampling", "conv_features": 128}
_SMALL_PRIMARY = _SMALL_STEM | {"primary_types": 16}

LOGIT_DEFAULTS = {"loss": "cross_entropy", "learning_rate": 1e-3}  # Adam's usual rate

SERIES_DEFAULTS = {
    "stem": "timed_series",
    "conv_features": 64,
    "primary_types": 8,
    "share_weights": True,
    "primary_gain": 1.0,
    "decoder": "none",
}

MODELS = {
    "capsnet": Recipe(
        CapsNet,
        options=_PRIMARY_WINDOW,
        grey_defaults=_SMALL_PRIMARY,
        photo_defaults=_SMALL_PRIMARY | {"share_weights": True},
    ),
    "efficient": Recipe(
        EfficientCapsNet,
        defaults={
            "routing": "self_attention",
            "primary_types": 16,
            "vote_scale": 1.0,
            "batch_size": 32,
        },
        mnist_epochs=6.0,
    ),
    "deep": Recipe(
        DeepCaps,
        defaults={
            "primary_types": 8,
            "class_dim": 32,
            "routing_bias": True,
            "vote_scale": 1.0,
            "decoder": "deconv",
            "batch_size": 32,
        },
        mnist_epochs=3.0,
    ),
    "matrix": Recipe(
        MatrixCapsNet,
        options={"batch_norm": _BATCH_NORM},
        defaults={
            "conv_features": 64,
            "primary_types": 8,
            "routing": "self_routing",
            "batch_size": 16,
            "learning_rate": 1e-2,
        },
        by_routing={
            "em": {"batch_norm": False},
            "vb": {"routing_iters": 2},
            # A wider margin saturates the gates, and wrong answers then get no gradient.
            "self_routing": {
                "loss": "spread",
                "spread_end": 0.4,
                "gate_gain": 1.0,
                "batch_size": 32,
            },
        },
        mnist_epochs=6.0,
    ),
    "cnn": Recipe(BaselineCNN, defaults=LOGIT_DEFAULTS),
    "matched_cnn": Recipe(MatchedCNN, defaults=LOGIT_DEFAULTS),
    "twin_cnn": Recipe(
        TwinCNN,
        options=_PRIMARY_WINDOW
        | {"pooling": Option("mean", "How twin_cnn pools under --share_weights: mean or max.")},
        defaults={"loss": "cross_entropy"},
        grey_defaults=_SMALL_PRIMARY,
        photo_defaults=_SMALL_PRIMARY | {"share_weights": True},
    ),
    "linear": Recipe(
        LinearHead,
        defaults={"loss": "cross_entropy"},
        grey_defaults=_SMALL_STEM,
        photo_defaults=_SMALL_STEM,
    ),
    "segcaps": Recipe(
        SegCaps,
        options={
            "conv_layers": Option(3, "The number of convolutions before segcaps's capsules."),
            "kernel_size": Option(3, "The filter size of segcaps."),
            "batch_norm": _BATCH_NORM,
        },
        defaults={
            "conv_features": 16,
            "primary_types": 1,
            "class_dim": 8,
            "routing_bias": True,
            "decoder": "none",
            "decoder_hidden": "64,128",
            "learning_rate": 1e-2,
        },
    ),
    "unet": Recipe(UNet, defaults={"conv_features": 48}),
    "transforming_autoencoder": Recipe(
        TransformingAutoencoder,
        options={
            "transform": Option("shift", "The auto-encoder's transformation: shift or affine."),
            "num_capsules": Option(None, "The auto-encoder's capsules. By default as published."),
            "recognition_units": Option(
                None, "The units with which each capsule finds its pose. By default as published."
            ),
            "generation_units": Option(
                None, "The units with which each capsule draws. By default as published."
            ),
        },
    ),
}

# Defaults that a routing brings, whichever model has it. So does the length of a run on MNIST,
# if it is longer than the model's.
ROUTING_DEFAULTS: dict[str, Settings] = {
    "inverted_attention": {"loss": "cross_entropy", "vote_scale": 1.0},
    "em": {"loss": "spread", "vote_scale": 1.0, "routing_iters": 2},
    "vb": {"loss": "cross_entropy", "vote_scale": 1.0},
    "self_routing": {"loss": "cross_entropy", "vote_scale": 1.0, "gate_gain": 30.0},
}
ROUTING_MNIST_EPOCHS = {"inverted_attention": 2.0}

# What --help says of the built-in routings' own options. It adds the name of the routing.
ROUTING_OPTION_DOCS = {
    "least_coupling": "A capsule's coupling to the parent that it agrees with least.",
    "share_among_windows": "Makes a capsule's couplings sum to 1 over all the windows that see it, "
    "and not in each, in the convolutional layers of --model=matrix.",
    "norm_each_entry": "Gives each entry of a pose batch statistics of its own.",
    "gate_gain": "A factor on the weights with which a capsule chooses its parents. Under Adam a "
    "larger one learns faster. Models other than matrix raise its default to 30.",
}

MNIST = ("mnist", "tfds:mnist")
# The data sets of the capsule papers keep the paper's network, and its authors' preprocessing.
DATASETS: dict[str, Settings] = {
    **{name: {"max_shift": 2} for name in MNIST},
    "tfds:smallnorb": {
        "image_size": 48,
        "crop": 32,
        "brightness": 63 / 255,
        "contrast": 0.8,
        "standardize": True,
        "epochs": 5.0,
    },
}

WEIGHT_DECAYS = {"adam": 0.0, "adamw": 1e-4, "sgd": 0.0, "lion": 1e-3}  # as in optax
