import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax import DenseCaps, DenseDecoder, PrimaryCaps, capsule_length, margin_loss, squash
from caps_jax.layers.conv import Conv
from tests import reference


def half_length(*shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return 0.5 * x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_a_pixel_reaches_only_the_capsules_at_its_position():
    layer = PrimaryCaps(8, 2, 4, kernel_size=1, stride=1, rngs=nnx.Rngs(0))
    before = half_length(2, 3, 8)
    after = before.copy()
    after[1, 2] += 1
    changed = (layer(before) != layer(after)).any(-1)
    assert changed.shape == (2, 3, 2)
    assert np.argwhere(changed).tolist() == [[1, 2, 0], [1, 2, 1]]


def test_primary_caps_is_a_squashed_flax_convolution():
    layer = PrimaryCaps(3, 2, 4, gain=0.5, rngs=nnx.Rngs(0))
    conv = nnx.Conv(3, 8, (9, 9), 2, padding="VALID", rngs=nnx.Rngs(0))
    layer.conv.bias[...] = jnp.arange(8.0) / 8
    nnx.update(conv, nnx.state(layer.conv))
    x = half_length(2, 11, 13, 3)
    assert_allclose(layer(x), squash(0.5 * conv(x).reshape(2, 2, 3, 2, 4)), atol=1e-6)


def test_gain_leaves_the_initial_output_alone():
    x = half_length(9, 9, 3)
    outputs = [PrimaryCaps(3, 2, 4, gain=gain, rngs=nnx.Rngs(0))(x) for gain in (1, 0.03)]
    assert_allclose(*outputs, atol=1e-6)


def test_dense_caps_passes_on_its_options():
    layer = DenseCaps(6, 3, 4, 5, iters=2, num_types=3, use_bias=True, leaky=True, rngs=nnx.Rngs(0))
    layer.bias[...] += 0.1
    u, mask = half_length(2, 6, 3), np.arange(12).reshape(2, 6) % 5 > 0
    w, bias, dv = layer.kernel[...], layer.bias[...], np.zeros((2, 4, 5))
    assert w.shape == (3, 4, 3, 5)
    assert_allclose(layer(u, mask), reference.routing(u, w, bias, dv, 2, True, mask)[0], atol=1e-6)


@pytest.mark.parametrize("children", [32, 1152, 18_432])
@pytest.mark.parametrize("parents", [2, 10, 200])
@pytest.mark.slow
def test_initial_lengths_neither_vanish_nor_saturate(children, parents):
    types = min(children, 1152)  # 18,432 x 200 matrices of their own would take 1.9 GB.

    @jax.jit
    def mean_length(u):
        layer = DenseCaps(children, 8, parents, 16, num_types=types, rngs=nnx.Rngs(0))
        return capsule_length(layer(u)).mean()

    assert 0.02 < mean_length(half_length(4, children, 8)) < 0.9


@pytest.mark.parametrize(("width", "iters"), [(32, 1), (32, 3), (200, 3)])
@pytest.mark.slow
def test_five_stacked_layers_keep_their_lengths_and_gradient(width, iters):
    rngs = nnx.Rngs(0)
    layers = [DenseCaps(width, 8, width, 8, iters=iters, rngs=rngs) for _ in range(5)]

    def loss(layers, x):
        means = []
        for layer in layers:
            x = layer(x)
            means.append(capsule_length(x).mean())
        return margin_loss(capsule_length(x), jnp.eye(8, width)).mean(), means

    gradients, means = jax.jit(jax.grad(loss, has_aux=True))(layers, half_length(8, width, 8))
    assert all(0.02 < mean < 0.9 for mean in means)
    first, *_, last = map(np.linalg.norm, jax.tree.leaves(gradients))
    assert 0.02 < first / last < 50


def test_decoder_draws_from_the_targets_or_else_the_longest():
    decoder = DenseDecoder(3, 2, (4, 5, 1), hidden=(8,), rngs=nnx.Rngs(0))
    capsules = np.array([[0.1, 0.2], [-0.9, 0.1], [0.3, 0.3]], np.float32)
    one_hot = np.eye(3, dtype=np.float32)
    assert_array_equal(decoder(capsules), decoder(capsules, one_hot[1]))
    assert_array_equal(decoder(capsules, one_hot[2]), decoder(capsules * one_hot[2, :, None]))
    assert (decoder(capsules) != decoder(capsules, one_hot[2])).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda r: DenseCaps(6, 3, 0, 5, rngs=r), "out_capsules must be"),
        (lambda r: DenseCaps(6, 3, 4, 5, num_types=4, rngs=r), "must divide"),
        (lambda r: DenseCaps(6, 3, 4, 5, iters=0, rngs=r), "iters must be"),
        (lambda r: DenseCaps(6, 3, 4, 5, rngs=r)(np.ones((12, 3))), r"\[\.\.\., 6, 3\]"),
        (lambda r: PrimaryCaps(3, 2, 4, rngs=r)(np.ones((8, 9, 3))), "at least 9x9"),
        (lambda r: PrimaryCaps(3, 2, 4, gain=0, rngs=r), "gain must be"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(nnx.Rngs(0))


@pytest.mark.parametrize("kernel_size", [(3,), (3, 5), (3, 3, 3)])
def test_only_a_square_filter_is_padded(kernel_size):
    with pytest.raises(ValueError, match="needs a square filter"):
        Conv(2, 2, kernel_size=kernel_size, padding="SAME", rngs=nnx.Rngs(0))
