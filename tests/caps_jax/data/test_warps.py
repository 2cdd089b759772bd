import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import map_coordinates

from caps_jax.data.augmentation import warps
from caps_jax.data.augmentation.augment import Augmentation

IMAGE = np.random.default_rng(0).random((9, 7, 2), np.float32)
WINDOW = jax.jit(functools.partial(warps.window_by_product, size=(4, 5)))


@given(st.integers(0, 5), st.integers(0, 2))
def test_a_window_by_products_is_exact(row, column):
    expected = IMAGE[row : row + 4, column : column + 5]
    assert_array_equal(WINDOW(IMAGE, np.array([row, column])), expected)


@pytest.mark.parametrize(
    ("mode", "scipys"), [("constant", "grid-constant"), ("nearest", "nearest")]
)
@pytest.mark.parametrize("function", [warps.interpolate, warps.interpolate_by_product])
def test_interpolation(function, mode, scipys):
    """There are so many places that the product takes them in several parts."""
    places = np.random.default_rng(1).uniform(-3, 11, (2, 100_000)).astype(np.float32)
    expected = [map_coordinates(IMAGE[..., c], places, order=1, mode=scipys) for c in range(2)]
    got = jax.jit(lambda *x: function(*x, mode))(IMAGE, places)
    assert_allclose(got, np.transpose(expected), atol=1e-6)


@pytest.mark.parametrize("fill", ["zeros", "edge"])
@pytest.mark.parametrize("platform", ["tpu", "cpu"])
def test_only_a_tpu_augments_without_gathers(platform, fill):
    warps = {"max_turn": 9, "max_stretch": 0.1, "elastic": 1}
    augment = Augmentation(crop=8, max_shift=2, fill=fill, flip=True, **warps)
    keys, images = jax.random.split(jax.random.key(0), 4), jnp.zeros((4, 10, 12, 3), jnp.uint8)
    traced = jax.jit(jax.vmap(augment)).trace(keys, images)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("gather" in text) == (platform == "cpu")
