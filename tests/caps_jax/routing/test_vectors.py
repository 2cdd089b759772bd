"""The other rules of the fused pass. The accelerators' kernels run on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import caps_jax
from tests import reference_family
from tests.reference import CASE_U, relative_error
from tests.ways import WAYS

pytestmark = pytest.mark.usefixtures("interpreted")

CASES = [
    ("dynamic", {"iters": 3, "stop_gradient": True}),
    ("uniform", {"leaky": True}),
    ("self_attention", {}),
    ("self_attention", {"leaky": True, "stop_gradient": True}),
    ("inverted_attention", {"iters": 3}),
    ("inverted_attention", {"iters": 2, "leaky": True, "stop_gradient": True}),
]


def inputs_of(name, rows):
    rng, own = np.random.default_rng(0), {"bias": (4, 5)}
    own |= {"self_attention": {"prior": (3, 4)}}.get(name, {})
    own |= {"inverted_attention": {"scale": (5,), "offset": (5,)}}.get(name, {})
    shapes = {"u": (rows, 6, 3), "w": (3, 4, 3, 5)} | own
    return {k: rng.normal(0, 0.6, shape).astype(np.float32) for k, shape in shapes.items()}


@functools.cache
def expected(case, rows):
    name, options = CASES[case]
    dv = np.random.default_rng(1).normal(size=(rows, 4, 5)).astype(np.float32)
    function = functools.partial(getattr(reference_family, name), **options)
    return dv, reference_family.with_gradients(function, inputs_of(name, rows).values(), [dv])


@pytest.mark.parametrize(("way", "rows"), [*((way, 17) for way in WAYS), ("cpu:streamed", 1)])
@pytest.mark.parametrize("case", range(len(CASES)), ids=lambda n: str(CASES[n]))
def test_values_and_gradients_match_float64(way, rows, case):
    (name, options), (dv, right) = CASES[case], expected(case, rows)
    inputs, route = inputs_of(name, rows), getattr(caps_jax, f"{name}_routing")

    @jax.jit
    def run(inputs):
        v, pull_back = jax.vjp(lambda x: route(**x, **options, implementation=way), inputs)
        return v, *map(pull_back(dv)[0].get, inputs_of(name, rows))

    errors = [relative_error(a, b) for a, b in zip(run(inputs), right, strict=True)]
    assert max(errors) < 1e-5, errors


@pytest.mark.parametrize("way", ["plain", "xla", "cpu"])
def test_stopping_the_gradient_keeps_the_value_of_the_worked_example(way):
    def length(w):
        u, w = jnp.ones((3, 1)), w[:, :, None]
        v = caps_jax.dynamic_routing(u, w, stop_gradient=True, implementation=way)
        return caps_jax.capsule_length(v)[0]

    value, gradient = jax.jit(jax.value_and_grad(length))(CASE_U)
    assert_allclose([value, gradient[0, 0, 0]], [0.848650, 0.081483], atol=1e-6)


@pytest.mark.parametrize("name", ["uniform", "self_attention", "inverted_attention"])
def test_padding_has_no_effect_and_blank_input_has_finite_gradients(name):
    route, x = jax.jit(getattr(caps_jax, f"{name}_routing")), inputs_of(name, 2)
    padded = np.concatenate([x["u"], np.full_like(x["u"], np.nan)], 1)
    assert_allclose(route(**x | {"u": padded}, mask=np.arange(12) < 6), route(**x), atol=1e-5)
    gradients = jax.grad(lambda u, w: route(u, w)[0, 0, 0], (0, 1))(0 * x["u"], x["w"])
    assert all(np.isfinite(g).all() for g in gradients)
