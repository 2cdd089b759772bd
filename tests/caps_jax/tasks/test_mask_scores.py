import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, jaccard_score

from caps_jax.tasks import mask_scores


def counts_of(predicted, true, classes):
    pairs = zip(np.uint8(predicted), np.uint8(true), strict=True)
    return np.array([mask_scores.count(x, y, classes) for x, y in pairs])


@given(st.integers(0, 1000), st.booleans())
def test_the_scores_are_scikit_learns(seed, has_background):
    true, predicted = np.random.default_rng(seed).choice(4, (2, 3, 2, 4), p=[0.6, 0.2, 0.1, 0.1])
    true[true == 3], predicted[predicted == 3] = 255, 0
    counts = counts_of(predicted, true, 3)

    def expected(score, y, found, with_background=not has_background):
        y, found = y[y != 255], found[y != 255]
        scored = sorted({*y, *found} - (set() if with_background else {0}))
        return score(y, found, labels=scored, average="macro") if scored else np.nan

    each = mask_scores.per_image(counts, has_background)
    for name, score in {"dice": f1_score, "iou": jaccard_score}.items():
        of_each = [expected(score, *pair) for pair in zip(true, predicted, strict=True)]
        assert each[name] == pytest.approx(of_each, nan_ok=True)
    pooled = mask_scores.point_estimates(counts, has_background)
    assert pooled["pooled_dice"] == pytest.approx(expected(f1_score, true, predicted))
    assert pooled["miou"] == pytest.approx(expected(jaccard_score, true, predicted, True))


def test_finding_nothing_scores_nothing_however_many_masks_are_empty():
    true = np.array([[[1, 0, 0, 0]], *[[[0, 0, 0, 0]]] * 9])
    scores = mask_scores.point_estimates(counts_of(0 * true, true, 2), True)
    assert [scores[x] for x in ("dice", "iou", "pooled_dice")] == [0, 0, 0]


def test_the_baseline_and_an_empty_image():
    true = np.array([[[1, 0, 0, 0]], [[1, 1, 1, 0]], [[0, 0, 0, 0]]])
    details = mask_scores.details(counts_of(true, true, 2), None, ("0", "255"), True)
    assert details["intervals"]["dice"] == [1, 1]
    assert details["classes"]["255"]["examples"] == 2
    expected = {"answer": "255", "dice": (2 / 5 + 6 / 7) / 3, "iou": 1 / 3}
    assert details["baseline"] == pytest.approx(expected | {"pooled_dice": 1 / 2, "miou": 1 / 6})
