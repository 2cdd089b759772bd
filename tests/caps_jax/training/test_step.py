import functools

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax import CapsNetOutput
from caps_jax.data.dataset import Split
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.parallel import Feeding, Steps, each_step
from caps_jax.training.step import Learner, make_task
from tests import tiny
from tests.reference import relative_error


def set_up(model=None, **changes):
    config = tiny.config(**changes)
    model = model or jax.jit(lambda: tiny.network(config))()
    learner = Learner.of(model, config, config.steps, make_task(config, tiny.mnist().class_names))
    state = jax.device_get(jax.jit(learner.initial_state)(model))
    return learner, state, Hyperparameters.of(config)


def shard(batch, devices):
    return Split(*(x.reshape(devices, -1, *x.shape[1:]) for x in batch))


def take_steps(learner, state, hyper, batches, devices=4, per_call=1):
    steps = Steps(learner, jax.devices()[:devices], Feeding(per_call))
    steps.compile(state, hyper, batches[0])
    state, hyper, metrics = *steps.group.copy_to_each((state, hyper)), []
    for start in range(0, len(batches), per_call):
        some, count = (batches * 2)[start : start + per_call], min(per_call, len(batches) - start)
        state, rows = steps.train(
            state, hyper, Split(*map(np.stack, zip(*some, strict=True))), count
        )
        metrics += each_step(rows, count)
    return jax.device_get(state), metrics


@pytest.mark.slow
def test_evaluation_counts_every_example_once():
    split, results = tiny.mnist().test.take(slice(103)), []
    cases = [(1, 1, 1), (32, 1, 3), (200, 1, 1), (1, 4, 7), (32, 4, 1), (200, 4, 2)]
    for batch_size, devices, per_call in cases:
        learner, state, hyper = set_up(batch_size=batch_size)
        steps = Steps(learner, jax.devices()[:devices], Feeding(eval_batches=per_call))
        results.append(steps.evaluate(state, hyper, split)[0])
    each, _ = jax.jit(learner.evaluate)(state, hyper, split)
    expected = {name: float(x.mean()) for name, x in each.items()} | {"examples": 103}
    assert [{name: x[name] for name in expected} for x in results] == [
        pytest.approx(expected, rel=1e-5)
    ] * 6


def test_labels_do_not_reach_the_model_in_evaluation():
    learner, state, hyper = set_up()
    steps, split = Steps(learner, jax.devices()), tiny.mnist().test.take(slice(16))
    outputs = [
        steps.predict(state, hyper, x) for x in (split, Split(split.images, split.labels[::-1]))
    ]
    assert len(jax.tree.leaves(outputs[0])) == 4
    jax.tree.map(assert_array_equal, *outputs)


def test_in_training_the_decoder_draws_from_the_true_class():
    learner, state, hyper = set_up()
    batch = Split(tiny.mnist().train.images[:8], np.full(8, 7))
    gradients, _, _ = jax.jit(learner.gradients, static_argnums=3)(state, hyper, batch, None)
    by_class = gradients["decoder"]["layers"][0]["kernel"][...].reshape(10, -1)
    assert np.flatnonzero(by_class.any(1)).tolist() == [7]


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-5), ("default", 1e-3)])
def test_one_and_four_devices_agree(precision, tolerance):
    # These are wide enough for the C++ convolution.
    learner, state, hyper = set_up(precision=precision, conv_features=32, primary_types=8)
    step = jax.pmap(
        lambda *x: learner.gradients(*x, "x"), "x", in_axes=(None, None, 0), out_axes=None
    )
    batch = tiny.mnist().train.take(slice(8))
    one, four = (jax.tree.leaves(step(state, hyper, shard(batch, n))) for n in (1, 4))
    assert all(relative_error(a, b) < tolerance for a, b in zip(four, one, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_several_steps_in_a_call_are_the_same_steps(devices):
    learner, state, hyper = set_up(decoder="none")
    batches = [tiny.mnist().train.take(slice(n, n + 8)) for n in range(0, 40, 8)]
    end, metrics = take_steps(learner, state, hyper, batches, devices, per_call=3)
    for batch, found in zip(batches, metrics, strict=True):
        state, expected = learner.jitted_train(state, hyper, batch, None)
        assert found == pytest.approx(jax.tree.map(float, expected), rel=1e-4)
    assert end.step == 5
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), end.params, state.params)


def test_batch_statistics_are_carried_and_averaged():
    class Normalised(nnx.Module):
        num_classes = 10

        def __init__(self):
            self.norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))

        def stretched(self, images):
            return images

        def __call__(self, images, targets=None, keys=None):
            x = self.norm(images)[:, 14, 9:19]
            return CapsNetOutput(capsules=x, lengths=x[..., 0], logits=x[..., 0])

    learner, state, hyper = set_up(Normalised(), max_shift=0)
    batch = tiny.mnist().train.take(slice(8))
    state, _ = take_steps(learner, state, hyper, [batch])
    assert_allclose(state.variables["norm"]["mean"][...], batch.images.mean() / 255, rtol=1e-5)
    assert_allclose(state.variables["norm"]["var"][...], np.var(batch.images / 255), rtol=1e-5)


@pytest.mark.slow
def test_evaluation_can_take_other_iterations():
    batch, losses = tiny.mnist().test.take(slice(4)), []
    for flags in [{"eval_routing_iters": 1}, {}]:
        learner, state, hyper = set_up(vote_scale=3.0, **flags)
        losses.append(jax.jit(learner.evaluate)(state, hyper, batch)[0]["loss"])
    once = set_up(routing_iters=1)[0]
    assert_allclose(jax.jit(once.evaluate)(state, hyper, batch)[0]["loss"], losses[0], rtol=1e-6)
    assert not np.allclose(*losses, rtol=1e-4)
