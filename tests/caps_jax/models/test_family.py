import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from caps_jax import MatrixCapsNet, TransformingAutoencoder, spread_loss
from caps_jax.config.networks import network_spec
from caps_jax.config.recipes import MODELS as RECIPES
from caps_jax.config.settings import Config
from caps_jax.jax_utils import max_pool
from tests import tiny

AS_PUBLISHED = {"routing": "em", "batch_norm": False}
FULL = {"conv_features": 32, "primary_types": 32, "hidden_types": 32}
CLASSIFIERS = [name for name, x in RECIPES.items() if x.network.task == "classification"]


def outline(name, *sizes, **options):
    """The network with the runner's defaults, and with shapes for weights."""
    recipe = RECIPES[name]
    config = Config.of(recipe.defaults | {"model": name, "parameters": 10**6})
    arguments = network_spec(config, tiny.mnist()).arguments | options
    return nnx.eval_shape(lambda: recipe.network(*sizes, **arguments, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("name", "shape", "classes", "options", "count"),
    [
        ("efficient", (28, 28, 1), 10, {"decoder": None}, 161_824),
        ("cnn", (28, 28, 1), 10, {}, 35_445_522),
        ("matrix", (32, 32, 2), 5, AS_PUBLISHED, 68_754),  # "68K" in the paper
        ("matrix", (32, 32, 2), 5, AS_PUBLISHED | FULL, 317_194),  # "310K"
    ],
)
def test_published_parameter_counts(name, shape, classes, options, count):
    model = outline(name, shape, classes, **options)
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(("batch", "shape"), [((), (1, 1, 1)), ((2, 3), (150, 37, 3))])
def test_any_image_size_and_batch_axes(name, batch, shape):
    images = jax.ShapeDtypeStruct((*batch, *shape), jnp.float32)
    # The paper's stem has a smallest size.
    stem = {"stem": "downsampling"} if "stem" in RECIPES[name].settings else {}
    model = outline(name, shape, 7, implementation="plain", dtype=jnp.bfloat16, **stem)
    output = nnx.eval_shape(lambda model, x: model(x), model, images)
    assert output.lengths.shape == output.logits.shape == output.capsules.shape[:-1] == (*batch, 7)
    assert output.reconstructions is None or output.reconstructions.shape == images.shape
    assert output.capsules.dtype == jnp.bfloat16


@pytest.mark.parametrize(("name", "shape"), [("segcaps", (2, 3, 21, 5, 3)), ("unet", (1, 1, 3))])
def test_a_segmenter_takes_other_sizes_than_its_own(name, shape):
    model = outline(name, (8, 8, 3), 7, implementation="plain", dtype=jnp.bfloat16)
    output = nnx.eval_shape(lambda model, x: model(x), model, jnp.ones(shape))
    assert output.probabilities.shape == (*shape[:-1], 7)


@pytest.mark.parametrize("name", ["segcaps", "deep", "matrix"])
def test_setting_the_iterations_is_like_building_with_them(name):
    changed, built = (outline(name, (32, 32, 1), 2, routing_iters=n) for n in (2, 4))
    changed.set_routing_iters(4)
    counts = [
        [x.iters for _, x in nnx.iter_modules(m) if hasattr(x, "iters")] for m in (changed, built)
    ]
    assert counts[0] == counts[1] and 4 in counts[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["efficient", "deep", "matrix"])
def test_a_new_network_is_neither_silent_nor_saturated_and_its_first_layer_learns(name):
    @jax.jit
    def run(images):
        model = RECIPES[name].network((28, 28, 1), 10, rngs=nnx.Rngs(0))

        def loss(model):
            lengths = model(images).lengths
            return spread_loss(lengths, jnp.eye(8, 10)).mean(), lengths

        gradients, lengths = nnx.grad(loss, has_aux=True)(model)
        first = gradients.conv if name == "matrix" else gradients.stem.convs[0]
        pairs = [
            (first.kernel, model.conv.kernel if name == "matrix" else model.stem.convs[0].kernel)
        ]
        pairs += [(gradients.classes.kernel, model.classes.kernel)]
        return lengths, [jnp.linalg.norm(g[...]) * jnp.linalg.norm(w[...]) for g, w in pairs]

    lengths, (first, last) = run(np.float32(tiny.mnist().train.images[:8] / 255))
    assert 0.02 < lengths.mean() < 0.9
    assert 0.02 < first / last < 50


def test_the_class_layer_adds_each_childs_place_to_its_votes():
    layer = MatrixCapsNet((28, 36, 1), 2, hidden_types=1, routing_iters=1, rngs=nnx.Rngs(0)).classes
    on = np.zeros((1, 3, 5, 1), np.float32)
    on[0, 2, 1] = 1
    expected = np.zeros((4, 4))
    expected[:2, 3] = 2.5 / 3, 1.5 / 5
    assert_allclose(layer((jnp.zeros((*on.shape, 16)), on))[0][0, 1], expected.ravel(), atol=1e-5)


def test_dropout_acts_only_with_keys_and_keeps_the_mean():
    model = RECIPES["cnn"].network((4, 4, 1), 3, conv_features=2, dropout=0.5, rngs=nnx.Rngs(0))
    images, keys = jnp.ones((4000, 4, 4, 1)), jax.random.split(jax.random.key(0), 4000)
    plain, dropped = (
        nnx.jit(lambda m, k: m(images, keys=k).logits)(model, k) for k in (None, keys)
    )
    assert np.ptp(plain, axis=0).max() < 1e-6 < dropped.std(0).min()
    assert_allclose(dropped.mean(0), plain[0], atol=4 * dropped.std(0).max() / 4000**0.5)


def test_the_max_pool_keeps_odd_edges_and_sends_the_gradient_to_one_winner():
    x = np.float32([[1, 5, -2], [5, 0, -3], [-4, -1, 7]])[None, ..., None]
    assert_allclose(jax.jit(max_pool)(x)[0, ..., 0], [[5, -2], [-1, 7]])
    gradient = jax.jit(jax.grad(lambda x: max_pool(x).sum()))(x)
    assert_allclose(gradient[0, ..., 0], [[0, 0, 1], [1, 0, 0], [0, 1, 1]])


@pytest.mark.parametrize("transform", ["shift", "affine"])
def test_an_autoencoder_draws_from_the_moved_poses(transform):
    model = TransformingAutoencoder(
        (3, 4, 2), transform=transform, num_capsules=2, rngs=nnx.Rngs(0)
    )
    rng = np.random.default_rng(0)
    image, move = rng.random((3, 4, 2), np.float32), rng.normal(size=model.pose_shape)
    output, expected = jax.device_get(model(image, move)), 0
    for k, pose in enumerate(output.poses):
        moved = pose + move if transform == "shift" else move @ np.vstack([pose, [0, 0, 1]])
        units = 1 / (1 + np.exp(-moved.ravel() @ model.generate.kernel[k]))
        expected += output.presences[k] * units @ model.draw.kernel[k]
    assert_allclose(output.images.ravel(), expected, atol=1e-6)
    with pytest.raises(ValueError, match="moves must be"):
        model(image, np.zeros(3))
