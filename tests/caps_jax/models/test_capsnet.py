import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from caps_jax import CapsNet, margin_loss, reconstruction_loss
from tests import reference


def small(**options):
    sizes = {"conv_features": 32, "primary_types": 4, "decoder_hidden": (8,)}
    return jax.jit(lambda: CapsNet((19, 21, 2), 3, **sizes, **options, rngs=nnx.Rngs(0)))()


def loss(model, images):
    targets = jnp.eye(len(images), 3)
    output = model(images, targets)
    errors = reconstruction_loss(output.reconstructions, images)
    return (margin_loss(output.lengths, targets) + 0.0005 * errors).mean()


IMAGES = np.random.default_rng(0).random((3, 19, 21, 2), np.float32)


@pytest.mark.parametrize(("decoder", "count"), [("dense", 8_215_568), (None, 6_804_224)])
def test_the_papers_parameter_counts(decoder, count):
    model = nnx.eval_shape(lambda: CapsNet((28, 28, 1), 10, decoder=decoder, rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


def test_other_sizes():
    model = nnx.eval_shape(lambda: CapsNet((40, 56, 3), 7, rngs=nnx.Rngs(0)))
    assert model.classes.in_capsules == 7680
    for batch in [(), (0,), (2, 5)]:
        output = jax.eval_shape(lambda m, x: m(x), model, np.ones((*batch, 40, 56, 3), np.float32))
        assert output.capsules.shape == (*batch, 7, 16)
        assert output.lengths.shape == (*batch, 7)
        assert output.reconstructions.shape == (*batch, 40, 56, 3)


def test_small_images_are_refused_with_the_minimum():
    with pytest.raises(ValueError, match="17x17"):
        CapsNet((16, 16, 1), 10, rngs=nnx.Rngs(0))
    assert (
        nnx.eval_shape(lambda: CapsNet((17, 17, 1), 10, rngs=nnx.Rngs(0))).classes.in_capsules == 32
    )


@pytest.mark.parametrize("images", [IMAGES[..., 0], (255 * IMAGES).astype(np.uint8)])
def test_images_of_the_wrong_shape_or_type(images):
    with pytest.raises(ValueError, match=r"floats in 0\.\.1 whose shape ends in \(19, 21, 2\)"):
        small()(images)


@pytest.mark.parametrize(
    ("implementation", "dtype"), [("cpu", None), ("xla", None), (None, "bfloat16")]
)
def test_the_whole_network_matches_float64(implementation, dtype):
    model = small(implementation=implementation, dtype=dtype, share_weights=True)
    first, second, w = (
        model.stem.conv.kernel[...],
        model.primary.conv.kernel[...],
        model.classes.kernel[...],
    )
    features = 3 * reference.convolution(IMAGES, first, np.zeros((3, 11, 13, 32)), 1)[0].clip(0)
    s = 0.1 * reference.convolution(features, second, np.zeros((3, 2, 3, 32)), 2)[0]
    u = reference.squash(s.reshape(3, 24, 8))
    expected = reference.routing(u, w, np.zeros((3, 16)), np.zeros((3, 3, 16)), 3)[0]
    output = jax.jit(lambda model: model(IMAGES))(model)
    assert {x.dtype for x in jax.tree.leaves(output)} == {jnp.dtype(dtype or "float32")}
    assert reference.relative_error(output.capsules, expected) < (3e-2 if dtype else 1e-5)


def test_a_black_image_with_zero_biases_trains():
    model, black = small(), np.zeros_like(IMAGES)
    value_and_grad = jax.jit(jax.value_and_grad(loss))
    before, gradients = value_and_grad(model, black)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    after, _ = value_and_grad(optax.tree.add_scale(model, -10.0, gradients), black)
    assert after < before


@pytest.mark.parametrize(
    ("shape", "grid"), [((1, 1, 1), (1, 1)), ((28, 28, 1), (7, 7)), ((512, 100, 3), (8, 2))]
)
def test_the_downsampling_stem_bounds_the_children(shape, grid):
    model = nnx.eval_shape(lambda: CapsNet(shape, 3, stem="downsampling", rngs=nnx.Rngs(0)))
    primary = jax.eval_shape(CapsNet.primary_capsules, model, np.ones((2, 5, *shape), np.float32))
    assert primary.shape == (2, 5, *grid, 32, 8)


def test_any_module_is_a_stem_and_building_leaves_its_statistics_alone():
    rngs = nnx.Rngs(0)
    stem = nnx.Sequential(nnx.Conv(2, 5, (3, 3), 4, rngs=rngs), nnx.BatchNorm(5, rngs=rngs))
    model = CapsNet((19, 21, 2), 3, stem=stem, primary_types=2, decoder_hidden=(8,), rngs=rngs)
    assert model.primary_shape == (5, 6, 2, 8)
    assert (stem.layers[1].var[...] == 1).all()
    assert nnx.jit(nnx.grad(loss))(model, IMAGES)["stem"]["layers"][0]["kernel"][...].any()
    assert (stem.layers[1].var[...] != 1).all()
    for bad, message in [("resnet", "stem must be"), (lambda x: x.mean(1), "stem must give")]:
        with pytest.raises(ValueError, match=message):
            CapsNet((19, 21, 2), 3, stem=bad, rngs=rngs)


def test_standardizing_removes_brightness_and_contrast():
    model, lengths = small(standardize=True), jax.jit(lambda model, x: model(x).lengths)
    np.testing.assert_allclose(lengths(model, IMAGES / 3 + 0.2), lengths(model, IMAGES), rtol=1e-3)
    assert np.isfinite(lengths(model, 0 * IMAGES)).all()


@pytest.mark.slow
def test_forward_mode_on_xla():
    model = small(implementation="xla")
    slope = jax.jit(lambda x: jax.jvp(lambda x: loss(model, x), (x,), (x,))[1])(IMAGES)
    gradient = jax.jit(jax.grad(loss, 1))(model, IMAGES)
    assert slope == pytest.approx(np.vdot(gradient, IMAGES), rel=1e-4)
