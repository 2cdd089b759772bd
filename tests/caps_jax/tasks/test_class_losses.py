import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest

from caps_jax import CapsNetOutput
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.planning import plan_run
from caps_jax.training.step import make_task

LENGTHS = jnp.array([[0.7, 0.2, 0.6]])
OUTPUT = CapsNetOutput(capsules=LENGTHS[..., None], lengths=LENGTHS, logits=jnp.log(LENGTHS))


def score(output, images, labels, hyper, loss="margin", progress=1):
    task = make_task(Config(task="classification", loss=loss), ("a", "b", "c"))
    return task.score(output, images, labels, hyper, progress)


@pytest.mark.parametrize(
    ("loss", "labels", "progress", "expected"),
    [
        ("margin", [0], 1, 0.2**2 + 0.5 * (0.1**2 + 0.5**2)),
        ("spread", [0], 0, 0.1**2),
        ("spread", [0], 0.5, 0.05**2 + 0.45**2),
        ("spread", [0], 1, 0.4**2 + 0.8**2),
        ("cross_entropy", [0], 1, -math.log(0.7 / 1.5)),
        ("cross_entropy", [[True, False, True]], 1, -math.log(0.7 / 1.7 / 1.2 * 0.6 / 1.6)),
    ],
)
def test_worked_examples(loss, labels, progress, expected):
    hyper = Hyperparameters.of(Config())
    metrics = score(OUTPUT, None, np.array(labels), hyper, loss, progress)
    assert metrics["loss"][0] == metrics[f"{loss}_loss"][0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ((28, 28, 1), {}, 0.098),  # the paper's 0.0005, times 784 errors of 0.25
        ((60, 40, 3), {}, 0.098),
        ((2, 3, 1), {"reconstruction_weight": 2.0}, 3.0),
    ],
)
def test_the_total_adds_the_weighted_sum_of_squared_pixel_errors(shape, flags, expected):
    output = dataclasses.replace(OUTPUT, reconstructions=jnp.full((1, *shape), 0.75))
    split = Split(np.zeros((2, *shape), np.uint8), np.arange(2))
    data = Dataset("blank", ("a", "b"), split, split, split)
    hyper = Hyperparameters.of(plan_run({"dataset": "blank"} | flags, data).config)
    metrics = score(output, jnp.full((1, *shape), 0.25), np.array([0]), hyper)
    assert metrics["loss"][0] == pytest.approx(0.17 + expected, rel=1e-5)
