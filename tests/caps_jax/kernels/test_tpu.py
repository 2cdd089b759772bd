"""The TPU's kernels lower for a TPU. The contract suite checks their values."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, PartitionSpec

from caps_jax import dynamic_routing
from caps_jax.racing.layer import Layer, with_gradients
from experiments.benchmarks.workloads import WORKLOADS

LAYERS = [WORKLOADS[name] for name in ("paper", "batch1", "parents", "odd", "shared", "conv")]

route = functools.partial(dynamic_routing, implementation="tpu")


def lowered(function, layer, dtype="float32", devices=1):
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in layer.shapes]
    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = AbstractMesh((devices,), ("x",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(with_gradients(function)).trace(*inputs)
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [*((layer, "float32") for layer in LAYERS), (Layer(1, 1, 1, 1, 1, 1, 1), "bfloat16")],
    ids=str,
)
def test_the_kernels_lower(layer, dtype):
    text = lowered(functools.partial(route, iters=layer.routing_iters), layer, dtype)
    assert text.count("tpu_custom_call") >= 2
    assert "stablehlo.dot_general" not in text


def test_the_kernels_lower_with_initial_logits():
    def with_logits(u, w):
        return route(u, w, logits=u[..., :1].repeat(w.shape[1], -1))

    assert lowered(with_logits, WORKLOADS["odd"]).count("tpu_custom_call") >= 2


def test_under_a_users_shard_map():
    mapped = jax.shard_map(
        functools.partial(route, precision="highest"),
        in_specs=(PartitionSpec("x"), PartitionSpec()),
        out_specs=PartitionSpec("x"),
    )
    text = lowered(mapped, WORKLOADS["odd"], devices=4)
    assert "tpu_custom_call" in text
    assert "all_reduce" in text  # of the weights' gradient


def test_the_kernel_never_slips_into_interpret_mode():
    with pytest.raises(ValueError, match='"tpu" runs only on the'):
        route(jnp.ones((2, 3, 4)), jnp.ones((3, 2, 4, 4)))
