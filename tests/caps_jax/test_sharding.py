"""Under a jit with a sharded batch, results stay the same and each device keeps its own rows."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import caps_jax
from caps_jax.kernels import table
from tests.reference import relative_error
from tests.ways import LAYOUTS, WAYS

pytestmark = pytest.mark.usefixtures("interpreted")
both_kinds = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(0, 0.5, shape).astype(np.float32)


def check(kind, function, shared, *batched, mesh=((4,), ("x",)), spec=("x",), tolerance=1e-5):
    """The outputs and all gradients match one device's, and only sums pass between the devices."""

    @jax.jit
    def run(shared, batched):
        def loss(shared, batched):
            outputs = function(shared, *batched)
            return sum(jnp.sin(3 * y).sum() for y in jax.tree.leaves(outputs)), outputs

        return jax.grad(loss, (0, 1), has_aux=True)(shared, batched)

    expected = jax.tree.leaves(run(shared, batched))
    mesh = jax.make_mesh(*mesh, (kind,) * len(mesh[0]))
    with jax.set_mesh(mesh):
        shared = jax.device_put(shared, PartitionSpec())
        batched = jax.device_put(batched, PartitionSpec(*spec))
        compiled = run.lower(shared, batched).compile()
        results = jax.tree.leaves(compiled(shared, batched))
    moves = re.findall(r" (all-gather|all-to-all|collective-permute)\S*\(", compiled.as_text())
    assert not moves
    assert not results[-1].sharding.is_fully_replicated
    flat = (np.concatenate([np.ravel(x) for x in xs]) for xs in (results, expected))
    assert relative_error(*flat) < tolerance
    return compiled.as_text()


@both_kinds
@pytest.mark.parametrize("way", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in WAYS)])
def test_dynamic_routing(kind, way):
    if way == "tpu" and kind == AxisType.Explicit:
        pytest.skip("the interpreter's own loops fail shard_map's check; test_tpu.py lowers it")
    mask = RNG.random((8, 6)) < 0.8

    def route(shared, u):
        return caps_jax.dynamic_routing(u, shared[0], bias=shared[1], mask=mask, implementation=way)

    text = check(kind, route, (normal(3, 4, 3, 5), normal(4, 5)), normal(8, 6, 3))
    assert ('custom_call_target="caps_' in text) == (way or "cpu").startswith("cpu")
    assert ('custom_call_target="emulated_launch' in text) == (way == "gpu")


@pytest.mark.parametrize("way", ["xla:stored", "xla:streamed", "xla:projected"])
def test_one_iteration_under_explicit_axes(way):
    """This is not marked slow, so that CI runs it on jax 0.11, where an empty loop crashes XLA."""

    def route(w, u):
        return caps_jax.dynamic_routing(u, w, iters=1, implementation=way)

    check(AxisType.Explicit, route, normal(3, 4, 3, 5), normal(8, 6, 3))


FUNCTIONS = {
    "uniform": caps_jax.uniform_routing,
    "self_attention": caps_jax.self_attention_routing,
    "inverted_attention": caps_jax.inverted_attention_routing,
    "stopped": functools.partial(caps_jax.dynamic_routing, stop_gradient=True),
    "couplings": caps_jax.routing_couplings,
    "votes": lambda u, w: caps_jax.route_votes(caps_jax.votes(u, w)),
}


@both_kinds
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_the_other_functions(kind, name):
    check(kind, lambda w, u: FUNCTIONS[name](u, w), normal(3, 4, 3, 5), normal(8, 6, 3))


@both_kinds
@pytest.mark.parametrize(("types", "in_dim"), [(1, 96), (40, 3)], ids=["wide", "few rows"])
@pytest.mark.slow
def test_the_kernels_other_layouts(kind, types, in_dim, monkeypatch):
    monkeypatch.setattr(table, "LAYOUTS", [LAYOUTS["wide"], LAYOUTS["few rows"]])
    arrays = normal(types, 4, in_dim, 5) / in_dim, normal(4, 40, in_dim)
    way = "cpu:projected" if types == 1 else "cpu:stored"
    text = check(kind, lambda w, u: caps_jax.dynamic_routing(u, w, implementation=way), *arrays)
    assert ("caps_attend" if types == 1 else "caps_stored_sums") in text


