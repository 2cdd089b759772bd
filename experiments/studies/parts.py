"""Do capsules keep the relations between parts that pooling loses?

python -m experiments.studies.parts

Networks learn to name intact objects. Their scores must then tell an intact object from the same
one with its parts shuffled. An AUROC of 50% is chance.

All parts have one size, so a shuffled object has the same parts in the same places as before.
No two classes have the same set of parts, so naming an object does not need their arrangement.
"""

import functools
import itertools

import numpy as np
from PIL import Image, ImageDraw
from scipy.stats import mannwhitneyu

from caps_jax import CapsNetOutput, reconstruction_loss
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.decoding.pixels import to_unit_range
from experiments import command
from experiments.studies.study import ARMS, Settings, open_study

# The numbers of steps, of training objects, and of objects in each other split.
_SIZES = {"tiny": (2, 20, 20), "small": (500, 10_000, 2000), "full": (10_000, 100_000, 10_000)}
SIDE = 32

_OVERSAMPLING = 4
_OBJECT_RADIUS, _STROKE = 11.0, 1.25  # in pixels
_PART_RADIUS = 0.27  # as a share of the object's
_MAX_TURN, _MAX_SHIFT, _MAX_STRETCH, _JITTER = np.radians(25), 2.0, 0.12, 0.03

# A point is a complex number: right + 1j * down.
_CIRCLE = np.exp(1j * np.linspace(0, 2 * np.pi, 25))
_PARTS = {
    "ring": 0.85 * _CIRCLE,
    "bowl": 1.2 * _CIRCLE[:13] - 0.6j,
    "dome": 1.2 * _CIRCLE[12:] + 0.6j,
    "box": 0.8 * np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j, -1 - 1j]),
    "peak": np.array([-1.2 + 0.8j, -0.8j, 1.2 + 0.8j]),
    "sail": np.array([-0.8 + 1j, -0.8 - 1j, 0.9 + 1j, -0.8 + 1j]),
    "bar": np.array([-1j, 1j]),
    "cross": np.array([-1j, 1j, 0, -1.2, 1.2]),
}
OBJECTS = {
    "face": [("ring", -0.5 - 0.55j), ("ring", 0.5 - 0.55j), ("bar", 0), ("bowl", 0.75j)],
    "house": [("peak", -0.75j), ("box", -0.5 - 0.05j), ("box", 0.5 - 0.05j), ("dome", 0.7j)],
    "car": [("dome", -0.7j), ("box", 0), ("ring", -0.65 + 0.45j), ("ring", 0.65 + 0.45j)],
    "person": [("ring", -0.75j), ("cross", 0), ("peak", 0.75j)],
    "boat": [("cross", -0.1 - 0.75j), ("bar", -0.2), ("sail", 0.5 - 0.1j), ("bowl", 0.7j)],
}


def main(settings: Settings) -> None:
    steps, num_train, num_test = _SIZES[settings.size]
    with open_study("parts", settings) as study:
        splits = draw_objects(num_train, 0), draw_objects(num_test, 1), draw_objects(num_test, 2)
        data = Dataset("objects", tuple(OBJECTS), *splits)
        shuffled = draw_objects(num_test, 2, shuffled=True)
        study.examples |= {"intact": data.test.images, "shuffled": shuffled.images}
        for arm, run in study.compare(ARMS, study.network | {"steps": steps}, data):
            state, scores = run.saved_state(), []
            for name, split in (("intact", data.test), ("shuffled", shuffled)):
                output = run.steps.predict(state, run.hyper, split)
                scores.append(_intactness_scores(output, split.images))
                named = np.mean(output.lengths.argmax(1) == split.labels)
                study.table("Named as the object that has its parts").add(arm, name, named)
            for name in scores[0]:
                area = auroc(scores[0][name], scores[1][name])
                study.table("AUROC of intact against shuffled").add(arm, name, area)


def auroc(positive: np.ndarray, negative: np.ndarray) -> float:
    """Returns the chance that a positive outscores a negative. A tie counts as half."""
    return float(mannwhitneyu(positive, negative).statistic) / (len(positive) * len(negative))


def _intactness_scores(output: CapsNetOutput, images: np.ndarray) -> dict[str, np.ndarray]:
    """Returns scores of how intact an image is. They use logits, since probabilities saturate."""
    ranked = np.sort(output.logits, 1)
    scores = {"top score": ranked[:, -1], "lead": ranked[:, -1] - ranked[:, -2]}
    if output.reconstructions is None:
        return scores
    errors = reconstruction_loss(output.reconstructions, to_unit_range(images))
    return scores | {"reconstruction": -np.asarray(errors)}


def draw_objects(count: int, seed: int, shuffled: bool = False) -> Split:
    """Draws each class in turn. With one seed, intact and shuffled objects have the same poses."""
    poses, orders = (np.random.RandomState([seed, n]) for n in range(2))
    labels, images = np.arange(count, dtype=np.int32) % len(OBJECTS), []
    for _, layout in zip(labels, itertools.cycle(OBJECTS.values())):
        parts, places = zip(*layout, strict=True)
        if shuffled:
            parts = shuffles(parts)[orders.randint(len(shuffles(parts)))]
        images.append(_draw(parts, np.array(places), poses))
    return Split(np.array(images)[..., None], labels)


@functools.cache
def shuffles(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Returns the permutations that put a wrong kind of part in every place."""
    orders = sorted(set(itertools.permutations(parts)))
    return [order for order in orders if all(a != b for a, b in zip(order, parts, strict=True))]


def _draw(parts: tuple[str, ...], places: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    turn, stretch, right, down = rng.uniform(-1, 1, 4)
    pose = _OBJECT_RADIUS * (1 + _MAX_STRETCH * stretch) * np.exp(1j * _MAX_TURN * turn)
    centre = SIDE / 2 * (1 + 1j) + _MAX_SHIFT * (right + 1j * down)
    places = places + _JITTER * rng.standard_normal((len(places), 2)) @ [1, 1j]
    canvas = Image.new("L", (SIDE * _OVERSAMPLING,) * 2)
    for part, place in zip(parts, places, strict=True):
        points = _OVERSAMPLING * (centre + pose * (place + _PART_RADIUS * _PARTS[part]))
        line = [(z.real, z.imag) for z in points]
        ImageDraw.Draw(canvas).line(line, 255, round(_STROKE * _OVERSAMPLING), "curve")
    return np.asarray(canvas.reduce(_OVERSAMPLING))


if __name__ == "__main__":
    command.run(Settings, main)
