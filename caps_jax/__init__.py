"""Capsule networks for JAX and Flax. The names here are the public interface; the rest is private.

Axes: `...` batch axes (none or several), I children, J parents, T child types, D the size of a
child, O the size of a parent. Images are `[..., H, W, C]`.
"""

from caps_jax.capsules import capsule_length, squash, votes
from caps_jax.layers.decoder import DenseDecoder
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.primary import PrimaryCaps
from caps_jax.losses import margin_loss, reconstruction_loss
from caps_jax.models.capsnet import CapsNet, CapsNetOutput
from caps_jax.models.trained import TrainedModel, load
from caps_jax.routing.dynamic import dynamic_routing
from caps_jax.routing.plain import route_votes, routing_couplings

__all__ = [
    "CapsNet",
    "CapsNetOutput",
    "DenseCaps",
    "DenseDecoder",
    "PrimaryCaps",
    "TrainedModel",
    "capsule_length",
    "dynamic_routing",
    "load",
    "margin_loss",
    "reconstruction_loss",
    "route_votes",
    "routing_couplings",
    "squash",
    "votes",
]
