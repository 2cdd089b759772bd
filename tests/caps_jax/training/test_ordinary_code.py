"""Models and optimisers in the styles of Flax's and optax's own examples."""

import functools
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax
from tests import shapes, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:Using 'Module.sow:DeprecationWarning"),
]

DATA = shapes.coloured(60, (8, 8))
STEPS = {"steps": 6, "batch_size": 8, "checkpoint_every": 3, "log_every": 1}
CAPSULES = tiny.SETTINGS | {"decoder": "none"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Linear(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs):
        self.layer = nnx.Linear(math.prod(image_shape), num_classes, rngs=rngs)

    def __call__(self, x):
        return self.layer(x.reshape(x.shape[0], -1))


class Constant(Linear):
    def __init__(self, image_shape, num_classes, *, rngs):
        super().__init__(image_shape, num_classes, rngs=rngs)
        self.mean, self.spread = jnp.array([[[[0.45]]]]), np.full((1, 1, 1, 3), 0.2, np.float32)

    def __call__(self, x):
        return super().__call__((x - self.mean) / self.spread)


class Closure(Linear):
    def __init__(self, image_shape, num_classes, *, rngs):
        super().__init__(image_shape, num_classes, rngs=rngs)
        mean = jnp.full((1, 1, 1, 3), 0.45)
        self.centre = lambda x: x - mean

    def __call__(self, x):
        return super().__call__(self.centre(x))


class Masked(Linear):
    def __init__(self, image_shape, num_classes, *, rngs, blank=math.nan, limit=math.inf):
        super().__init__(image_shape, num_classes, rngs=rngs)
        self.mask = nnx.Variable(jnp.array([[[[0, -jnp.inf, 0]]]]))
        self.nothing = nnx.Param(jnp.zeros((0, 3)))

    def __call__(self, x):
        return super().__call__(nnx.softmax(x + self.mask[...]))


class Tutorial(nnx.Module):
    """Its dropout has no keys of its own."""

    def __init__(self, image_shape, num_classes, *, rngs):
        self.conv = nnx.Conv(image_shape[2], 4, (3, 3), rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5)
        self.pool = functools.partial(nnx.avg_pool, window_shape=(4, 4), strides=(4, 4))
        self.linear = nnx.Linear(16, num_classes, rngs=rngs)

    def __call__(self, x, rngs=None):
        x = self.pool(nnx.relu(self.norm(self.dropout(self.conv(x), rngs=rngs))))
        return self.linear(x.reshape(x.shape[0], -1))


class Containers(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs):
        self.heads = nnx.Dict({x: Linear(image_shape, 4, rngs=rngs) for x in "ab"})
        self.blocks = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.last = nnx.Sequential(nnx.LayerNorm(4, rngs=rngs), Linear([4], num_classes, rngs=rngs))

    def __call__(self, images):
        x = sum(head(images) for head in self.heads.values())
        for block in self.blocks:
            x = x + nnx.gelu(block(x))
        self.sow(caps_jax.AuxLoss, "size", 0.01 * jnp.square(x))
        self.sow(nnx.Intermediate, "features", x)
        return self.last(x)


class Attention(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def blocks(rngs):
            return nnx.MultiHeadAttention(2, 24, decode=False, dropout_rate=0.1, rngs=rngs)

        self.blocks, self.head = blocks(rngs), nnx.Linear(24, num_classes, rngs=rngs)

    def __call__(self, x):
        through = nnx.scan(lambda x, block: x + block(x), out_axes=nnx.Carry)
        return self.head(through(x.reshape(x.shape[0], 8, 24), self.blocks).mean(1))


class Counting(Linear):
    def __init__(self, image_shape, num_classes, *, rngs):
        super().__init__(image_shape, num_classes, rngs=rngs)
        self.calls = nnx.Variable(jnp.uint32(0))

    def __call__(self, x, *, train):
        self.calls[...] += jnp.uint32(train)
        return super().__call__(x)


def resumes(**settings):
    """Trains, trains the second half again, and returns the run."""
    run = caps_jax.fit(DATA, **STEPS | settings)
    whole = tiny.weights(run.path, trust_code=True)
    (run.path / "result.json").unlink()
    shutil.rmtree(run.path / "checkpoints/6")
    assert caps_jax.fit(DATA, **STEPS | settings).path == run.path
    assert_array_equal(tiny.weights(run.path, trust_code=True), whole)
    return run


@pytest.mark.parametrize(
    "model", [Constant, Closure, Masked, Tutorial, Containers, Attention, Counting]
)
def test_a_model_trains_resumes_and_gives_copies_of_an_image_one_answer(model):
    run = resumes(model=model)
    scores = run.model.predict(DATA[0][[0] * 4]).lengths
    assert_allclose(scores, scores[[0] * 4], atol=1e-6)
    again = caps_jax.evaluate(run.path, DATA, trust_code=True)
    assert again["test_loss"] == pytest.approx(run.result["test_loss"], rel=1e-4)
    if model is Counting:
        assert run.model.network.module.calls[...] == 6


@pytest.mark.parametrize("role", ["model", "stem", "routing"])
@pytest.mark.parametrize(
    ("argument", "in_training"), [("train", True), ("training", True), ("deterministic", False)]
)
def test_an_argument_for_the_mode_is_given_its_value(role, argument, in_training):
    """The part is right only in the mode in which the test should run."""
    sizes = {"model": "shape, classes", "stem": "shape", "routing": "i, j, d, o"}[role]
    inputs = "x, iters" if role == "routing" else "x"
    output = {"model": "x.mean((1, 2))", "stem": "x", "routing": "squash(x.sum(1))"}[role]
    code = f"""
class Part(nnx.Module):
    def __init__(self, {sizes}, *, rngs):
        self.weight = nnx.Param(jnp.ones(()))

    def __call__(self, {inputs}, {argument}={in_training}):
        is_training = {argument} == {in_training}
        self.sow(AuxLoss, "is_training", float(is_training))
        return self.weight[...] * {output} * (0 if is_training else 1)
"""
    exec(
        code,
        scope := {"nnx": nnx, "jnp": jnp, "AuxLoss": caps_jax.AuxLoss, "squash": caps_jax.squash},
    )
    run = caps_jax.fit(DATA, **{role: scope["Part"]} | (STEPS if role == "model" else CAPSULES))
    assert tiny.metrics(run.path)[0]["is_training"] == 1
    assert np.ptp(run.model.predict(DATA[0][:3]).lengths, axis=0).min() > 0


def sum_of_logits(output, targets):
    """Each bias has a gradient of 1."""
    return output.logits.sum(-1)


def bias(run):
    return float(run.model.network.module.layer.bias[0])


def test_the_rate_that_is_logged_is_applied_when_gradients_are_accumulated():
    run = resumes(
        model=Linear, loss=sum_of_logits, optimizer=lambda x: optax.MultiSteps(optax.sgd(x), 2)
    )
    rates = [x["learning_rate"] for x in tiny.metrics(run.path) if "learning_rate" in x]
    assert bias(run) == pytest.approx(-sum(rates[1::2]), rel=1e-5)


def test_a_schedule_free_optimiser_saves_the_weights_that_are_to_be_evaluated():
    flags = {"learning_rate": 0.1, "schedule": "constant", "warmup": 0.0, "model": Linear}
    run = resumes(**flags, loss=sum_of_logits, optimizer=optax.contrib.schedule_free_adamw)
    tx, weights = optax.contrib.schedule_free_adamw(0.1), jnp.zeros(1)
    state = tx.init(weights)
    for _ in range(6):
        updates, state = tx.update(jnp.ones(1), state, weights)
        weights += updates
    expected = optax.contrib.schedule_free_eval_params(state, weights).item()
    assert bias(run) == pytest.approx(expected, rel=1e-4) != weights.item()


def by_kind(rate):
    def kinds(params):
        return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "other", params)

    return optax.partition({"matrix": optax.adamw(rate), "other": optax.set_to_zero()}, kinds)


def with_odd_state(rate):
    odd = optax.GradientTransformation(
        lambda _: (jnp.array(jnp.inf), jnp.zeros((0, 2))), lambda x, state, _=None: (x, state)
    )
    return optax.chain(odd, optax.adam(rate))


OPTIMIZERS = {
    "injected": lambda rate: optax.inject_hyperparams(optax.adam)(rate),
    "guarded": lambda rate: optax.apply_if_finite(optax.adam(rate), 3),
    "by kind": by_kind,
    "infinite and empty state": with_odd_state,
    "prodigy": optax.contrib.prodigy,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_trains_and_resumes(name):
    run = resumes(model=Linear, optimizer=OPTIMIZERS[name])
    before = tiny.weights(run.path, checkpoint=3, trust_code=True)
    assert (tiny.weights(run.path, trust_code=True) != before).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "optax:lbfgs"}, "choose one that needs no loss"),
        (
            {"optimizer": lambda x: optax.chain(optax.adam(x), optax.contrib.reduce_on_plateau())},
            "choose one that needs no loss",
        ),
        ({"optimizer": lambda x: optax.lookahead(optax.adam(x), 5, 0.5)}, "uses lookahead"),
        ({"optimizer": lambda x: optax.contrib.sam(optax.sgd(x), optax.sgd(0.1))}, "uses sam"),
        ({"optimizer": optax.contrib.schedule_free_sgd, "average": 0.5}, "is schedule-free"),
    ],
)
def test_an_optimiser_that_would_be_wrong_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        caps_jax.fit(DATA, model=Linear, **STEPS | settings)
    assert not [*tmp_path.glob("runs/*")]


class HiddenLayer(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs):
        layer = Linear(image_shape, num_classes, rngs=rngs)
        self.bias, self.function = nnx.Param(jnp.zeros(())), lambda x: layer(x)

    def __call__(self, x):
        return self.function(x) + self.bias[...]


def test_a_layer_that_only_a_closure_holds_is_refused():
    with pytest.raises(ValueError, match="make that an attribute"):
        caps_jax.fit(DATA, model=HiddenLayer, **STEPS)


def test_a_routing_function_may_draw_numbers():
    def noisy(votes, iters, rngs, train):
        return caps_jax.squash(votes.sum(1) + train * rngs.normal(votes[:, 0].shape))

    resumes(routing=noisy, **CAPSULES)
