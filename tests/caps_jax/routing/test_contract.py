"""What every way of routing must do: each form of each back end.

"gpu" is emulated, and "tpu" runs in Pallas's interpret mode.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax import capsule_length, dynamic_routing, route_votes, votes
from caps_jax.kernels import xla
from caps_jax.kernels.layout import Inputs
from tests import reference
from tests.reference import CASE_U, relative_error
from tests.ways import WAYS, WITHOUT_KERNEL

pytestmark = pytest.mark.usefixtures("interpreted")
every_way = pytest.mark.parametrize("way", WAYS)


def route(way, u, w, iters=3, **options):
    return dynamic_routing(u, w, iters, implementation=way, **options)


def with_gradients(function):
    def run(u, w, bias, dv):
        v, pull_back = jax.vjp(function, u, w, bias)
        return v, *pull_back(dv)

    return jax.jit(run)


def problem(rows=8, positions=2, types=3, parents=4, in_dim=3, out_dim=5, seed=0):
    """u, w, bias and dv, scaled so that the parents are neither tiny nor saturated."""
    rng, children = np.random.default_rng(seed), positions * types
    arrays = (
        rng.normal(0, in_dim**-0.5, (rows, children, in_dim)),
        rng.normal(
            0, 0.5 * parents / (children * out_dim) ** 0.5, (types, parents, in_dim, out_dim)
        ),
        rng.normal(0, 0.1, (parents, out_dim)),
        rng.normal(0, 1, (rows, parents, out_dim)),
    )
    return [x.astype(np.float32) for x in arrays]


def assert_all_close(results, expected, tolerance=1e-5):
    errors = [relative_error(a, b) for a, b in zip(results, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def case_u_lengths(way, iters, w=CASE_U):
    return capsule_length(route(way, jnp.ones((3, 1)), w[:, :, None], iters))


@every_way
def test_worked_example(way):
    expected = {1: (0.692308, 0.2), 2: (0.791888, 0.179713), 3: (0.848650, 0.116742)}
    for iters in (3, 1, 2, 3):  # The repeat would show logits that are kept between calls.
        assert_allclose(case_u_lengths(way, iters), expected[iters], atol=1e-6)


@every_way
def test_gradient_flows_through_every_iteration(way):
    gradient = jax.jit(jax.grad(lambda w: case_u_lengths(way, 3, w)[0]))(CASE_U)
    assert gradient[0, 0, 0] == pytest.approx(0.130571, abs=1e-6)


@every_way
@pytest.mark.slow
def test_examples_do_not_affect_each_other(way):
    w = np.stack([CASE_U, CASE_U[:, ::-1]], 2)  # A child picks U or U with its parents swapped.
    u = np.broadcast_to(np.eye(2, dtype=np.float32)[:, None], (2, 3, 2))
    lengths = jax.jit(lambda u: capsule_length(route(way, u, w)))
    assert_allclose(lengths(u), [[0.848650, 0.116742], [0.116742, 0.848650]], atol=1e-6)
    gradient = jax.jit(jax.grad(lambda u: lengths(u)[0].sum()))(u)
    assert gradient[0].any()
    assert_array_equal(gradient[1], 0)


@every_way
@pytest.mark.parametrize("iters", [0, -1, 2.5, True])
def test_bad_iteration_counts(way, iters):
    with pytest.raises(ValueError, match="iters must be an integer of at least 1"):
        case_u_lengths(way, iters)


def random_sizes(seed):
    choices = [
        (1, 3, 17, 37),
        (1, 2, 7),
        (1, 5, 18, 67),
        (1, 2, 7, 19),
        (1, 3, 8, 11),
        (1, 5, 12, 33),
    ]
    return tuple(int(n) for n in map(np.random.default_rng(seed).choice, choices))


SIZES = [(1,) * 6, (5, 1, 1152, 10, 8, 16), (33, 36, 32, 10, 8, 16), *map(random_sizes, range(9))]
SIZES.append((32, 2, 35, 7, 6, 12))  # whole bands of rows
SEEDED = [
    pytest.param(seed, sizes, marks=() if seed in (0, 4, 5) else pytest.mark.slow)
    for seed, sizes in enumerate(SIZES)
]


@every_way
@pytest.mark.parametrize(("seed", "sizes"), SEEDED, ids=str)
def test_matches_float64(way, seed, sizes, each_vector_width):
    inputs = problem(*sizes, seed=seed)
    iters, leaky, mask = 1 + (seed + 1) % 5, seed % 3 == 2, None
    if seed % 2:
        mask = np.random.default_rng(seed).random(inputs[0].shape[:2]) < 0.8
        inputs[0][~mask] = np.nan
    expected = reference.routing(*inputs, iters, leaky, mask)
    run = with_gradients(lambda u, w, b: route(way, u, w, iters, bias=b, leaky=leaky, mask=mask))
    for _ in each_vector_width() if way.startswith("cpu") else [None]:
        assert_all_close(run(*inputs), expected)


@pytest.mark.parametrize("sizes", [(400, 1, 23), (400, 23, 1), (600, 7, 5)])
@pytest.mark.slow
def test_xla_blocks_that_do_not_divide_the_children(sizes):
    """At these sizes a block holds five or three children."""
    inputs = problem(*sizes, parents=32, out_dim=16)
    assert np.prod(xla.STREAMED_ON_CPU.make_passes(Inputs(*inputs[:2])).u.shape[:2]) > 1
    run = with_gradients(lambda u, w, b: route("xla:streamed", u, w, bias=b))
    assert_all_close(run(*inputs), reference.routing(*inputs, 3))


@pytest.mark.parametrize("way", [*WITHOUT_KERNEL, "cpu"])
@pytest.mark.slow
def test_the_papers_layer_at_batch_128(way):
    """XLA picks other CPU fusions for large arrays, and has miscompiled some of them."""
    u, w, bias, dv = problem(128, 1, 1152, 10, 8, 16)
    dv[4:] = 0
    v, du, *rest = with_gradients(lambda u, w, b: route(way, u, w, bias=b))(u, w, bias, dv)
    assert_all_close([v[:4], du[:4], *rest], reference.routing(u[:4], w, bias, dv[:4], 3))


@every_way
def test_huge_logits_and_nan(way):
    u, w, *_ = problem()
    u[1, 0, 0] = np.nan
    v = np.asarray(route(way, 1e4 * u, w, leaky=True))
    assert np.isnan(v[1]).all()
    assert np.isfinite(np.delete(v, 1, 0)).all()


@every_way
@pytest.mark.slow
def test_zero_children_have_zero_gradients(way):
    u, w, bias, dv = problem()
    for result in with_gradients(lambda u, w, b: route(way, u, w, bias=b))(0 * u, w, 0 * bias, dv):
        assert_array_equal(result, 0)


@every_way
@pytest.mark.slow
def test_batch_axes(way):
    u, w, bias, dv = problem()
    run = jax.jit(functools.partial(route, way))
    expected = reference.routing(u, w, 0 * bias, dv, 3)[0]
    assert_allclose(run(u.reshape(2, 4, 6, 3), w), expected.reshape(2, 4, 4, 5), atol=1e-6)
    assert_allclose(run(u[0], w), expected[0], atol=1e-6)
    v, _, dw, _ = with_gradients(lambda u, w, _: run(u, w))(u[:0], w, bias, dv[:0])
    assert v.shape == (0, 4, 5)
    assert_array_equal(dw, 0)


def under_vmap(f):
    return jax.vmap(f, (0, None, None))


def under_pmap(f):
    mapped = jax.pmap(f, in_axes=(0, None, None))
    return lambda u, w, b: mapped(u.reshape(4, 2, *u.shape[1:]), w, b).reshape(8, *b.shape)


def under_shard_map(f, **options):
    rows, whole = PartitionSpec("x"), PartitionSpec()
    mesh = Mesh(jax.devices(), "x")
    return jax.shard_map(f, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows, **options)


@pytest.mark.parametrize("way", [None, *WAYS])
@pytest.mark.parametrize(
    "transform", [under_vmap, pytest.param(under_pmap, marks=pytest.mark.slow), under_shard_map]
)
def test_transformations(way, transform):
    if way == "tpu" and transform is under_shard_map:
        # The interpreter's own loops fail this check. test_tpu.py lowers the kernels with it.
        transform = functools.partial(transform, check_vma=False)
    inputs = problem()
    run = with_gradients(transform(lambda u, w, b: route(way, u, w, bias=b)))
    assert_all_close(run(*inputs), reference.routing(*inputs, 3))


@every_way
@pytest.mark.slow
def test_vmap_over_weights(way):
    u, w, bias, dv = problem()
    ws = np.stack([w, 2 * w])
    results = jax.jit(jax.vmap(lambda w: route(way, u, w)))(ws)
    assert_all_close(results, [reference.routing(u, w, 0 * bias, dv, 3)[0] for w in ws])


@every_way
def test_bfloat16(way):
    inputs = [x.astype(jnp.bfloat16) for x in problem(types=40)]
    results = with_gradients(lambda u, w, b: route(way, u, w, bias=b))(*inputs)
    assert {x.dtype for x in results} == {jnp.dtype(jnp.bfloat16)}
    assert_all_close(results, reference.routing(*inputs, 3), 1e-2)


@pytest.mark.parametrize("way", [*WITHOUT_KERNEL, None])
def test_float64(way):
    inputs = [x.astype(np.float64) for x in problem()]
    with jax.enable_x64():
        results = with_gradients(lambda u, w, b: route(way, u, w, bias=b))(*inputs)
    assert_all_close(results, reference.routing(*inputs, 3), 1e-12)


@pytest.mark.parametrize("way", [*WITHOUT_KERNEL, None, "gpu"])
def test_forward_mode_and_second_derivatives(way):
    u, w, bias, dv = problem()
    tangent = problem(seed=1)[1]
    objective = jax.value_and_grad(lambda w: (route(way, u, w, bias=bias) * dv).sum())
    _, (slope, curvature) = jax.jit(lambda w: jax.jvp(objective, (w,), (tangent,)))(w)
    below, at, above = (
        reference.routing(u, w + h * np.float64(tangent), bias, dv, 3)[2] for h in (-1e-6, 0, 1e-6)
    )
    assert_all_close([slope, curvature], [np.vdot(at, tangent), (above - below) / 2e-6])


@pytest.mark.parametrize("way", ["cpu:streamed", "xla"])
@pytest.mark.parametrize(("children", "types"), [(18_432, 18_432), (346_112, 32)])
def test_scratch_memory_does_not_grow_with_the_votes(way, children, types):
    """The primary capsules of 64x64 and 224x224 images. Nothing is run, only compiled."""
    shapes = [(128, children, 8), (types, 10, 8, 16), (10, 16), (128, 10, 16)]
    inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    compiled = with_gradients(lambda u, w, b: route(way, u, w, bias=b)).lower(*inputs).compile()
    input_bytes = 4 * sum(x.size for x in inputs)  # The votes are 9 and 20 times this.
    allowed = {"cpu:streamed": 0, "xla": 2.5}[way] * input_bytes + 32 * 2**20
    assert compiled.memory_analysis().temp_size_in_bytes < allowed


@pytest.mark.parametrize("rows", [128, 100])
def test_the_cached_form_holds_its_couplings_once_and_only_for_a_gradient(rows):
    shapes = [(rows, 1152, 8), (1152, 10, 8, 16), (10, 16), (rows, 10, 16)]
    inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    forward = jax.jit(lambda u, w, b: route("cpu:cached", u, w, bias=b))
    programs = forward.lower(*inputs[:3]), with_gradients(forward).lower(*inputs)
    sizes = [
        x.compile().memory_analysis().temp_size_in_bytes / (4 * rows * 11_520) for x in programs
    ]
    assert sizes[0] < 0.5 and 3 < sizes[1] < 4.5


@pytest.mark.parametrize(("name", "shape"), [("bias", 5), ("mask", (8, 5)), ("mask", (1, 8, 6))])
def test_options_of_the_wrong_shape(name, shape):
    u, w, *_ = problem()
    for function, arrays in [(dynamic_routing, (u, w)), (route_votes, (votes(u, w),))]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            function(*arrays, **{name: np.ones(shape, bool)})
