"""The norms give what Flax's own do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from caps_jax.layers import norms
from tests.reference import relative_error

PAIRS = {
    "batch": (norms.BatchNorm, nnx.BatchNorm, {"momentum": 0.9}),
    "layer": (norms.LayerNorm, nnx.LayerNorm, {"reduction_axes": (1, 2, 3)}),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("name", PAIRS)
def test_values_gradients_and_state(name, dtype, tolerance):
    ours, theirs, own = PAIRS[name]
    x = jnp.asarray(np.random.default_rng(0).normal(1, 2, (3, 4, 5, 6)), dtype or "float32")

    @nnx.jit
    def run(norm):
        norm.scale[...], norm.bias[...] = jnp.linspace(1, 2, 6), jnp.linspace(-1, 1, 6)
        grads = nnx.grad(lambda norm, x: jnp.float32(jnp.tanh(norm(x))).mean(), argnums=(0, 1))(
            norm, x
        )
        norm.eval()
        return jax.tree.leaves((norm(x), grads, nnx.state(norm)))

    options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
    for got, right in zip(run(ours(6, options)), run(theirs(6, **own, **options)), strict=True):
        assert got.dtype == right.dtype
        assert relative_error(got, right) < tolerance
