"""Line drawings of objects that are made of parts, intact or with the parts shuffled.

All parts have one size, so a shuffled object has the same parts and fills the same places as an
intact one. Only which part is where differs. No two classes have the same set of parts, so telling
the classes apart does not need the arrangement. Points are complex: right + 1j * down.
"""

import functools
import itertools

import numpy as np
from PIL import Image, ImageDraw

from caps_jax.data.dataset import Split

SIDE = 32

_OVERSAMPLING = 4
_OBJECT_RADIUS, _PART_RADIUS, _STROKE = 11.0, 0.27, 1.25  # pixels, a share of that, and pixels
_MOST_TURN, _MOST_SHIFT, _MOST_STRETCH, _JITTER = np.radians(25), 2.0, 0.12, 0.03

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


def draw_objects(count: int, seed: int, shuffled: bool = False) -> Split:
    """Each class in turn. With one seed, intact and shuffled objects have the same poses."""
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
    """The orders in which every place holds another kind of part than it should."""
    orders = sorted(set(itertools.permutations(parts)))
    return [order for order in orders if all(map(str.__ne__, order, parts))]


def _draw(parts: tuple[str, ...], places: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    turn, stretch, right, down = rng.uniform(-1, 1, 4)
    pose = _OBJECT_RADIUS * (1 + _MOST_STRETCH * stretch) * np.exp(1j * _MOST_TURN * turn)
    centre = SIDE / 2 * (1 + 1j) + _MOST_SHIFT * (right + 1j * down)
    places = places + _JITTER * rng.standard_normal((len(places), 2)) @ [1, 1j]
    canvas = Image.new("L", (SIDE * _OVERSAMPLING,) * 2)
    for part, place in zip(parts, places, strict=True):
        points = _OVERSAMPLING * (centre + pose * (place + _PART_RADIUS * _PARTS[part]))
        line = [(z.real, z.imag) for z in points]
        ImageDraw.Draw(canvas).line(line, 255, round(_STROKE * _OVERSAMPLING), "curve")
    return np.asarray(canvas.reduce(_OVERSAMPLING))
