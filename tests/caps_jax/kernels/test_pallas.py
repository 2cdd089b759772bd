"""The Pallas kernels lower for their own platforms. The contract suite checks their values."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, PartitionSpec

from caps_jax import dynamic_routing
from caps_jax.kernels.backends import KERNELS
from caps_jax.racing.layer import Layer, available_back_ends, why_no_kernel, with_gradients
from experiments.benchmarks.workloads import WORKLOADS

CALLS = {"gpu": "__gpu$xla.gpu.triton", "tpu": "tpu_custom_call"}
KINDS = {"gpu": "NVIDIA H100 80GB HBM3", "tpu": "TPU v5 lite"}
LAYERS = [WORKLOADS[name] for name in ("paper", "batch1", "parents", "odd", "shared", "conv")]


def mesh_of(way, devices):
    device = jax.sharding.AbstractDevice(KINDS[way], 1, KERNELS[way].platform)
    return AbstractMesh((devices,), ("x",), (jax.sharding.AxisType.Auto,), abstract_device=device)


def lowered(way, route, layer, dtype="float32", devices=1):
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in layer.shapes]
    with jax.sharding.use_abstract_mesh(mesh_of(way, devices)):
        traced = jax.jit(with_gradients(route)).trace(*inputs)
        return traced.lower(lowering_platforms=(KERNELS[way].platform,)).as_text()


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [*((layer, "float32") for layer in LAYERS), (Layer(1, 1, 1, 1, 1, 1, 1), "bfloat16")],
    ids=str,
)
def test_the_kernels_lower(way, layer, dtype):
    route = functools.partial(dynamic_routing, iters=layer.routing_iters, implementation=way)
    text = lowered(way, route, layer, dtype)
    assert text.count(CALLS[way]) >= 2
    assert "stablehlo.dot_general" not in text


@pytest.mark.parametrize("way", CALLS)
def test_the_kernels_lower_with_initial_logits(way):
    def route(u, w):
        return dynamic_routing(u, w, logits=u[..., :1].repeat(w.shape[1], -1), implementation=way)

    assert lowered(way, route, WORKLOADS["odd"]).count(CALLS[way]) >= 2


@pytest.mark.parametrize("way", CALLS)
def test_under_a_users_shard_map(way):
    route = jax.shard_map(
        functools.partial(dynamic_routing, implementation=way, precision="highest"),
        in_specs=(PartitionSpec("x"), PartitionSpec()),
        out_specs=PartitionSpec("x"),
    )
    text = lowered(way, route, WORKLOADS["odd"], devices=4)
    assert CALLS[way] in text
    assert "all_reduce" in text  # of the weights' gradient


@pytest.mark.parametrize("way", CALLS)
def test_a_kernel_never_slips_into_interpret_mode(way):
    with pytest.raises(ValueError, match=f'"{way}" runs only on the'):
        dynamic_routing(jnp.ones((2, 3, 4)), jnp.ones((3, 2, 4, 4)), implementation=way)


def test_matrices_past_the_gpus_limit_are_refused():
    with pytest.raises(ValueError, match="129x64 pad to over 8,192"):
        dynamic_routing(jnp.ones((2, 3, 129)), jnp.ones((3, 2, 129, 64)), implementation="gpu")


@pytest.mark.parametrize(
    ("capability", "runs"), [("7.5", False), ("gfx90a", False), ("10.0", True)]
)
def test_a_gpu_that_triton_refuses_is_left_out_with_the_reason(capability, runs, monkeypatch):
    device = SimpleNamespace(device_kind="Card", compute_capability=capability)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert available_back_ends("float32") == (("xla", "gpu") if runs else ("xla",))
    assert (f"a Card has {capability}" in str(why_no_kernel("float32"))) != runs