@both_kinds
@pytest.mark.parametrize("spec", [("x",), ("y",), (("x", "y"),), ("x", "y")], ids=str)
@pytest.mark.slow
def test_a_mesh_of_two_axes(kind, spec):
    """Two batch axes become one of rows, which XLA can split only if the first is split fully."""
    options = {"mesh": ((2, 2), ("x", "y")), "spec": spec}
    u = normal(2 if len(spec) == 2 else 4, 2, 6, 3)
    check(kind, lambda w, u: caps_jax.dynamic_routing(u, w), normal(3, 4, 3, 5), u, **options)


@both_kinds
def test_without_a_mesh_in_the_context(kind):
    u, w = normal(8, 6, 3), normal(3, 4, 3, 5)
    rows = NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), PartitionSpec("x"))
    expected, placed = caps_jax.dynamic_routing(u, w), jax.device_put(u, rows)
    route = jax.jit(caps_jax.dynamic_routing, in_shardings=(rows, None))
    assert "all-gather" not in route.lower(u, w).compile().as_text()
    for v in (route(u, w), caps_jax.dynamic_routing(placed, w)):
        assert v.sharding.shard_shape(v.shape) == (2, 4, 5)
        assert relative_error(v, expected) < 1e-6


@both_kinds
@pytest.mark.parametrize("way", ["cpu", "xla"])
@pytest.mark.slow
def test_em_routing(kind, way):
    def route(w, u, a):
        return caps_jax.em_routing(u, a, w, 2, implementation=way)

    arrays = normal(3, 2, 4, 4), normal(8, 6, 4, 4), np.abs(normal(8, 6)).clip(0, 1)
    check(kind, route, *arrays, tolerance=1e-4)


SMALL = {"conv_features": 4, "primary_types": 2, "decoder_hidden": (4,)}
MODULES = {
    "ConvCaps": (lambda **x: caps_jax.ConvCaps(2, 3, 2, 4, padding="SAME", **x), (3, 3, 2, 3)),
    "PrimaryCaps": (lambda **x: caps_jax.PrimaryCaps(32, 8, 4, **x), (24, 11, 32)),
    "paper": (lambda **x: caps_jax.CapsNet((19, 19, 1), 3, **SMALL, **x), None),
    "photos": (
        lambda **x: caps_jax.CapsNet(
            (12, 12, 3), 3, stem="downsampling", standardize=True, share_weights=True, **SMALL, **x
        ),
        None,
    ),
    "efficient": (lambda **x: caps_jax.EfficientCapsNet((9, 12, 1), 3, decoder=None, **x), None),
    "deep": (lambda **x: caps_jax.DeepCaps((9, 9, 1), 3, primary_types=2, **x), None),
    "matrix": (
        lambda **x: caps_jax.MatrixCapsNet(
            (20, 20, 1), 3, conv_features=4, primary_types=2, hidden_types=2, routing_iters=2, **x
        ),
        None,
    ),
    "autoencoder": (lambda **x: caps_jax.TransformingAutoencoder((12, 12, 1), **x), None),
}


def check_module(kind, module, inputs):
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    on_host = jax.device_get(rest)

    def call(params, x):
        rest = jax.tree.map(jnp.asarray, on_host)
        return nnx.merge(graph, params, rest, copy=True)(x)

    check(kind, call, params, inputs, tolerance=1e-3)


@both_kinds
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.slow
def test_layers_and_models(kind, name):
    make, shape = MODULES[name]
    module = nnx.jit(lambda: make(rngs=nnx.Rngs(0)))()
    check_module(kind, module, np.float32(RNG.random((8, *(shape or module.image_shape)))))


@both_kinds
@pytest.mark.parametrize("name", ["paper", "downsampling"])
@pytest.mark.slow
def test_a_loaded_run(kind, name):
    folder = Path(__file__).parents[1] / "saved_runs/1" / name
    model = caps_jax.load(folder)
    images = RNG.integers(256, size=(8, *model.image_shape), dtype=np.uint8)
    lengths = jax.jit(lambda x: model(x).lengths)
    rows = NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), PartitionSpec("x"))
    compiled = lengths.lower(jax.device_put(images, rows)).compile()
    assert "all-gather" not in compiled.as_text()
    assert relative_error(compiled(jax.device_put(images, rows)), lengths(images)) < 1e-5
    with jax.set_mesh(rows.mesh):
        placed, as_argument = jax.device_put(images, rows), nnx.jit(lambda m, x: m(x).lengths)
        for loaded in (model, caps_jax.load(folder)):
            assert relative_error(as_argument(loaded, placed), compiled(placed)) < 1e-5
