"""Signs that a capsule network is not learning: dead capsules, uniform routing and plateaus."""

import collections
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.config.settings import Config
from caps_jax.models.classifier import RoutingTrace
from caps_jax.models.network import Network
from caps_jax.support.errors import RunError

_DEAD_LENGTH = 0.01
_MOST_PROBED, _MOST_VOTES = 32, 2**24
_ITERS_IN_A_VOTE = 16  # The couplings of so many iterations take about the room of the votes.
_WINDOW = 30  # steps; a plateau fills two such windows
_STEPS_BETWEEN_CHECKS = 10
_TOLERANCE = 0.05


def probe_size(model: Network, config: Config) -> int:
    """Returns how many examples to trace, or 0 if none can be. A trace holds all their votes."""
    votes = model.stored_votes()
    votes *= math.ceil((config.eval_routing_iters or config.routing_iters) / _ITERS_IN_A_VOTE)
    return min(max(_MOST_VOTES // votes, 1), _MOST_PROBED) if votes else 0


def diagnostics(trace: RoutingTrace) -> dict[str, float]:
    """Returns the metrics that docs/training.md lists under "When it does not learn"."""
    ((names, values),) = summarize(trace).items()
    found = dict(zip(names, np.asarray(values).tolist(), strict=True))
    lowest = found.pop("lowest")
    if lowest < 0:
        raise RunError(f"the routing gave an activation of {lowest:.3g}: they must be from 0 to 1")
    return found


@jax.jit
def summarize(trace: RoutingTrace) -> dict[tuple[str, ...], Array]:
    """Reduces a trace on its device. It maps the metrics' names to one array of their values.

    A capsule is dead if it is short in every example. A channel is dead if it is constant, which
    also covers a dead ReLU with a batch norm after it. Uniform couplings have an entropy of 1.
    """
    trace = jax.tree.map(jnp.float32, trace)
    layers = trace.activations | {"classes": trace.lengths}
    found = {
        "lowest": jnp.stack([x.min() for x in layers.values()]).min(),
        "primary_length": trace.activations["primary"].mean(),
        "longest_class_length": trace.lengths.max(1).mean(),
        "class_length": trace.lengths.mean(),
        "dead_stem": (jnp.ptp(trace.stem.reshape(-1, trace.stem.shape[-1]), 0) == 0).mean(),
    }
    for name, activations in layers.items():
        found[f"dead_{name}"] = (activations.max(0) < _DEAD_LENGTH).mean()
    if trace.couplings is not None:
        last = trace.couplings[-1]
        entropy = -(last * jnp.log(jnp.where(last > 0, last, 1))).sum(-1).mean()
        found["coupling_entropy"] = entropy / math.log(last.shape[-1])
    if trace.agreement_scale is not None:
        found["agreement_scale"] = trace.agreement_scale
    return {tuple(found): jnp.stack([*found.values()])}


class Plateau(NamedTuple):
    """A level of the loss, and the range in which the class capsules' mean length then lies.

    With three classes two levels coincide, so the length must tell them apart.
    """

    loss: float
    shortest: float
    longest: float
    advice: str


class Plateaus:
    """Watches the margin loss for the levels at which a network that has failed comes to rest.

    The levels follow from `p`, the fraction of training inputs that show each class. A healthy run
    crosses them slowly while its rate is low, so a step of the warm-up counts for less than one.
    """

    def __init__(self, config: Config, p: np.ndarray, warmup_steps: int) -> None:
        self._warmup_steps, self._uncounted = warmup_steps, 0.0
        down = config.down_weight
        present, absent = p.sum(), down * (1 - p).sum()
        # A class's best constant length lies this far from m_minus to m_plus. It follows the
        # weighted frequencies q, while the logged loss is unweighted.
        q = p if config.class_weights == "none" else np.full(len(p), p.mean())
        best = q / (q + down * (1 - q))
        constant = (p * (1 - best) ** 2 + down * (1 - p) * best**2).sum()
        self._unseen = [
            Plateau(
                loss=present * config.m_plus**2,
                shortest=0.0,
                longest=0.05,
                advice="every class capsule has length 0. Try a larger --vote_scale, or a lower "
                "--learning_rate if the primary capsules have died",
            ),
            Plateau(
                loss=absent * (1 - config.m_minus) ** 2,
                shortest=0.95,
                longest=1.01,
                advice="every class capsule has length 1. Try a lower --learning_rate or "
                "--vote_scale",
            ),
            Plateau(
                loss=constant * (config.m_plus - config.m_minus) ** 2,
                shortest=0.05,
                longest=0.95,
                advice="the output ignores the input. Check that the images differ and match their "
                "labels, and try a lower --learning_rate",
            ),
        ]
        self._losses: collections.deque[float] = collections.deque(maxlen=2 * _WINDOW)
        self._lengths: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._counted = 0

    def observe(self, step: int, metrics: dict[str, float]) -> str | None:
        """Takes one step's metrics, and returns a warning the first time a plateau is reached."""
        self._uncounted += min(1, step / (self._warmup_steps + 1))
        if "margin_loss" not in metrics or self._uncounted < 1:
            return None
        self._uncounted -= 1
        self._counted += 1
        self._losses.append(metrics["margin_loss"])
        self._lengths.append(metrics["mean_length"])
        if self._counted < 2 * _WINDOW or self._counted % _STEPS_BETWEEN_CHECKS:
            return None
        losses = list(self._losses)
        means = sum(losses[:_WINDOW]) / _WINDOW, sum(losses[_WINDOW:]) / _WINDOW
        for plateau in self._unseen:
            flat = max(abs(x - plateau.loss) for x in means) < _TOLERANCE * plateau.loss
            if flat and plateau.shortest <= sum(self._lengths) / _WINDOW < plateau.longest:
                self._unseen.remove(plateau)
                return f"The margin loss is stuck near {plateau.loss:.4g}: {plateau.advice}"
        return None
