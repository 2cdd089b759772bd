import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, jaccard_score

from caps_jax.tasks import mask_scores


def counts_of(predicted, true, classes):
    return np.asarray(
        mask_scores.count(predicted, np.float32(true[..., None] == np.arange(classes)))
    )


@given(st.integers(0, 1000), st.booleans())
def test_the_scores_are_scikit_learns(seed, has_background):
    true, predicted = np.random.default_rng(seed).choice(4, (2, 3, 2, 4), p=[0.6, 0.2, 0.1, 0.1])
    true[true == 3], predicted[predicted == 3] = 255, 0
    each = mask_scores.per_image(counts_of(predicted, true, 3), "012" if has_background else "123")
    for n, (y, found) in enumerate(zip(true, predicted, strict=True)):
        y, found = y[y != 255], found[y != 255]
        scored = sorted({*y, *found} - ({0} if has_background else set()))
        for name, score in {"dice": f1_score, "iou": jaccard_score}.items():
            expected = score(y, found, labels=scored, average="macro") if scored else 1
            assert each[name][n] == pytest.approx(expected)


def test_the_baseline_and_an_empty_image():
    true = np.array([[[1, 0, 0, 0]], [[1, 1, 1, 0]], [[0, 0, 0, 0]]])
    details = mask_scores.details(counts_of(true, true, 2), None, ("0", "255"))
    assert details["intervals"]["dice"] == [1, 1]
    assert details["classes"]["255"]["examples"] == 2
    expected = {"answer": "255", "dice": (2 / 5 + 6 / 7) / 3, "iou": 1 / 3}
    assert details["baseline"] == pytest.approx(expected)
