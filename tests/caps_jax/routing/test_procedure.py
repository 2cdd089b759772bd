"""The paper's procedure is right, and every fast form computes what it does."""

import jax
import numpy as np
import pytest

import caps_jax
from caps_jax.kernels.table import implementations_of
from caps_jax.routing.dynamic import procedure_1
from tests import reference
from tests.reference import relative_error

RNG = np.random.default_rng(0)
U, W, DV = (np.float32(RNG.normal(size=x)) for x in [(3, 12, 4), (6, 5, 4, 7), (3, 5, 7)])


def with_gradients(route):
    parents, pull_back = jax.vjp(route, U, W / 3)
    return parents, *pull_back(DV)


@pytest.mark.parametrize("iters", [1, 2, 5])
def test_it_matches_float64(iters):
    found = with_gradients(lambda u, w: procedure_1(caps_jax.votes(u, w), iters))
    expected = reference.routing(U, W / 3, np.zeros(DV.shape[1:]), DV, iters)
    assert max(map(relative_error, found, expected)) < 1e-5


def test_route_votes_runs_it_as_a_loop():
    text = jax.jit(caps_jax.route_votes).lower(caps_jax.votes(U, W)).as_text()
    assert "stablehlo.while" in text


@pytest.mark.parametrize(
    "implementation",
    ["plain", "gpu", "tpu", *implementations_of("cpu"), *implementations_of("xla")],
)
def test_each_fast_form_gives_its_values_and_gradients(implementation, interpreted):
    def fast(u, w):
        return caps_jax.dynamic_routing(u, w, 3, implementation=implementation)

    expected = jax.jit(lambda: with_gradients(lambda u, w: procedure_1(caps_jax.votes(u, w), 3)))()
    found = jax.jit(lambda: with_gradients(fast))()
    assert max(map(relative_error, found, expected)) < 1e-5
