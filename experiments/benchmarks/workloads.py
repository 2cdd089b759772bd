"""The layers and networks that the benchmark can time, by name."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from caps_jax.racing.layer import Layer
from caps_jax.support.errors import RunError
from caps_jax.support.settings import ITERATIONS, Constraint

_RANDOM_LAYERS = 30
# A random layer that exceeds either limit is drawn again, so that the baselines take seconds.
_MAX_VALUES, _MAX_PRODUCTS = 2**25, 2**32


@dataclasses.dataclass(frozen=True)
class Network:
    """One of the runner's networks, with its default settings for digits or for photos."""

    training: bool
    batch_size: int = 128
    routing_iters: int = 3
    model: str = "capsnet"
    photos: bool = False
    settings: tuple[tuple[str, Any], ...] = ()  # With any settings, PyTorch is left out.

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"settings": dict(self.settings)}

    def __str__(self) -> str:
        work = "training step, with any decoder and Adam" if self.training else "images to lengths"
        flags = "".join(f" --{name}={x}" for name, x in self.settings if name != "model")
        return f"{self.model}{flags} on {'64x64 photos' if self.photos else 'MNIST'}, {work}"


Workload = Layer | Network


def random_layer(seed: int) -> Layer:
    """Draws each size log-uniformly, and T from the divisors of the children."""
    rng = np.random.default_rng(seed)
    while True:
        ranges = (1, 512), (8, 4096), (4, 1024), (2, 100), (4, 64)
        rows, children, in_dim, parents, out_dim = (
            round(math.exp(rng.uniform(*np.log(ends)))) for ends in ranges
        )
        types = int(rng.choice([n for n in range(1, children + 1) if children % n == 0]))
        layer = Layer(rows, int(rng.integers(1, 6)), children, types, in_dim, parents, out_dim)
        votes = layer.sizes.votes
        largest = max(votes, *map(math.prod, layer.shapes))
        if largest <= _MAX_VALUES and votes * in_dim <= _MAX_PRODUCTS:
            return layer


_SEQUENCES = {
    "sequence32": Layer(64, children=500, types=1, in_dim=32),
    "sequence64": Layer(256, children=50, types=1, in_dim=64, parents=4, out_dim=64),
    "sequence256": Layer(64, children=128, types=1, in_dim=256),
    "sequence768": Layer(32, children=128, types=1, in_dim=768, parents=8, out_dim=32),
}
_NAMED: dict[str, Workload] = {
    "paper": Layer(),
    "batch1": Layer(batch_size=1),
    "batch16": Layer(batch_size=16),
    "batch1280": Layer(batch_size=1280),
    "children": Layer(children=18_432, types=18_432),
    "parents": Layer(parents=100),
    "odd": Layer(children=1000, types=1000, in_dim=6, parents=7, out_dim=12),
    # A 3x3 window of 12 types, at 6x6 places in each of 128 images.
    "conv": Layer(batch_size=4608, children=108, types=108, parents=16, out_dim=8),
    **{f"iters{n}": Layer(routing_iters=n) for n in (1, 2, 4, 5)},
    "shared": Layer(types=32),
    "photo": Layer(64, children=1024, types=16, parents=5),
    **_SEQUENCES,
    "step": Network(training=True),
    "inference": Network(training=False),
    "efficient_step": Network(training=True, batch_size=32, model="efficient"),
    "photo_step": Network(training=True, batch_size=64, photos=True),
}
_RANDOM = {f"random{n}": random_layer(n) for n in range(_RANDOM_LAYERS)}
WORKLOADS: dict[str, Workload] = _NAMED | _RANDOM
_GROUPS = {"all": [*WORKLOADS], "sequences": [*_SEQUENCES], "random": [*_RANDOM]}

NAMES = Constraint(
    f"names between commas: {', '.join([*_GROUPS, *_NAMED])}, "
    f"or random0 to random{_RANDOM_LAYERS - 1}",
    lambda x: all(name.strip() in (*_GROUPS, *WORKLOADS) for name in x.split(",")),
)

_LAYER = re.compile(r"([1-9]\d*)x([1-9]\d*):([1-9]\d*)x([1-9]\d*)", re.IGNORECASE)
LAYER = Constraint("IxD:JxO, as in 128x768:8x32", lambda x: bool(_LAYER.fullmatch(x)))

_SCAN = re.compile(r"(batch_size|routing_iters|children|parents)=[1-9]\d*(,[1-9]\d*)+")
SCAN = Constraint(
    "batch_size, routing_iters, children or parents with two or more values, as in batch_size=1,16",
    lambda x: bool(_SCAN.fullmatch(x.replace(" ", ""))),
)


def select(names: str) -> dict[str, Workload]:
    """Returns the workloads that a flag names. The flag must satisfy `NAMES`."""
    given = [name.strip() for name in names.split(",")]
    return {name: WORKLOADS[name] for x in given for name in _GROUPS.get(x, [x])}


def parse_layer(text: str, types: int | None) -> Layer:
    """Parses a flag that satisfies `LAYER`. By default each child has its own matrices."""
    children, in_dim, parents, out_dim = map(int, re.findall(r"\d+", text))
    if children % (types := types or children):
        raise RunError(f"--types must divide the {children:,} children, got {types:,}")
    return Layer(children=children, types=types, in_dim=in_dim, parents=parents, out_dim=out_dim)


def parse_scan(text: str) -> tuple[str, list[int]]:
    """Returns the name and the rising values of a flag that satisfies `SCAN`."""
    name, _, values = text.replace(" ", "").partition("=")
    return name, sorted({*map(int, values.split(","))})


def with_size(workload: Workload, name: str, value: int) -> Workload:
    """Changes one size. If each child has its own matrices, that stays so."""
    changes: dict[str, Any] = {name: value}
    if not hasattr(workload, name):
        raise RunError(f"--scan={name} is for layers, and not for whole networks")
    if name == "routing_iters" and not ITERATIONS.holds(value):
        raise RunError(f"--scan: routing_iters must be {ITERATIONS.wording}, got {value:,}")
    if name == "children" and isinstance(workload, Layer):
        if workload.types == workload.children:
            changes["types"] = value
        elif value % workload.types:
            raise RunError(f"--scan: the {workload.types:,} types must divide {value:,} children")
    return dataclasses.replace(workload, **changes)
