import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from caps_jax import CapsNet, dynamic_routing
from caps_jax.kernels import native, table

U, W = np.ones((8, 6, 3), np.float32), np.ones((6, 4, 3, 5), np.float32)


def program(implementation, platform="cpu", u=U, w=W, iters=3):
    route = functools.partial(dynamic_routing, iters=iters, implementation=implementation)
    gradient = jax.jit(jax.grad(lambda u, w: route(u, w).sum(), (0, 1)))
    return gradient.trace(u, w).lower(lowering_platforms=(platform,)).as_text()


def test_the_kernel_is_built():
    assert native.load_error() is None


@pytest.mark.parametrize("implementation", ["cpu", None])
def test_the_kernel_is_what_runs_on_a_cpu(implementation):
    text = program(implementation, u=jnp.ones((32, 64, 8)), w=jnp.ones((64, 10, 8, 16)))
    assert "@caps_route_sums" in text
    assert "@caps_route_input_grads" in text
    assert "dot_general" not in text


def test_the_streamed_form_keeps_a_long_loop_rolled():
    assert "stablehlo.while" in program("cpu:streamed", iters=6)
    assert "stablehlo.while" not in program("cpu:streamed", iters=5)


def test_a_few_rows_store_their_votes():
    text = program("cpu", u=U[:2])
    assert all(f"@caps_{name}" in text for name in ("store_votes", "stored_input_grads"))
    assert "@caps_route" not in text


@pytest.mark.parametrize(
    ("form", "handler"),
    [("streamed", "route_input_grads"), ("stored", "attend"), ("projected", "projected_sums")],
)
def test_a_named_form_is_what_runs(form, handler):
    text = program(f"cpu:{form}")
    assert f"@caps_{handler}" in text
    assert "dot_general" not in text


def test_the_default_on_a_tpu_is_plain_jax_in_a_loop():
    assert "custom_call" not in program(None, "tpu")
    assert "scan[" in str(jax.make_jaxpr(lambda: dynamic_routing(U, W, implementation="xla"))())


def test_xla_calls_no_kernel():
    assert "@caps_" not in program("xla")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_network_lowers_for_accelerators_without_the_cpu_forms(platform):
    model = nnx.eval_shape(lambda: CapsNet((28, 28, 1), 10, rngs=nnx.Rngs(0)))
    gradient = jax.jit(jax.grad(lambda model, x: model(x).reconstructions.sum()))
    traced = gradient.trace(model, jnp.ones((8, 28, 28, 1)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text
    windows = re.findall(r"stablehlo.convolution.*: \(tensor<\w+>, tensor<(\d+x\d+)", text)
    assert ("9x9" in windows) == (platform == "tpu")
    assert "@caps_" not in text


def test_a_named_kernel_never_falls_back():
    with pytest.raises(ValueError, match="runs only on the cpu platform"):
        program("cpu", "tpu")
    with pytest.raises(ValueError, match="runs only on the cpu platform"):
        table.back_ends("cpu", "tpu", "float32")
    with jax.enable_x64(), pytest.raises(ValueError, match='use "xla" for float64'):
        dynamic_routing(np.float64(U), W, implementation="cpu")
    for name in ("fast", "cpu:fast", "gpu:stored", "plain:stored"):
        with pytest.raises(ValueError, match="must be one of"):
            dynamic_routing(U, W, implementation=name)


def test_without_a_build_only_the_default_falls_back(without_kernel):
    assert "@caps_" not in program(None)
    assert table.back_ends(None, "cpu", "float32")[0].name == "xla"
    assert "C++17 compiler" in table.fallback_reason("cpu", "float32")
    with pytest.raises(ValueError, match="was not built"):
        dynamic_routing(U, W, implementation="cpu")
