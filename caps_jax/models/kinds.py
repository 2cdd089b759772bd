"""The networks that a run folder can hold, by name, and the arguments that each takes."""

from typing import Any, NamedTuple

from caps_jax.extensions import names
from caps_jax.models.autoencoder import TransformingAutoencoder
from caps_jax.models.capsnet import CapsNet
from caps_jax.models.cnn import BaselineCNN, MatchedCNN
from caps_jax.models.deep import DeepCaps
from caps_jax.models.efficient import EfficientCapsNet
from caps_jax.models.linear import LinearHead
from caps_jax.models.matrix import MatrixCapsNet
from caps_jax.models.network import Network
from caps_jax.models.own import OwnModel, OwnSegmenter
from caps_jax.models.segcaps import SegCaps
from caps_jax.models.twin import TwinCNN
from caps_jax.models.unet import UNet
from caps_jax.routing.table import ResolvedRouting, resolve_routing
from caps_jax.support.errors import RunError
from caps_jax.support.options import Options, keywords_of

NETWORKS: dict[str, type[Network]] = {
    "capsnet": CapsNet,
    "efficient": EfficientCapsNet,
    "deep": DeepCaps,
    "matrix": MatrixCapsNet,
    "cnn": BaselineCNN,
    "matched_cnn": MatchedCNN,
    "twin_cnn": TwinCNN,
    "linear": LinearHead,
    "segcaps": SegCaps,
    "unet": UNet,
    "transforming_autoencoder": TransformingAutoencoder,
}


class TaskModels(NamedTuple):
    """A task's default network, and the class that adapts a user's own module to it."""

    default: str
    adapter: Any


# The values of --task.
OF_TASKS = {
    OwnModel.task: TaskModels("capsnet", OwnModel),
    OwnSegmenter.task: TaskModels("segcaps", OwnSegmenter),
}

# The arguments that the runner gives, and no flag.
SUPPLIED = ("image_shape", "num_classes", "multi_label", "implementation", "rngs")


def maker_of(name: str) -> Any:
    """The class or function that makes a network. A user's own is imported."""
    return names.find(name) if names.is_own(name) else NETWORKS[name]


def class_of(name: str, task: str | None = None) -> type[Network]:
    """The class that has the network's task and recipe. `task` is that of a user's own module."""
    maker = maker_of(name)
    is_ours = isinstance(maker, type) and issubclass(maker, Network)
    return maker if is_ours else OF_TASKS[task or Network.task].adapter


def defaults_of(name: str) -> Options:
    """Every argument of a network, with its default."""
    return keywords_of(maker_of(name))


def rule_of(name: str) -> ResolvedRouting:
    """The routing that a flag or a saved run names. A user's own is imported."""
    try:
        return resolve_routing(names.find(name) if names.is_own(name) else name)
    except ValueError as error:
        raise RunError(str(error)) from error
