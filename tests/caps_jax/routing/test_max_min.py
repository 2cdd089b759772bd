import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from caps_jax import DenseCaps
from caps_jax.routing.max_min import max_min_routing
from caps_jax.routing.ops import VoteOps
from tests import reference_family
from tests.caps_jax.routing.test_em import assert_all_close, cotangents, with_gradients
from tests.caps_jax.routing.test_ops import draw, route


def test_a_worked_example():
    """One child. The first parents are 0.1, 0.5 and 0.9, so the logits are 0.1, 1.5 and 8.1."""
    votes = np.float32([1, 3, 9]).reshape(1, 1, 3, 1)
    ops = VoteOps(votes)
    sums = np.array([0.01, 0.01 + 0.99 * 1.4 / 8, 1]) * [1, 3, 9]
    assert_allclose(max_min_routing(votes, 1, ops).ravel(), [0.1, 0.5, 0.9], rtol=1e-6)
    assert_allclose(max_min_routing(votes, 2, ops).ravel(), sums**2 / (1 + sums**2), rtol=1e-5)


@pytest.mark.parametrize("iters", [3, 6])
def test_it_matches_float64_on_the_kernel(iters):
    def reference(u, w):
        votes, logits, couplings = np.einsum("bid,ijdo->bijo", u, w), 0, np.full((2, 5, 3), 1 / 3)
        for _ in range(iters):
            sums = np.einsum("bij,bijo->bjo", couplings, votes)
            squares = (sums**2).sum(2, keepdims=True)
            parents = sums * np.sqrt(squares) / (1 + squares)
            logits = logits + np.einsum("bijo,bjo->bij", votes, parents)
            shifted = logits - logits.min(2, keepdims=True)
            couplings = 0.01 + 0.99 * shifted / shifted.max(2, keepdims=True)
        return [parents]

    def on_kernel(u, w):
        return (route("max_min", "cpu:cached", u, w, iters),)

    inputs = draw((2, 5, 2), (5, 3, 2, 4))
    dys = cotangents(on_kernel, inputs)
    expected = reference_family.with_gradients(reference, inputs, dys)
    assert "@caps_agreement" in jax.jit(on_kernel).lower(*inputs).as_text()
    assert_all_close(with_gradients(on_kernel, inputs, dys), expected, 3e-5)


@pytest.mark.parametrize("parents", [1, 3])
def test_equal_logits_have_a_finite_gradient_and_padding_no_effect(parents):
    layer = DenseCaps(4, 2, parents, 3, routing="max_min", rngs=nnx.Rngs(0))
    u, mask = np.float32(np.random.default_rng(0).normal(size=(2, 4, 2))), np.arange(4) < 3
    gradient = jax.jit(jax.grad(lambda u: layer(u, mask).sum()))(u)
    assert np.isfinite(gradient).all()
    assert (abs(gradient).sum((0, 2)) > 0).tolist() == mask.tolist()


@pytest.mark.parametrize(
    ("children", "parents", "dim", "iters"),
    [(1152, 10, 16, 3), (128, 10, 16, 2), (32, 2, 4, 3), (200, 100, 8, 3), (128, 10, 16, 1)],
)
def test_parents_start_neither_saturated_nor_dead(children, parents, dim, iters):
    layer = DenseCaps(children, 8, parents, dim, routing="max_min", iters=iters, rngs=nnx.Rngs(0))
    u = np.float32(np.random.default_rng(0).normal(size=(4, children, 8)))
    u *= 0.5 / np.linalg.norm(u, axis=-1, keepdims=True)
    assert 0.4 < np.linalg.norm(layer(u), axis=-1).mean() < 0.7
