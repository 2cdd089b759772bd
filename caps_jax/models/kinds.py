"""The networks that a run folder can hold, by name, and the arguments that each takes."""

import inspect
from typing import Any

from caps_jax.models.autoencoder import TransformingAutoencoder
from caps_jax.models.capsnet import CapsNet
from caps_jax.models.classifier import Classifier
from caps_jax.models.cnn import BaselineCNN, MatchedCNN
from caps_jax.models.deep import DeepCaps
from caps_jax.models.efficient import EfficientCapsNet
from caps_jax.models.matrix import MatrixCapsNet

CAPSULE_NETWORKS: dict[str, type[Classifier]] = {
    "capsnet": CapsNet,
    "efficient": EfficientCapsNet,
    "deep": DeepCaps,
    "matrix": MatrixCapsNet,
}
CLASSIFIERS = CAPSULE_NETWORKS | {"cnn": BaselineCNN, "matched_cnn": MatchedCNN}
NETWORKS: dict[str, Any] = {**CLASSIFIERS, "transforming_autoencoder": TransformingAutoencoder}


def defaults_of(name: str) -> dict[str, Any]:
    """Every argument of a network, with its default. `**options` stands for those of its base."""
    found: dict[str, Any] = {}
    for cls in NETWORKS[name].__mro__:
        arguments = list(inspect.signature(cls.__init__).parameters.values())[1:]
        found = {x.name: x.default for x in arguments if x.kind != x.VAR_KEYWORD} | found
        if arguments[-1].kind != inspect.Parameter.VAR_KEYWORD:
            break
    return found
