import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

from caps_jax.convolution import on_xla, toom_cook, winograd
from caps_jax.convolution.convolve import convolve
from tests import reference
from tests.reference import relative_error

# The input's shape, the filter's size, its output channels and its stride.
PAPER = (3, 20, 20, 256), 9, 256, 2
SEVERAL_TILES = (13, 23, 37, 70), 9, 33, 2
ONE_OUTPUT = (4, 7, 7, 32), 7, 32, 3
FIRST_LAYER = (2, 12, 15, 3), 9, 5, 1
SMALL_FILTER = (2, 6, 7, 4), 3, 5, 2
THIN_FILTER = (2, 6, 7, 3), 3, 5, 2
THREE_BY_THREE = (4, 9, 14, 24), 3, 70, 1
DENSE_FILTER = (2, 9, 12, 104), 5, 110, 1
WIDE_STRIDE = (5, 14, 17, 40), 2, 150, 3


def problem(x_shape, kernel, features, stride):
    rng = np.random.default_rng(0)
    y_shape = (x_shape[0], *((n - kernel) // stride + 1 for n in x_shape[1:3]), features)
    shapes = x_shape, (kernel, kernel, x_shape[-1], features), y_shape
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return inputs, reference.convolution(*inputs, stride)


def with_gradients(function):
    def run(x, w, dy):
        y, pull_back = jax.vjp(function, x, w)
        return y, *pull_back(dy)

    return jax.jit(run)


def worst_error(results, expected):
    return np.max([relative_error(a, b) for a, b in zip(results, expected, strict=True)])


@pytest.mark.parametrize("case", [PAPER, SEVERAL_TILES, ONE_OUTPUT, DENSE_FILTER])
def test_toom_cook_is_within_its_stated_error(case, each_vector_width):
    inputs, expected = problem(*case)
    run = with_gradients(functools.partial(convolve, stride=case[-1]))
    assert "@caps_conv_weight_grad" in run.lower(*inputs).as_text()
    for _ in each_vector_width():
        assert worst_error(run(*inputs), expected) < 5e-5


@pytest.mark.parametrize("case", [THREE_BY_THREE, ((5, 40, 41, 130), 3, 9, 1)])
def test_winograd_is_within_its_stated_error(case, each_vector_width):
    inputs, expected = problem(*case)
    run = with_gradients(functools.partial(convolve, stride=1))
    assert run.lower(*inputs).as_text().count("@caps_winograd") == 3
    for _ in each_vector_width():
        assert worst_error(run(*inputs), expected) < 3e-6


@settings(max_examples=15)
@given(st.data())
def test_winograd_pads_any_image_with_zeros(data):
    rows, height, width, channels, features = (
        data.draw(st.integers(*ends)) for ends in [(1, 9), (3, 14), (3, 14), (1, 70), (1, 70)]
    )
    margins = [data.draw(st.tuples(st.integers(0, 2), st.integers(0, 2))) for _ in range(2)]
    (top, bottom), (left, right) = margins
    padded = rows, top + height + bottom, left + width + right, channels
    (x, w, dy), _ = problem(padded, 3, features, 1)
    inside = np.s_[:, top : top + height, left : left + width]
    y, dx, dw = reference.convolution(np.pad(x[inside], [(0, 0), *margins, (0, 0)]), w, dy, 1)
    run = with_gradients(functools.partial(winograd.convolve, margins=margins))
    assert worst_error(run(x[inside], w, dy), (y, dx[inside], dw)) < 3e-6


@pytest.mark.parametrize("case", [SEVERAL_TILES, FIRST_LAYER, SMALL_FILTER, THIN_FILTER])
def test_the_forms_without_a_kernel(case):
    inputs, expected = problem(*case)
    run = with_gradients(functools.partial(convolve, stride=case[-1], implementation="xla"))
    text = run.lower(*inputs).as_text()
    assert "@caps_" not in text
    assert ("stablehlo.convolution" in text) == (case is SMALL_FILTER)
    assert worst_error(run(*inputs), expected) < 1e-6


@settings(max_examples=12)
@given(st.sampled_from([on_xla.by_depth, on_xla.by_patches]), st.data())
def test_a_gpus_forms_are_the_convolution(form, data):
    kernel, stride, channels, more_rows, more_columns = (
        data.draw(st.integers(*ends)) for ends in [(6, 11), (1, 7), (1, 5), (0, 9), (0, 9)]
    )
    x_shape = 2, kernel + more_rows, kernel + more_columns, channels
    inputs, expected = problem(x_shape, kernel, 3, stride)
    run = with_gradients(functools.partial(form, stride=stride))
    assert worst_error(run(*inputs), expected) < 1e-6


@pytest.mark.parametrize(
    ("case", "filters"),
    [(PAPER, ["5x5x1024x256"]), (FIRST_LAYER, []), (SMALL_FILTER, ["3x3x4x5"])],
)
def test_the_filters_that_cudnn_gets(case, filters):
    (*_, channels), size, features, stride = case
    x, w = jnp.zeros(case[0]), jnp.zeros((size, size, channels, features))
    traced = jax.jit(functools.partial(convolve, stride=stride)).trace(x, w)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"stablehlo.convolution.*: \(tensor<\w+>, tensor<(\w+)xf32", text) == filters


@pytest.mark.parametrize("case", [PAPER, FIRST_LAYER, SMALL_FILTER, THIN_FILTER, WIDE_STRIDE])
def test_the_direct_kernel(case, each_vector_width):
    inputs, expected = problem(*case)
    precision = "highest" if case is PAPER else None
    run = with_gradients(functools.partial(convolve, stride=case[-1], precision=precision))
    assert run.lower(*inputs).as_text().count("@caps_contract") == 3
    for _ in each_vector_width():
        assert worst_error(run(*inputs), expected) < 1e-6


@pytest.mark.parametrize("case", [SMALL_FILTER, THREE_BY_THREE])
def test_the_small_filters_kernels_have_every_derivative_and_export(case):
    (x, w, _), _ = problem(*case)
    padded = functools.partial(convolve, stride=case[-1], margins=((1, 1), (0, 1)))

    def curvature(implementation):
        def loss(x, w):
            return jnp.sin(padded(x, w, implementation=implementation) / 30).sum()

        return jax.jit(lambda x, w: jax.jvp(jax.grad(loss, (0, 1)), (x, w), (2 * x, -w))[1])

    y, expected = padded(x, w, implementation="plain"), curvature("plain")(x, w)
    assert worst_error(curvature(None)(x, w), expected) < 1e-5
    assert worst_error(jax.export.export(curvature(None))(x, w).call(x, w), expected) < 1e-5
    assert relative_error(padded(x, w), y) < 3e-6  # without jit
    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: padded(x, w)))(any_batch)
    assert relative_error(exported.call(x), y) < 1e-6


