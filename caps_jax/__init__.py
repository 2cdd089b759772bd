"""Capsule networks for JAX and Flax. The names here are the public interface; the rest is private.

Axes: `...` batch axes (none or several), I children, J parents, T child types, D the size of a
child, O the size of a parent. Images are `[..., H, W, C]`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from caps_jax.capsules import capsule_length, squash, votes
from caps_jax.layers.conv_caps import ConvCaps
from caps_jax.layers.decoder import DeconvDecoder, DenseDecoder
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.primary import PrimaryCaps
from caps_jax.layers.shared_conv_caps import SharedConvCaps
from caps_jax.layers.stems import ConvStem
from caps_jax.losses import AuxLoss, margin_loss, reconstruction_loss, spread_loss
from caps_jax.models.autoencoder import TransformingAutoencoder
from caps_jax.models.capsnet import CapsNet
from caps_jax.models.classifier import CapsNetOutput
from caps_jax.models.deep import DeepCaps
from caps_jax.models.efficient import EfficientCapsNet
from caps_jax.models.matrix import MatrixCapsNet
from caps_jax.models.segcaps import SegCaps
from caps_jax.routing.dynamic import (
    dynamic_routing,
    route_votes,
    routing_couplings,
    uniform_routing,
)
from caps_jax.routing.em import em_routing
from caps_jax.routing.inverted_attention import inverted_attention_routing
from caps_jax.routing.ops import VoteOps
from caps_jax.routing.rule import RoutingRule
from caps_jax.routing.self_attention import self_attention_routing
from caps_jax.support.version import __version__ as __version__

if TYPE_CHECKING:
    from caps_jax.api import evaluate, fit, sweep
    from caps_jax.serving.model import TrainedModel, load

# These need Orbax, TensorStore and Pillow, so each is imported when it is first used.
_LAZY_MODULES = {
    "TrainedModel": "caps_jax.serving.model",
    "load": "caps_jax.serving.model",
    "evaluate": "caps_jax.api",
    "fit": "caps_jax.api",
    "sweep": "caps_jax.api",
}

__all__ = [
    "AuxLoss",
    "CapsNet",
    "CapsNetOutput",
    "ConvCaps",
    "ConvStem",
    "DeconvDecoder",
    "DeepCaps",
    "DenseCaps",
    "DenseDecoder",
    "EfficientCapsNet",
    "MatrixCapsNet",
    "PrimaryCaps",
    "RoutingRule",
    "SegCaps",
    "SharedConvCaps",
    "TrainedModel",
    "TransformingAutoencoder",
    "VoteOps",
    "capsule_length",
    "dynamic_routing",
    "em_routing",
    "evaluate",
    "fit",
    "inverted_attention_routing",
    "load",
    "margin_loss",
    "reconstruction_loss",
    "route_votes",
    "routing_couplings",
    "self_attention_routing",
    "spread_loss",
    "squash",
    "sweep",
    "uniform_routing",
    "votes",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module 'caps_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
