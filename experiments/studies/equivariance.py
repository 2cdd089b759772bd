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

from caps_jax.data import warps
from caps_jax.data.dataset import Split
from caps_jax.models.classifier import Classifier
from caps_jax.models.pixels import to_unit_range
from caps_jax.training.run import Run
from experiments import command
from experiments.studies import tuning
from experiments.studies.data import digits
from experiments.studies.study import ARMS, Settings, Study, conducted

# Steps, validation digits, and test digits.
_SIZES = {"tiny": (2, 100, 100), "small": (860, 1000, 1000), "full": (20_000, 5000, 10_000)}
_BATCH = 100
_CHANNELS_IN_A_VECTOR = 8  # A CNN has no capsules, so its channels are grouped.
_POSE_SIZE = 16
_RIDGE = 1e-3  # of the mean variance


class Move(NamedTuple):
    unit: str
    sizes: tuple[int, ...]
    apply: Callable[[np.ndarray, float], np.ndarray]


_MOVES = {
    "shift": Move("pixels", (1, 2, 3, 4), lambda x, n: warps.warp(x, np.eye(2), np.array([0, n]))),
    "turn": Move("degrees", (10, 20, 30, 40), lambda x, n: warps.warp(x, warps.linear_map(n))),
}


class Seen(NamedTuple):
    """The true class's score `[N]` and pose `[N, D]`, and each layer's vectors `[N, I, D]`."""

    scores: np.ndarray
    poses: np.ndarray
    layers: dict[str, np.ndarray]


def main(settings: Settings) -> None:
    steps, *scored = _SIZES[settings.size]
    with conducted("equivariance", settings) as study:
        data = digits.mnist("mnist", *scored)
        for name, move in _MOVES.items():
            amounts = [*(-n for n in move.sizes[::-1]), 0, *move.sizes]
            study.examples[name] = np.concatenate(
                [move.apply(data.test.images[:1], n) for n in amounts]
            )
        for arm, run in study.compare(ARMS, study.network | {"steps": steps}, data):
            look = _looker(run)
            for name, move in _MOVES.items():
                _measure(study, arm, name, move, look, data.validation, data.test)


def place_coded_share(before: np.ndarray, after: np.ndarray) -> float:
    """Of the squared change of vectors `[..., D]`, the share that is a change of their lengths."""
    of_lengths = np.square(np.linalg.norm(after, axis=-1) - np.linalg.norm(before, axis=-1)).sum()
    return float(of_lengths / max(np.square(after - before).sum(), np.finfo(float).tiny))


def read_out(known: np.ndarray, amounts: np.ndarray, asked: np.ndarray, most: int) -> np.ndarray:
    """Ridge regression, with no intercept, on the `most` first principal axes of `known [N, D]`."""
    u, s, axes = np.linalg.svd(known.astype(float), full_matrices=False)
    u, s, axes = u[:, :most], s[:most], axes[:most]
    ridge = _RIDGE * np.square(s).mean() + np.finfo(float).tiny
    return asked @ (axes.T @ (s / (s**2 + ridge) * (u.T @ amounts)))


def _measure(
    study: Study,
    arm: str,
    name: str,
    move: Move,
    look: Callable[[Split], Seen],
    known: Split,
    asked: Split,
) -> None:
    axis, amounts = f"{name} in {move.unit}", [sign * n for n in move.sizes for sign in (-1, 1)]
    still = look(known).poses
    learnt = [
        look(known._replace(images=move.apply(known.images, n))).poses - still for n in amounts
    ]
    before, changes = look(asked), []
    for size in move.sizes:
        both = [look(asked._replace(images=move.apply(asked.images, n))) for n in (-size, size)]
        changes += [after.poses - before.poses for after in both]
        drift = np.mean([abs(after.scores - before.scores) for after in both])
        study.table("Change of the true class's score", axis).add(arm, size, float(drift))
        for layer, vectors in before.layers.items():
            share = np.mean([place_coded_share(vectors, after.layers[layer]) for after in both])
            study.table("Place-coded share", axis).add(f"{arm}, {layer}", size, float(share))
    pairs = (np.array(learnt), known.labels), (np.array(changes), asked.labels)
    for column, most in ((f"{_POSE_SIZE} numbers", _POSE_SIZE), ("all numbers", still.shape[1])):
        r2 = explained(*pairs[0], *pairs[1], np.array(amounts), most)
        study.table(f"Variance of the {name} that poses explain").add(arm, column, r2)


def explained(
    known: np.ndarray,
    known_labels: np.ndarray,
    asked: np.ndarray,
    asked_labels: np.ndarray,
    amounts: np.ndarray,
    most: int,
) -> float:
    """R^2 of a read-out for each class, from changes of pose `[amounts, N, D]`."""
    errors = []
    for label in np.unique(asked_labels):
        x, y = known[:, known_labels == label], asked[:, asked_labels == label]
        found = read_out(np.concatenate(x), amounts.repeat(x.shape[1]), y, most)
        errors.append(np.ravel(found - amounts[:, None]))
    return float(1 - np.square(np.concatenate(errors)).mean() / amounts.var())


def _looker(run: Run) -> Callable[[Split], Seen]:
    model = run.program.learner.model(tuning.state_of(run), run.hyper)

    def look(split: Split) -> Seen:
        batches = [_inside(model, x) for x in np.split(split.images, split.size // _BATCH)]
        true = np.arange(split.size), split.labels
        scores = np.concatenate([lengths for lengths, _ in batches])[true]
        layers = {name: np.concatenate([x[name] for _, x in batches]) for name in batches[0][1]}
        if "class" in layers:
            return Seen(scores, layers["class"][true], layers)
        return Seen(scores, layers["hidden"], {name: _grouped(x) for name, x in layers.items()})

    return look


@nnx.jit
def _inside(model: Classifier, images: np.ndarray) -> tuple[Array, dict[str, Array]]:
    """Ordered, since JAX sorts the keys of a plain dict."""
    x = to_unit_range(images)
    return model(x).lengths, collections.OrderedDict(model.activities(x))


def _grouped(features: np.ndarray) -> np.ndarray:
    """Zeros fill up the last group, and change no length."""
    missing = -features.shape[-1] % _CHANNELS_IN_A_VECTOR
    whole = np.pad(features, [*[(0, 0)] * (features.ndim - 1), (0, missing)])
    return whole.reshape(len(whole), -1, _CHANNELS_IN_A_VECTOR)


if __name__ == "__main__":
    command.run(Settings, main)
