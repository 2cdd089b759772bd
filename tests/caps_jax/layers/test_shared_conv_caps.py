import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose

from caps_jax import SegCaps, SharedConvCaps, route_votes
from caps_jax.models.unet import UNet
from tests.reference import relative_error

LAYOUT = ("NHWC", "HWIO", "NHWC")
PUBLISHED = {
    "conv_layers": 1,
    "primary_types": 2,
    "primary_dim": 16,
    "class_dim": 16,
    "kernel_size": 5,
}


def as_the_paper_writes_it(layer, u):
    def votes(x):
        if not hasattr(layer.votes, "phases"):
            w, steps = layer.votes.kernel[...], [layer.votes.stride] * 2
            return lax.conv_general_dilated(x, w, steps, "SAME", dimension_numbers=LAYOUT)
        phases = layer.votes.phases.kernel[...].reshape(2, 2, x.shape[-1], 2, 2, -1)
        w = phases[:, :, :, ::-1, ::-1].transpose(0, 3, 1, 4, 2, 5).reshape(4, 4, x.shape[-1], -1)
        return lax.conv_transpose(x, w, (2, 2), "SAME", dimension_numbers=LAYOUT)

    each = jnp.stack([votes(u[..., t, :]) for t in range(u.shape[-2])], -2)
    return route_votes(each.reshape(*each.shape[:-1], *layer.parent_shape), agreement_scale=2.0)


@pytest.mark.parametrize("window", [{"kernel_size": 5, "stride": 2}, {"upsample": True}])
def test_it_routes_the_types_votes(window):
    layer = SharedConvCaps(3, 4, 2, 5, agreement_scale=2.0, rngs=nnx.Rngs(0), **window)
    u = np.float32(np.random.default_rng(0).normal(0, 0.3, (2, 5, 6, 3, 4)))

    def with_gradients(function):
        def run(layer, u):
            v, pull_back = jax.vjp(function, layer, u)
            return v, pull_back(jnp.cos(9 * v))

        return jax.tree.leaves(jax.jit(run)(layer, u))

    ours, expected = map(with_gradients, (SharedConvCaps.__call__, as_the_paper_writes_it))
    assert ours[0].shape == ((2, 10, 12, 2, 5) if "upsample" in window else (2, 3, 3, 2, 5))
    assert max(map(relative_error, ours, expected)) < 1e-5


def test_recomputing_changes_neither_gradients_nor_statistics():
    """The votes have 2^22 values, so all implementations but "plain" recompute them."""
    u = np.float32(np.random.default_rng(0).normal(0, 0.3, (1, 128, 128, 4, 4)))

    def step(implementation):
        options = {"batch_norm": True, "implementation": implementation}
        layer = SharedConvCaps(4, 4, 4, 16, **options, rngs=nnx.Rngs(0))
        graph, state = nnx.split(layer)
        _, backward = jax.eval_shape(
            lambda state: jax.vjp(lambda x: nnx.merge(graph, x, copy=True)(u), state), state
        )
        saves_votes = any(x.size >= 2**22 for x in jax.tree.leaves(backward))
        assert saves_votes == (implementation == "plain")
        gradients = nnx.jit(nnx.grad(lambda layer: layer(u).sum()))(layer)
        assert layer.norm.mean[...].any()
        return jax.tree.leaves((gradients, nnx.state(layer, nnx.BatchStat)))

    assert max(map(relative_error, step(None), step("plain"))) < 1e-5


def size_of(make):
    return sum(x.size for x in jax.tree.leaves(nnx.state(nnx.eval_shape(make), nnx.Param)))


def test_the_sizes():
    rngs, plain = lambda: nnx.Rngs(0), {"batch_norm": False, "routing_bias": False}
    five = 16 + 16 * (32 + 64 + 128 + 64) + 32 * (256 + 512 + 128) + 64 * 256
    filters = 25 * five + 16 * (32 * (256 + 64) + 16 * 32) + 16 * 16
    assert (
        size_of(lambda: SegCaps((8, 8, 1), 2, **PUBLISHED, **plain, rngs=rngs()))
        == filters + 16 + 2
    )
    usual = [size_of(lambda x=x: x((8, 8, 3), 2, rngs=rngs())) for x in (SegCaps, UNet)]
    assert_allclose(*usual, rtol=0.12)


@pytest.mark.slow
def test_the_published_sizes_train_on_512x512_in_3_gib():
    """Nothing is run, only compiled."""
    model = nnx.eval_shape(
        lambda: SegCaps((512, 512, 1), 2, decoder="dense", **PUBLISHED, rngs=nnx.Rngs(0))
    )
    graph, params, statistics = nnx.split(model, nnx.Param, ...)

    def loss(params, statistics, images):
        output = nnx.merge(graph, params, statistics, copy=True)(images)
        return output.logits.sum() + output.reconstructions.sum()

    images = jax.ShapeDtypeStruct((1, 512, 512, 1), jnp.float32)
    compiled = jax.jit(jax.grad(loss)).lower(params, statistics, images).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30
