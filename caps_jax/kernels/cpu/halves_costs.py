"""Estimates the seconds that a routing's `ops` take with gradients on a CPU (kernels/halves.py).

The prices are a least-squares fit of the relative error, on 60 layers and one Zen 5 core. They are
only compared with each other. The letters b, p, t, j, d and o are the sizes B, P, T, J, D and O.
"""

from caps_jax.kernels.cpu.lanes import LANES
from caps_jax.kernels.layout import Problem, round_up

_MARGIN = 1.2  # The estimates are rough, so a kernel must seem this much faster than XLA.


def in_lanes(problem: Problem) -> float:
    b, p, t, j, d, o = problem.sizes
    children = round_up(b, LANES) * p * t
    sweep = 2.9e-11 * children * j * d * o + 4.6e-10 * children * d + 2.4e-10 * t * j * d * o
    call = 2.7e-6 + sweep + 1.2e-9 * children * j
    return _calls(problem) * call + sweep


def projected(problem: Problem) -> float:
    b, p, t, j, d, o = problem.sizes
    queries = b * t * j * (1.2e-10 * d * round_up(o, LANES) + 4.1e-9 * round_up(d, LANES))
    children = b * p * t * (6.3e-10 * d + 2.2e-9 * j)
    return _calls(problem) * (5.7e-6 + queries + children + 1.1e-9 * t * j * d * o)


def stored(problem: Problem) -> float:
    """This is XLA on stored votes."""
    sizes = problem.sizes
    b, p, t, _, d, _ = sizes
    votes = sizes.votes * (4.3e-11 * d + 1.1e-9) + 4.9e-10 * b * p * t * d + 1.2e-9 * sizes.weights
    call = 3.4e-6 + 4.0e-10 * sizes.votes + 8.8e-9 * sizes.couplings
    return (votes + _calls(problem) * call) / _MARGIN


def _calls(problem: Problem) -> int:
    """Each iteration takes a weighted sum, and each but the first an agreement."""
    return 2 * problem.iters - 1
