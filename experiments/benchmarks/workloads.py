"""The problems that can be timed."""

import dataclasses

from experiments.command import Rule


@dataclasses.dataclass(frozen=True)
class Layer:
    """A routing layer. The sizes default to the paper's."""

    batch_size: int = 128
    routing_iters: int = 3
    children: int = 1152
    types: int = 1152
    in_dim: int = 8
    parents: int = 10
    out_dim: int = 16

    def __str__(self) -> str:
        shared = f" in {self.types} types" if self.types < self.children else ""
        return f"routing {self.children:,}x{self.in_dim}{shared} -> {self.parents}x{self.out_dim}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of u, w and v."""
        return [
            (self.batch_size, self.children, self.in_dim),
            (self.types, self.parents, self.in_dim, self.out_dim),
            (self.batch_size, self.parents, self.out_dim),
        ]

    @property
    def votes(self) -> int:
        return self.batch_size * self.children * self.parents * self.out_dim

    def least_flops(self, gradients: bool) -> int:
        """The votes once, a sum for each iteration, and an agreement between each two.

        Each product has two more in its gradient. The softmax is not counted.
        """
        return 2 * self.votes * (self.in_dim + 2 * self.routing_iters - 1) * (3 if gradients else 1)


@dataclasses.dataclass(frozen=True)
class Network:
    """The paper's network on MNIST."""

    training: bool
    batch_size: int = 128
    routing_iters: int = 3

    def __str__(self) -> str:
        return "training step, with decoder and Adam" if self.training else "images to lengths"


Workload = Layer | Network

WORKLOADS: dict[str, Workload] = {
    "paper": Layer(),
    "batch1": Layer(batch_size=1),
    "batch16": Layer(batch_size=16),
    "batch1280": Layer(batch_size=1280),
    "children": Layer(children=18_432, types=18_432),
    "parents": Layer(parents=100),
    "odd": Layer(children=1000, types=1000, in_dim=6, parents=7, out_dim=12),
    "shared": Layer(types=32),
    # A 3x3 window of 12 types, at 6x6 places in each of 128 images.
    "conv": Layer(batch_size=4608, children=108, types=108, parents=16, out_dim=8),
    **{f"iters{n}": Layer(routing_iters=n) for n in (1, 2, 4, 5)},
    "step": Network(training=True),
    "inference": Network(training=False),
}

NAMES = Rule(
    f"all, or names between commas: {', '.join(WORKLOADS)}",
    lambda x: x == "all" or all(name.strip() in WORKLOADS for name in x.split(",")),
)


def select(names: str) -> dict[str, Workload]:
    """The workloads of a flag that obeys NAMES."""
    chosen = WORKLOADS if names == "all" else [name.strip() for name in names.split(",")]
    return {name: WORKLOADS[name] for name in chosen}
