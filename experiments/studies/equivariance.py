"""As a digit shifts or turns, does a capsule keep its length and move its pose?

python -m experiments.studies.equivariance

The squared change of a vector is (|b| - |a|)^2 + 2 |a| |b| (1 - cos). The first term is other
capsules taking over, which is place-coding. The second is poses changing, which is rate-coding.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from flax import nnx
from jax import Array

from caps_jax.data.augmentation import warps
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.models.classifier import Classifier
from experiments import command
from experiments.studies import digits
from experiments.studies.study import ARMS, Settings, Size, Study, open_study

_SIZES = {
    "tiny": Size({"steps": 2}, validation=100, test=100),
    "small": Size({"steps": 860}, validation=1000, test=1000),
    "full": Size({"steps": 20_000}, validation=5000, test=10_000),
}
_BATCH_SIZE = 100
_VECTOR_SIZE = 8  # A CNN has no capsules, so its channels are grouped.
_POSE_SIZE = 16
_RIDGE = 1e-3  # The ridge penalty, as a share of the mean variance.


class Warp(NamedTuple):
    unit: str
    sizes: tuple[int, ...]
    apply: Callable[[np.ndarray, float], np.ndarray]


_WARPS = {
    "shift": Warp("pixels", (1, 2, 3, 4), lambda x, n: warps.warp(x, np.eye(2), np.array([0, n]))),
    "turn": Warp("degrees", (10, 20, 30, 40), lambda x, n: warps.warp(x, warps.linear_map(n))),
}


class Activations(NamedTuple):
    """The true class's score `[N]` and pose `[N, D]`, and each layer's vectors `[N, I, D]`."""

    scores: np.ndarray
    poses: np.ndarray
    layers: dict[str, np.ndarray]


def main(settings: Settings) -> None:
    size = _SIZES[settings.size]
    with open_study("equivariance", settings) as study:
        data = digits.mnist("mnist", size.validation, size.test)
        for name, warp in _WARPS.items():
            amounts = [*(-n for n in warp.sizes[::-1]), 0, *warp.sizes]
            warped = [warp.apply(data.test.images[:1], n) for n in amounts]
            study.examples[name] = np.concatenate(warped)
        for arm, run in study.compare(ARMS, study.network | size.training, data):
            model = run.program.learner.model(run.saved_state(), run.hyper)
            for name in _WARPS:
                _measure(study, arm, name, model, data)


def place_coded_share(before: np.ndarray, after: np.ndarray) -> float:
    """Returns the share of the squared change of vectors `[..., D]` that is in their lengths."""
    of_lengths = np.square(np.linalg.norm(after, axis=-1) - np.linalg.norm(before, axis=-1)).sum()
    return float(of_lengths / max(np.square(after - before).sum(), np.finfo(float).tiny))


def read_out(train: np.ndarray, amounts: np.ndarray, test: np.ndarray, rank: int) -> np.ndarray:
    """Fits a ridge regression with no intercept on `rank` principal axes, and applies it."""
    u, s, axes = np.linalg.svd(train.astype(float), full_matrices=False)
    u, s, axes = u[:, :rank], s[:rank], axes[:rank]
    ridge = _RIDGE * np.square(s).mean() + np.finfo(float).tiny
    return test @ (axes.T @ (s / (s**2 + ridge) * (u.T @ amounts)))


def _measure(study: Study, arm: str, name: str, model: Classifier, data: Dataset) -> None:
    """Adds a model's scores under one of `_WARPS`. The validation digits fit the read-out."""
    warp, train, test = _WARPS[name], data.validation, data.test

    def moved(split: Split, amount: int) -> Activations:
        return _encode(model, Split(warp.apply(split.images, amount), split.labels))

    axis, amounts = f"{name} in {warp.unit}", [sign * n for n in warp.sizes for sign in (-1, 1)]
    still = _encode(model, train).poses
    learnt = np.array([moved(train, n).poses - still for n in amounts])
    before, changes = _encode(model, test), []
    for size in warp.sizes:
        both = moved(test, -size), moved(test, size)
        changes += [after.poses - before.poses for after in both]
        drift = np.mean([abs(after.scores - before.scores) for after in both])
        study.table("Change of the true class's score", axis).add(arm, size, float(drift))
        for layer, vectors in before.layers.items():
            share = np.mean([place_coded_share(vectors, after.layers[layer]) for after in both])
            study.table("Place-coded share", axis).add(f"{arm}, {layer}", size, float(share))
    changed = np.array(changes)
    for column, rank in ((f"{_POSE_SIZE} numbers", _POSE_SIZE), ("all numbers", still.shape[1])):
        r2 = explained(learnt, train.labels, changed, test.labels, np.array(amounts), rank)
        study.table(f"Variance of the {name} that poses explain").add(arm, column, r2)


def explained(
    train: np.ndarray,
    train_labels: np.ndarray,
    test: np.ndarray,
    test_labels: np.ndarray,
    amounts: np.ndarray,
    rank: int,
) -> float:
    """Returns the R^2 of one read-out for each class, from changes of pose `[amounts, N, D]`."""
    errors = []
    for label in np.unique(test_labels):
        x, y = train[:, train_labels == label], test[:, test_labels == label]
        predicted = read_out(np.concatenate(x), amounts.repeat(x.shape[1]), y, rank)
        errors.append(np.ravel(predicted - amounts[:, None]))
    return float(1 - np.square(np.concatenate(errors)).mean() / amounts.var())


def _encode(model: Classifier, split: Split) -> Activations:
    batches = [_forward(model, x) for x in np.split(split.images, split.size // _BATCH_SIZE)]
    true = np.arange(split.size), split.labels
    scores = np.concatenate([lengths for lengths, _ in batches])[true]
    layers = {name: np.concatenate([x[name] for _, x in batches]) for name in batches[0][1]}
    if "class" in layers:
        return Activations(scores, layers["class"][true], layers)
    vectors = {name: _as_vectors(x) for name, x in layers.items()}
    return Activations(scores, layers["hidden"], vectors)


@nnx.jit
def _forward(model: Classifier, images: np.ndarray) -> tuple[Array, dict[str, Array]]:
    """Returns the lengths and each layer's output, in order. JAX would sort a plain dict."""
    x = to_unit_range(images)
    return model(x).lengths, collections.OrderedDict(model.activities(x))


def _as_vectors(features: np.ndarray) -> np.ndarray:
    """Groups the channels into vectors. Zeros fill up the last one, and change no length."""
    missing = -features.shape[-1] % _VECTOR_SIZE
    whole = np.pad(features, [*[(0, 0)] * (features.ndim - 1), (0, missing)])
    return whole.reshape(len(whole), -1, _VECTOR_SIZE)


if __name__ == "__main__":
    command.run(Settings, main)
