"""Primary capsules of series and volumes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose

from caps_jax import DenseCaps, PrimaryCaps, squash
from tests.reference import relative_error


def normal(*shape):
    return np.float32(np.random.default_rng(0).normal(size=shape))


@pytest.mark.parametrize(
    ("window", "stride", "shape"),
    [
        ((3,), 1, (2, 8, 3)),
        ((9,), 2, (2, 40, 32)),
        ((2, 3), 2, (2, 5, 8, 3)),
        ((3, 2, 4), 2, (2, 8, 5, 7, 3)),
    ],
)
def test_it_is_a_convolution_of_that_many_axes(window, stride, shape):
    layer = PrimaryCaps(shape[-1], 4, 8, kernel_size=window, stride=stride, rngs=nnx.Rngs(0))
    axes = "XYZ"[: len(window)]

    def stock(layer, x):
        layout, steps = (f"N{axes}C", f"{axes}IO", f"N{axes}C"), [stride] * len(window)
        s = lax.conv_general_dilated(
            x, layer.conv.kernel[...], steps, "VALID", dimension_numbers=layout
        )
        return squash(s.reshape(*s.shape[:-1], 4, 8))

    def with_gradients(function):
        def run(layer, x):
            v, pull_back = jax.vjp(function, layer, x)
            dlayer, dx = pull_back(jnp.cos(v))
            return v, dlayer.conv.kernel[...], dx

        return jax.jit(run)(layer, normal(*shape))

    assert max(map(relative_error, *map(with_gradients, (PrimaryCaps.__call__, stock)))) < 5e-5


def test_a_batch_of_series_is_not_taken_for_an_image_in_silence():
    series, rngs = normal(12, 12, 2), nnx.Rngs(0)
    assert PrimaryCaps(2, 3, 4, kernel_size=(9,), rngs=rngs)(series).shape == (12, 2, 3, 4)
    with pytest.warns(UserWarning, match=r"batch of series, give kernel_size=\(9,\)"):
        assert PrimaryCaps(2, 3, 4, rngs=rngs)(series).shape == (2, 2, 3, 4)
    with pytest.raises(ValueError, match=r"must be \[\.\.\., Z, H, W, 2\]"):
        PrimaryCaps(2, 3, 4, kernel_size=(3, 3, 3), rngs=rngs)(series)


def test_padding_has_no_effect_on_a_series_of_any_length():
    rngs = nnx.Rngs(0)
    layers = (
        PrimaryCaps(2, 3, 4, kernel_size=(5,), rngs=rngs),
        DenseCaps(30, 4, 2, 4, num_types=3, rngs=rngs),
    )

    @jax.jit
    @jax.value_and_grad
    def total(layers, series, mask):
        return layers[1](layers[0](series, mask).reshape(-1, 4)).sum()

    short = normal(10, 2)
    padded = np.pad(short, [(0, 7), (0, 0)], constant_values=np.nan)
    results = total(layers, short, None), total(layers, padded, np.arange(17) < 10)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, equal_nan=False), *results)
    with pytest.raises(ValueError, match="a multiple of 3"):
        layers[1](normal(7, 4))
