"""The scores are scikit-learn's, and their intervals cover what they should."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.utils.class_weight import compute_sample_weight

from caps_jax.tasks import class_scores
from caps_jax.tasks.classification import balancing_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def made(seed, classes=3, count=60):
    """Lengths with many ties, and uneven labels among which each class is."""
    rng = np.random.default_rng(seed)
    labels = np.r_[:classes, np.minimum(rng.geometric(0.5, count) - 1, classes - 1)]
    noise = rng.random((len(labels), classes))
    return np.float32((0.3 * np.eye(classes)[labels] + 0.7 * noise).round(1)), labels, rng


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.integers(2, 6), st.booleans())
def test_each_is_scikit_learns(seed, classes, is_weighted):
    lengths, labels, rng = made(seed, classes)
    weights = rng.integers(1, 1 + 3**is_weighted, len(labels)).astype(float)
    ours = {k: x[0] for k, x in class_scores.weighted(lengths, labels, weights[:, None]).items()}
    pair, hot, weighing = (
        (labels, lengths.argmax(1)),
        np.eye(classes)[labels],
        {"sample_weight": weights},
    )
    each = metrics.precision_recall_fscore_support(*pair, zero_division=np.nan, **weighing)
    shares = np.float64(lengths) / np.float64(lengths).sum(1, keepdims=True)
    theirs = {
        "accuracy": metrics.accuracy_score(*pair, **weighing),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair, **weighing),
        "macro_f1": metrics.f1_score(*pair, average="macro", **weighing),
        "auroc": metrics.roc_auc_score(hot, shares, **weighing),
        "class_auroc": metrics.roc_auc_score(hot, shares, average=None, **weighing),
        **dict(zip(("class_precision", "class_recall", "class_f1"), each, strict=False)),
    }
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert_allclose(ours[name], value, rtol=1e-12, err_msg=name)


def test_a_class_that_the_split_lacks():
    lengths, labels, _ = made(0, 4)
    lengths, labels = lengths[labels < 3], labels[labels < 3]
    ours, pair = class_scores.point_estimates(lengths, labels), (labels, lengths.argmax(1))
    assert ours["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert ours["auroc"] == pytest.approx(ours["class_auroc"][:3].mean())
    last = class_scores.details(lengths, labels, None, "abcd")["classes"]["d"]
    assert (last["examples"], last["recall"], last["auroc"]) == (0, None, None)


def test_several_labels():
    lengths, _, rng = made(1)
    labels = np.uint8(lengths + rng.normal(0, 0.3, lengths.shape) > 0.5)
    ours, answers = class_scores.point_estimates(lengths, labels), lengths > 0.5
    assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(labels, answers))
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(labels, answers, average="macro"))
    assert ours["auroc"] == pytest.approx(metrics.roc_auc_score(labels, lengths))
    each = [*map(metrics.balanced_accuracy_score, labels.T, answers.T)]
    assert ours["balanced_accuracy"] == pytest.approx(np.mean(each))


def test_the_baseline_and_the_weights_are_scikit_learns():
    lengths, labels, _ = made(2)
    answers = DummyClassifier().fit(lengths, labels).predict(lengths)
    assert class_scores.details(lengths, labels, None, "abc")["baseline"] == {
        "answer": "abc"[answers[0]],
        "accuracy": pytest.approx(metrics.accuracy_score(labels, answers)),
        "balanced_accuracy": pytest.approx(1 / 3),
        "macro_f1": pytest.approx(metrics.f1_score(labels, answers, average="macro")),
        "auroc": 0.5,
    }
    ours = balancing_weights(labels, np.bincount(labels))
    assert_allclose(ours, compute_sample_weight("balanced", labels), rtol=1e-6)


def test_the_intervals_are_scipys_and_copies_in_a_group_do_not_narrow_them():
    lengths, labels, _ = made(3, count=300)
    ends = class_scores.details(lengths, labels, None, "abc")["intervals"]
    pair, options = (labels, lengths.argmax(1)), {"method": "percentile", "random_state": 0}
    theirs = stats.bootstrap(
        pair, metrics.balanced_accuracy_score, paired=True, n_resamples=500, **options
    )
    assert_allclose(ends["balanced_accuracy"], theirs.confidence_interval, atol=0.015)
    rows = np.repeat(np.arange(len(labels)), 6)
    copied = class_scores.details(lengths[rows], labels[rows], rows, "abc")
    assert copied["groups"] == 303
    assert_allclose(copied["intervals"]["macro_f1"], ends["macro_f1"])
    assert_allclose(copied["intervals"]["balanced_accuracy"], ends["balanced_accuracy"], atol=0.005)


def test_a_perfect_accuracy_on_few_images_is_still_in_doubt():
    labels = np.arange(20) % 2
    found = class_scores.details(np.eye(2)[labels], labels, None, "ab")
    assert_allclose(
        found["intervals"]["accuracy"],
        stats.binomtest(20, 20).proportion_ci(method="wilson"),
        rtol=1e-6,
    )
    assert found["classes"]["a"]["intervals"]["recall"][0] < 0.75
    assert_allclose(found["intervals"]["balanced_accuracy"], found["intervals"]["accuracy"])
    grouped = class_scores.details(np.eye(2)[labels], labels, labels * np.arange(20), "ab")[
        "classes"
    ]
    assert grouped["a"]["intervals"]["f1"] == [None, None] != grouped["b"]["intervals"]["f1"]


@given(st.integers(0, 1000), st.booleans())
def test_the_curves_are_scikit_learns(seed, multi_label):
    rng = np.random.default_rng(seed)
    lengths, truth = rng.integers(1, 5, (20, 3)) / 4, np.eye(3, dtype=int)[np.arange(20) % 3]
    ranked = lengths if multi_label else lengths / lengths.sum(1, keepdims=True)
    curves = class_scores.threshold_curves(lengths, truth if multi_label else truth.argmax(1))
    assert [*curves] == [0, 1, 2]
    for curve, y, x in zip(curves.values(), truth.T, ranked.T, strict=True):
        false_alarms, recall, _ = metrics.roc_curve(y, x, drop_intermediate=False)
        np.testing.assert_allclose(curve[:2], [false_alarms, recall])
        assert curve.auroc == pytest.approx(metrics.roc_auc_score(y, x))
        assert curve.average_precision == pytest.approx(metrics.average_precision_score(y, x))
