"""The arithmetic of the studies, on numbers that are worked out on paper."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from caps_jax import CapsNetOutput
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.step import make_task
from experiments.studies import digits, equivariance, low_data, parts
from experiments.studies.multimnist import Overlapping
from experiments.studies.report import Table

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=9).map(np.array)
OVERLAPPING = make_task(Config(), tuple("abc"), cls=Overlapping)


@given(SCORES, SCORES)
def test_auroc_counts_pairs(positive, negative):
    wins = (np.sign(positive[:, None] - negative[None]) + 1) / 2
    assert_allclose(parts.auroc(positive, negative), wins.mean())


def test_place_coding_is_a_change_of_lengths():
    before = np.array([[1.0, 0], [0, 0]])
    taken_over, turned = np.array([[0, 0], [1.0, 0]]), np.array([[0, 1.0], [0, 0]])
    shares = [equivariance.place_coded_share(before, x) for x in (taken_over, turned, 2 * turned)]
    assert_allclose(shares, [1, 0, 1 / 5])


def test_a_read_out_finds_a_linear_code_of_each_class_and_none_in_noise():
    rng, amounts, labels = np.random.default_rng(0), np.array([-2, -1, 1, 2.0]), np.arange(400) % 2
    code = amounts[:, None, None] * np.array([[1, 0, 2.0], [-1, 0, -2]])[labels][None]
    noise = rng.standard_normal((2, *code.shape))
    for signal, expected in ((100 * code, 1), (0 * code, 0)):
        known, asked = signal[None] + noise
        explained = equivariance.explained(known, labels, asked, labels, amounts, 3)
        assert_allclose(explained, expected, atol=0.02)


def test_the_two_best_classes_are_the_answer():
    lengths = jnp.array([[0.4, 0.3, 0.1], [0.9, 0.6, 0.7]])
    output = CapsNetOutput(capsules=lengths[..., None], lengths=lengths, logits=lengths)
    hyper, targets = Hyperparameters.of(Config()), np.array([[1, 1, 0]] * 2)
    pairs = Split(np.zeros((2, 9, 9, 1), np.uint8), targets)
    metrics, _ = OVERLAPPING.evaluate(lambda _: output, hyper, pairs)
    assert (metrics["accuracy"].tolist(), metrics["digit_accuracy"].tolist()) == ([1, 0], [1, 0.5])


def test_pairs_show_each_class_as_often_as_the_plateaus_assume():
    classes = np.eye(3, dtype=np.uint8)[np.resize([0] * 6 + [1] * 3 + [2], 3000)]
    single = Split(np.zeros((3000, 9, 9, 1), np.uint8), classes)
    shares = OVERLAPPING.class_frequencies(Dataset("x", ("",) * 3, *[single] * 3))
    assert_allclose(shares, digits.fixed_pairs(single)[0].labels.mean(0), atol=0.02)


def test_few_examples_of_each_class():
    split = Split(np.arange(7), np.array([1, 1, 1, 0, 1, 0, 0]))
    assert low_data.first_of_each_class(split, 2).images.tolist() == [0, 1, 3, 5]


def test_a_table_gives_means_and_sample_deviations():
    table = Table("Error")
    for row, column, x in [("a", "x", 0.01), ("a", "x", 0.03), ("b", "y", 0.5)]:
        table.add(row, column, x)
    assert table.as_markdown().splitlines()[2:] == [
        "| a         | 2.00 ± 1.41 | -     |",
        "| b         | -           | 50.00 |",
    ]
