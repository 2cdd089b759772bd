import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

from caps_jax import em_routing
from caps_jax.layers.matrix import ConvMatrixCaps
from caps_jax.routing import em
from tests import reference_family
from tests.reference import relative_error

every_way = pytest.mark.parametrize("way", ["xla", "cpu"])


def problem(children, matrices, seed=0):
    """u, a, w, beta_a and beta_u, for activations of shape `children` and `[..., J]` matrices."""
    rng = np.random.default_rng(seed)
    arrays = (
        rng.normal(0, 1, (*children, 4, 4)),
        rng.uniform(0.1, 1, children),
        rng.normal(0, 0.5, (*matrices, 4, 4)),
        rng.normal(0, 3, matrices[-1]),
        rng.normal(0, 0.3, matrices[-1]),
    )
    return [x.astype(np.float32) for x in arrays]


def cotangents(function, inputs):
    rng = np.random.default_rng(1)
    return [rng.normal(size=y.shape).astype(y.dtype) for y in jax.eval_shape(function, *inputs)]


def with_gradients(function, inputs, dys):
    def run(*inputs):
        outputs, pull_back = jax.vjp(function, *inputs)
        return *outputs, *pull_back(tuple(dys))

    return jax.jit(run)(*inputs)


def assert_all_close(results, expected, tolerance):
    errors = [relative_error(a, b) for a, b in zip(results, expected, strict=True)]
    assert max(errors) < tolerance, errors


def route_dense(way, iters=3, **options):
    def route(u, a, w, beta_a, beta_u):
        betas = {"beta_a": beta_a, "beta_u": beta_u}
        return em_routing(u, a, w, iters, **betas, **options, implementation=way)

    return route


def route_conv(way, stride, iters=3):
    def route(u, a, w, beta_a, beta_u):
        options = {"routing": functools.partial(em._fit, beta_a, beta_u), "iters": iters}
        layer = ConvMatrixCaps(
            *w.shape[2:4], stride, **options, implementation=way, rngs=nnx.Rngs(0)
        )
        layer.kernel = nnx.Param(w / (2 * layer.vote_spread))
        poses, activations = layer((u.reshape(*a.shape, 16), a))
        return poses.reshape(*activations.shape, 4, 4), activations

    return route


@pytest.mark.parametrize(("way", "iters"), [("plain", 2), ("xla", 3), ("cpu", 1), ("cpu", 3)])
def test_matches_float64(way, iters):
    inputs, places = problem((2, 26), (2, 3)), np.random.default_rng(2).random((26, 2))
    route = route_dense(way, iters, coordinates=places)
    dys = cotangents(route, inputs)
    right = functools.partial(reference_family.em, coordinates=places, iters=iters)
    expected = reference_family.with_gradients(right, inputs, dys)
    assert_all_close(with_gradients(route, inputs, dys), expected, 3e-5)


@pytest.mark.parametrize(("way", "sides", "stride"), [("xla", (4, 3), 1), ("cpu", (6, 5), 2)])
def test_a_child_is_shared_among_all_the_windows_that_hold_it(way, sides, stride):
    inputs, route = problem((1, *sides, 2), (3, 3, 2, 2)), route_conv(way, stride, 2)
    dys = cotangents(route, inputs)
    right = functools.partial(reference_family.convolutional_em, stride=stride, iters=2)
    expected = reference_family.with_gradients(right, inputs, dys)
    assert_all_close(with_gradients(route, inputs, dys), expected, 3e-5)


@every_way
@pytest.mark.slow
def test_at_the_size_of_the_networks_first_layer(way, each_vector_width):
    inputs = problem((3, 12, 12, 8), (3, 3, 8, 16))
    dys = cotangents(route_conv(way, 2, 2), inputs)
    wide = [[x.astype(np.float64) for x in arrays] for arrays in (inputs, dys)]
    with jax.enable_x64():
        expected = jax.device_get(with_gradients(route_conv("xla", 2, 2), *wide))
    first = [wide[0][0][2:], wide[0][1][2:], *wide[0][2:]]
    right = reference_family.convolutional_em(*first, stride=2, iters=2)
    assert_all_close([x[2:] for x in expected[:2]], right, 1e-10)
    for _ in each_vector_width() if way == "cpu" else [None]:
        assert_all_close(with_gradients(route_conv(way, 2, 2), inputs, dys), expected, 1e-4)


def test_the_kernel_runs_and_stores_no_votes():
    inputs = problem((64, 144), (144, 16))
    compiled = jax.jit(route_dense("cpu")).lower(*inputs).compile()
    assert "caps_em_moments" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 64 * 144 * 16 * 16 / 2


