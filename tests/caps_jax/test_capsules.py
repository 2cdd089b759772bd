import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax
from caps_jax import capsule_length, squash, votes
from tests import reference

squash_and_jacobian = jax.jit(lambda s: (squash(s), jax.jacrev(squash)(s), jax.jacfwd(squash)(s)))


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
def test_squash_acts_on_each_vector(batch):
    s = np.broadcast_to([[3, 4], [0, 1]], (*batch, 2, 2))
    expected = np.broadcast_to([[0.576923, 0.769231], [0, 0.5]], s.shape)
    assert_allclose(squash(s), expected, atol=1e-6)
    assert_allclose(squash(s.swapaxes(-1, -2), axis=-2), expected.swapaxes(-1, -2), atol=1e-6)


def test_value_and_gradient_are_zero_at_zero():
    zero = jnp.zeros(4)
    for x in (*squash_and_jacobian(zero), *jax.value_and_grad(capsule_length)(zero)):
        assert_array_equal(x, 0)
    assert np.isfinite(jax.jit(jax.hessian(squash))(zero)).all()


@pytest.mark.parametrize(
    ("dtype", "component", "tolerance"),
    [
        (jnp.float32, 1e-23, 1e-6),
        (jnp.float32, 1e-4, 1e-6),
        (jnp.float32, 1e19, 1e-6),
        (jnp.float32, 3e38, 1e-6),
        (jnp.float16, 1e-4, 2e-3),
        (jnp.float16, 91, 2e-3),
        (jnp.bfloat16, 1e19, 1e-2),
    ],
)
def test_squash_is_right_at_extremes(dtype, component, tolerance):
    s = np.full(8, component, dtype)
    value, *jacobians = squash_and_jacobian(s)
    exact, floor = s.astype(np.float64), max(float(jnp.finfo(dtype).smallest_subnormal), 1e-38)
    assert value.dtype == dtype
    assert_allclose(np.float64(value), reference.squash(exact), tolerance, floor)
    for jacobian in jacobians:
        assert_allclose(np.float64(jacobian), reference.squash_jacobian(exact), tolerance, floor)


@given(st.integers(0, 2**32 - 1), st.integers(-15, 30))
def test_squash_and_length_match_float64_at_any_scale(seed, exponent):
    s = (np.random.default_rng(seed).normal(size=8) * 10.0**exponent).astype(np.float32)
    value, jacobian, _ = squash_and_jacobian(s)
    exact = s.astype(np.float64)
    assert reference.relative_error(value, reference.squash(exact)) < 1e-6
    assert reference.relative_error(jacobian, reference.squash_jacobian(exact)) < 1e-6
    assert reference.relative_error(capsule_length(s), np.linalg.norm(exact)) < 1e-6


@pytest.mark.parametrize("length", [0.3, 1.0, 4.0])
def test_second_derivative_of_squash(length):
    second = jax.grad(jax.grad(lambda n: squash(n[None])[0]))(length)
    assert second == pytest.approx((2 - 6 * length**2) / (1 + length**2) ** 3, rel=1e-5)


def test_nan_stays_nan_in_its_own_vector():
    s = np.array([[np.nan, 0], [0, 1]], np.float32)
    assert_array_equal(squash(s), [[np.nan, np.nan], [0, 0.5]])
    assert_array_equal(capsule_length(s), [np.nan, 1])


def test_child_i_uses_the_matrices_of_type_i_mod_t():
    rng = np.random.default_rng(0)
    u, w = rng.normal(size=(2, 6, 3)), rng.normal(size=(2, 4, 3, 5))
    assert_allclose(votes(u, w), np.einsum("bid,ijdo->bijo", u, w[[0, 1] * 3]), atol=1e-5)


@pytest.mark.parametrize(
    ("u", "w", "message"),
    [
        ((6, 3), (6, 4, 2, 5), "same D"),
        ((3,), (1, 4, 3, 5), "same D"),
        ((6, 3), (4, 4, 3, 5), "must divide"),
        ((0, 3), (1, 4, 3, 5), "only batch axes"),
    ],
)
def test_shapes_that_do_not_fit_are_named(u, w, message):
    for function in (votes, caps_jax.dynamic_routing):
        with pytest.raises(ValueError, match=message):
            function(np.ones(u), np.ones(w))
