import math

import jax.numpy as jnp
import numpy as np
import pytest

from caps_jax import CapsNetOutput
from experiments.training.config import Config
from experiments.training.scoring import Hyperparameters, score

LENGTHS = jnp.array([[0.7, 0.2, 0.6]])
OUTPUT = CapsNetOutput(capsules=LENGTHS[..., None], lengths=LENGTHS, logits=jnp.log(LENGTHS))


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
    hyper = Hyperparameters.of(Config(), (28, 28, 1))
    metrics = score(OUTPUT, None, np.array(labels), hyper, loss, progress)
    assert metrics["loss"][0] == metrics[f"{loss}_loss"][0] == pytest.approx(expected, rel=1e-5)
