"""Digests of what a user's code computes, which its files alone cannot show."""

import platform
from typing import Any

import jax
import numpy as np
from flax import nnx

from caps_jax.config.networks import NetworkSpec
from caps_jax.kernels import native
from caps_jax.models.network import Supervised, reseeded
from caps_jax.runs.folder import current_versions
from caps_jax.runs.records import digest
from caps_jax.support.errors import RunError


def tracer_digest() -> str:
    """Returns a hash of all that a traced program's text depends on, besides the user's code."""
    machine = jax.local_devices()[0].device_kind, native.load_error(), platform.python_version()
    settings = jax.enable_x64.value, jax.default_matmul_precision.value
    return digest(repr((current_versions(), machine, settings)))


def network_digest(spec: NetworkSpec) -> str | None:
    """Returns a hash of how a network of the user's answers, with every constant that it reads."""
    network = spec.shapes(implementation="xla") if spec.user_code else None
    if not isinstance(network, Supervised):
        return None
    graph, whole = nnx.split(network)
    rng_state, state = nnx.split_state(whole, nnx.RngState, ...)

    def answer(state: nnx.State, images: jax.Array) -> Any:
        model: Any = nnx.merge(graph, reseeded(rng_state, jax.random.key(0)), state, copy=True)
        model.eval()
        return model(images)

    traced = jax.jit(answer).trace(state, np.zeros((2, *spec.image_shape), np.float32))
    # JAX keeps such arrays as constants or, in some versions, as further arguments.
    has_more_inputs = len(traced.jaxpr.in_avals) > len(jax.tree.leaves(state)) + 1
    if has_more_inputs or any(isinstance(x, jax.core.Tracer) for x in traced.jaxpr.consts):
        raise RunError(
            "a function in your network holds a layer or a random array, which would be neither "
            "trained nor saved: make that an attribute of its module"
        )
    return digest(traced.lower().as_text())
