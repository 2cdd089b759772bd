import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from caps_jax import ConvCaps, ConvStem, DeconvDecoder, DenseCaps, capsule_length
from tests import reference_family


def half_length(*shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return 0.5 * x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(("stride", "padding"), [(1, "SAME"), (2, "VALID")])
def test_each_patch_is_routed_by_itself(stride, padding):
    layer = ConvCaps(2, 3, 4, 5, stride=stride, padding=padding, rngs=nnx.Rngs(0))
    u, margin = half_length(2, 6, 5, 2, 3), int(padding == "SAME")
    v, w = nnx.jit(ConvCaps.__call__)(layer, u), np.float64(layer.patch.kernel[...])
    assert v.shape[1:3] == ((6, 5) if margin else (2, 2))
    padded = np.pad(u, [(0, 0), *[(margin, margin)] * 2, (0, 0), (0, 0)])
    for y, x in np.ndindex(v.shape[1:3]):
        patch = padded[:, y * stride :, x * stride :][:, :3, :3].reshape(2, -1, 3)
        assert_allclose(v[:, y, x], reference_family.dynamic(patch, w, 0, 3)[0], atol=1e-6)
    assert_allclose(nnx.jit(ConvCaps.couplings)(layer, u).sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("routing", ["dynamic", "uniform", "self_attention"])
@pytest.mark.slow
def test_five_stacked_layers_keep_their_lengths_and_gradient(routing):
    def loss(layers, x):
        means = []
        for layer in layers:
            x = layer(x)
            means.append(capsule_length(x).mean())
        return means[-1], means

    @jax.jit
    def run(x):
        rngs = nnx.Rngs(0)
        layers = [ConvCaps(8, 8, 8, 8, routing=routing, rngs=rngs) for _ in range(5)]
        gradients, means = jax.grad(loss, has_aux=True)(layers, x)
        return [jnp.linalg.norm(layer.patch.kernel[...]) for layer in gradients], means

    norms, means = run(half_length(2, 11, 11, 8, 8))
    assert all(0.02 < mean < 0.9 for mean in means), means
    assert 0.02 < norms[0] / norms[-1] < 50


@pytest.mark.parametrize("routing", ["uniform", "self_attention"])
@pytest.mark.parametrize(("children", "parents"), [(32, 2), (32, 200), (18_432, 2), (18_432, 200)])
@pytest.mark.slow
def test_initial_lengths_neither_vanish_nor_saturate(routing, children, parents):
    @jax.jit
    def mean_length(u):
        options = {"routing": routing, "num_types": 32, "rngs": nnx.Rngs(0)}
        return capsule_length(DenseCaps(children, 8, parents, 16, **options)(u)).mean()

    assert 0.02 < mean_length(half_length(4, children, 8)) < 0.9


def test_a_map_that_is_too_small_is_refused():
    with pytest.raises(ValueError, match="at least 3x3"):
        ConvCaps(2, 3, 4, 5, rngs=nnx.Rngs(0))(jnp.ones((2, 4, 2, 3)))


def test_the_deconvolutional_decoder_cannot_tell_which_class_it_draws():
    decoder, v = DeconvDecoder(3, 4, (13, 18, 2), rngs=nnx.Rngs(0)), half_length(3, 4)
    capsules, targets = np.stack([v, v[::-1], v]), np.eye(3)[[0, 2, 1]]
    drawn = nnx.jit(DeconvDecoder.__call__)(decoder, capsules, targets)
    assert drawn.shape == (3, 13, 18, 2)
    assert_allclose(drawn[0], drawn[1], atol=1e-6)
    assert abs(drawn[0] - drawn[2]).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("background", [0, 1])
def test_the_deconvolutional_decoder_does_not_stick_at_the_background(background):
    images = np.full((4, 16, 16, 1), background, np.float32)
    for n, image in enumerate(images):
        image[3:13, 4 * n : 4 * n + 2] = 1 - background
    decoder = DeconvDecoder(1, 8, (16, 16, 1), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(decoder, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(decoder, optimizer):
        error = nnx.value_and_grad(lambda x: jnp.square(x(half_length(4, 1, 8)) - images).sum())
        value, gradients = error(decoder)
        optimizer.update(decoder, gradients)
        return value

    errors = [step(decoder, optimizer) for _ in range(60)]
    assert errors[-1] < 0.25 * np.square(images - background).sum()


def test_a_stem_is_flaxs_convolutions_and_relus():
    options = {"kernel_sizes": (4, 3), "strides": (2, 1), "padding": "SAME", "batch_norm": False}
    stem, images = ConvStem(1, (64, 64), **options, rngs=nnx.Rngs(0)), half_length(2, 9, 12, 1)
    expected = images
    for conv in stem.convs:
        layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        sums = jax.lax.conv_general_dilated(
            expected, conv.kernel[...], [conv.stride] * 2, "SAME", **layout
        )
        expected = nnx.relu(sums)
    assert_allclose(nnx.jit(ConvStem.__call__)(stem, images), expected, atol=1e-4)
