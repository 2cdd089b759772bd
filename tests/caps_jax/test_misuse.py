"""What a user may well do with the library either works, or names the cure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax

_RNG = np.random.default_rng(0)
U, W = (np.float32(_RNG.normal(size=shape)) for shape in [(2, 4, 16), (4, 3, 16, 2)])
KEEP = np.array([True, True, False, True])
MASKED = {
    "dynamic": lambda mask: caps_jax.dynamic_routing(U, W, mask=mask),
    "votes": lambda mask: caps_jax.route_votes(caps_jax.votes(U, W), mask=mask),
    "em": lambda mask: caps_jax.em_routing(*em_inputs(U), mask=mask)[1],
}


def em_inputs(u):
    return u.reshape(2, 4, 4, 4), jnp.full((2, 4), 0.5), W[..., 0].reshape(4, 3, 4, 4)


@pytest.mark.parametrize("routing", MASKED)
@pytest.mark.parametrize("mask", [np.where(KEEP, 0, -np.inf), KEEP * 0.5, np.where(KEEP, 0, -99)])
def test_a_mask_of_other_values_is_refused(routing, mask):
    with pytest.raises(ValueError, match="pass mask == 0"):
        jax.eval_shape(lambda: MASKED[routing](mask))


@pytest.mark.parametrize("routing", ["dynamic", pytest.param("em", marks=pytest.mark.slow)])
def test_a_traced_mask_works_as_0_and_1_and_else_gives_nan(routing):
    route = jax.jit(MASKED[routing])
    assert_allclose(route(np.float32(KEEP)), route(KEEP), rtol=1e-5)
    assert np.isnan(route(np.float32(np.where(KEEP, 0, -np.inf)))).all()


def test_too_many_iterations_are_refused():
    with pytest.raises(ValueError, match="at most 10,000"):
        caps_jax.dynamic_routing(U, W, iters=10**9)


def test_the_options_of_conv_caps_can_be_set_later():
    def layer(**options):
        return caps_jax.ConvCaps(2, 4, 3, 4, kernel_size=2, rngs=nnx.Rngs(0), **options)

    x, call = jnp.asarray(U.reshape(1, 4, 4, 2, 4)), jax.jit(lambda layer, x: layer(x))
    changed, made = layer(), layer(iters=1, leaky=True)
    made.patch.kernel[...] = changed.patch.kernel[...]
    changed.iters, changed.leaky = 1, True
    assert_array_equal(call(changed, x), call(made, x))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda rngs: caps_jax.DenseCaps(4, 16, 3, 2, rngs=rngs), U.shape),
        (
            lambda rngs: caps_jax.DenseCaps(4, 16, 3, 2, routing="self_attention", rngs=rngs),
            U.shape,
        ),
        (lambda rngs: caps_jax.CapsNet((8, 8, 1), 2, stem="downsampling", rngs=rngs), (1, 8, 8, 1)),
    ],
)
@pytest.mark.slow
def test_tabulate(make, shape):
    assert "DenseCaps" in nnx.tabulate(make(nnx.Rngs(0)), jnp.ones(shape))