@pytest.mark.parametrize("case", [ONE_OUTPUT, THREE_BY_THREE])
def test_the_highest_default_precision_takes_the_direct_sum(case):
    (x, w, _), _ = problem(*case)
    with jax.default_matmul_precision("highest"):
        text = jax.jit(lambda: convolve(x, w, case[-1])).lower().as_text()
    assert re.findall(r"@caps_\w+", text) == ["@caps_contract"]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (ONE_OUTPUT, {"implementation": "cpu"}),
        (ONE_OUTPUT, {"implementation": "xla"}),
        (ONE_OUTPUT, {"precision": "highest"}),
        (THREE_BY_THREE, {"implementation": "cpu"}),
    ],
)
def test_transformations_and_bfloat16(case, options):
    inputs, expected = problem(*case)
    f = functools.partial(convolve, stride=case[-1], **options)
    rows, mesh = PartitionSpec("x"), Mesh(jax.devices(), "x")
    sharded = jax.shard_map(f, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    for mapped in (sharded, jax.vmap(f, (0, None)), jax.pmap(f, in_axes=(0, None))):
        assert worst_error(with_gradients(mapped)(*inputs), expected) < 1e-5
    results = with_gradients(f)(*(x.astype(jnp.bfloat16) for x in inputs))
    assert {x.dtype for x in results} == {jnp.dtype(jnp.bfloat16)}
    assert worst_error(results, expected) < 1e-2


@given(st.integers(1, 4), st.data())
def test_toom_cook_matrices_compute_a_tile(stride, data):
    kernel = data.draw(st.integers(1, 5 * stride))
    axis = toom_cook.Axis(data.draw(st.integers(kernel, 60)), kernel, stride)
    rng = np.random.default_rng(0)
    signal, taps = rng.normal(size=axis.tile_inputs), rng.normal(size=kernel)
    m = toom_cook.matrices(axis)
    outputs = m.outputs.T @ ((m.taps @ taps) * (m.inputs @ signal))
    np.testing.assert_allclose(outputs, np.correlate(signal, taps)[::stride], atol=2e-4)