@pytest.mark.parametrize(("way", "iters"), [("xla", 3), ("cpu", 1), ("cpu", 3), ("cpu", 5)])
def test_lone_equal_silent_and_huge_children_stay_finite(way, iters):
    u, a, *rest = problem((5, 3), (1, 2))
    a[0, 1:], u[1], a[2], u[3], u[4] = 0, u[1, 0], 0, 0, 1e3 * u[4]
    route, inputs = route_dense(way, iters), [u, a, *rest]
    results = with_gradients(route, inputs, cotangents(route, inputs))
    assert all(np.isfinite(x).all() for x in results)


def test_agreeing_votes_activate_a_parent_however_many_children_there_are():
    w = np.stack([np.stack([np.eye(4), sign * np.eye(4)]) for sign in (1, -1)]).astype(np.float32)
    few, many = (em_routing(jnp.ones((n, 4, 4)), jnp.ones(n), w, 1)[1] for n in (4, 4000))
    assert_allclose(few, [0.9543, 0.5], atol=2e-4)  # sigmoid(-0.05 x 8 ln 5e-4), and sigmoid(0)
    assert_allclose(many, few, atol=2e-4)


def test_padding_and_batch_axes():
    u, a, *rest = problem((2, 3, 8), (2, 3))
    expected = jax.jit(route_dense(None))(u[..., :6, :, :], a[..., :6], *rest)
    u[..., 6:, :, :], a[..., 6:] = np.nan, np.nan
    route = route_dense(None, mask=np.arange(8) < 6)
    assert_all_close(
        jax.jit(jax.vmap(route, (0, 0, None, None, None)))(u, a, *rest), expected, 1e-4
    )
    assert [x.shape for x in jax.jit(route)(u[:0], a[:0], *rest)] == [(0, 3, 3, 4, 4), (0, 3, 3)]


def test_a_replicated_weight_gets_the_gradient_of_all_devices():
    inputs, route, rows = problem((8, 12), (2, 3)), route_dense("cpu", 2), PartitionSpec("rows")
    specs = {"in_specs": (rows, rows, *[PartitionSpec()] * 3), "out_specs": (rows, rows)}
    sharded = jax.shard_map(route, mesh=Mesh(jax.devices(), "rows"), **specs)
    dys = cotangents(route, inputs)
    assert_all_close(*(with_gradients(f, inputs, dys) for f in (sharded, route)), 1e-5)


def test_refusals():
    u, a, w, *_ = problem((2, 6), (2, 3))
    with pytest.raises(ValueError, match=r"u must be \[..., I, 4, 4\]"):
        em_routing(u, a[:, :5], w)
    with pytest.raises(ValueError, match="2 child types must divide the 5 children"):
        em_routing(u[:, :5], a[:, :5], w)
    with pytest.raises(ValueError, match='no "gpu" kernel'):
        em_routing(u, a, w, implementation="gpu")


@pytest.mark.parametrize("size", [1, 100, 1000])
def test_the_kernels_gradient_is_as_exact_as_xlas_for_a_few_large_poses(size):
    """A parent that has only one child has the least variance, however large its votes are."""
    errors = {"cpu": [], "xla": []}
    for seed in range(5):
        u, *others = problem((4, 6), (6, 3), seed)
        inputs = [size * u, *others]
        dys = cotangents(route_dense("xla"), inputs)
        with jax.enable_x64():
            wide = jax.tree.map(np.float64, (inputs, dys))
            expected = jax.device_get(with_gradients(route_dense("xla"), *wide))
        for way, found in errors.items():
            results = with_gradients(route_dense(way), inputs, dys)
            found.append(max(map(relative_error, results, expected)))
    assert np.median(errors["cpu"]) < 3 * np.median(errors["xla"]) + 1e-5, errors


@every_way
def test_many_iterations_are_a_loop_with_the_same_result(way, monkeypatch):
    inputs = problem((3, 6), (6, 3))
    dys = cotangents(route_dense(way), inputs)

    def lines(iters):
        gradient = jax.grad(lambda *x: route_dense(way, iters)(*x)[1].sum())
        return len(jax.jit(gradient).lower(*inputs).as_text().splitlines())

    assert lines(100) == lines(10)
    rolled = with_gradients(route_dense(way, 6), inputs, dys)
    monkeypatch.setattr("caps_jax.jax_utils.MAX_UNROLLED", 9)
    assert_all_close(rolled, with_gradients(route_dense(way, 6), inputs, dys), 1e-3)
