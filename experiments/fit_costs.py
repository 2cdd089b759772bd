"""Times each layout of the C++ kernel on random layers, and fits the costs that choose among them.

python -m experiments.fit_costs

Run it on a quiet machine after a change to the kernel. It rewrites caps_jax/kernels/cpu/costs.json.
"""

import dataclasses
import functools
import statistics
from typing import Any
from unittest import mock

import jax
import numpy as np
import scipy.optimize

from caps_jax.kernels import table
from caps_jax.kernels.cpu.costs import PRICES_FILE, Cost
from caps_jax.racing import measure
from caps_jax.racing.layer import Layer, random_inputs, routing_fn, with_gradients
from caps_jax.runs.outputs import json_keys, writable
from caps_jax.support.console import progress_bar, say
from caps_jax.support.settings import POSITIVE, Checked, ending_in, setting
from caps_jax.support.writing import write_json
from experiments import command
from experiments.benchmarks.workloads import WORKLOADS, random_layer

_FIRST_SEED = 100  # The benchmark's random layers have lower seeds, so they are not fitted to.
_NAMED = "paper", "batch1", "batch16", "parents", "odd", "conv", "iters1", "iters5", "shared"
_ROUNDS = 3
_LAYOUTS = {x.cost: x for x in table.LAYOUTS if isinstance(x.cost, Cost)}  # one for each cost

Seconds = dict[Cost, float]  # A layer's time with gradients, by each layout's cost.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    layers: int = setting(160, "The number of random layers, beside a few named ones.", POSITIVE)
    output: str = setting(str(PRICES_FILE), "The file to write.", ending_in(".json"))


def main(settings: Settings) -> None:
    path = writable(settings.output, lambda x: json_keys(x) & {cost.name for cost in _LAYOUTS})
    layers: list[Any] = [WORKLOADS[name] for name in _NAMED]
    layers += [random_layer(_FIRST_SEED + n) for n in range(settings.layers)]
    times = {}
    with progress_bar(len(layers), desc="Timing") as bar:
        for layer in layers:
            times[layer] = time_layouts(layer)
            bar.update()
    prices = {cost.name: fit(cost, times) for cost in _LAYOUTS}
    write_json(path, prices)
    losses = [_loss(layer, seconds, prices) for layer, seconds in times.items()]
    say(
        f"Wrote {path}. On these {len(losses)} layers, the chosen layout takes "
        f"{statistics.geometric_mean(losses):.3f} times as long as the fastest in the geometric "
        f"mean, and {max(losses):.2f} times at worst"
    )


def time_layouts(layer: Layer) -> Seconds:
    """Times the layouts that could be chosen for a layer."""
    arrays = jax.device_put(random_inputs(layer, "float32"))
    contenders = {}
    for cost, layout in _LAYOUTS.items():
        if cost.applies(layer.problem) and not layout.refusal(layer.problem):
            with mock.patch.object(table, "choose", return_value=layout):
                run = jax.jit(with_gradients(routing_fn(layer, "cpu"))).lower(*arrays).compile()
            jax.block_until_ready(run(*arrays))
            contenders[cost] = measure.Contender(functools.partial(run, *arrays), may_drop_out=True)
    samples = measure.time_in_turns([*contenders.values()], _ROUNDS)
    jax.clear_caches()
    return dict(zip(contenders, map(min, samples), strict=True))


def fit(cost: Cost, times: dict[Layer, Seconds]) -> dict[str, float]:
    """Returns a layout's prices, by non-negative least squares on the relative error.

    A layer counts for less the further the layout is behind there, since no choice turns on it.
    """
    rows, weights = [], []
    for layer, seconds in times.items():
        if cost in seconds:
            work = cost.all_work(layer.problem)
            rows.append(np.array([*work.values()], float) / seconds[cost])
            weights.append(min(seconds.values()) / seconds[cost])
    weighted = np.array(rows) * np.array(weights)[:, None]
    scales = np.maximum(np.linalg.norm(weighted, axis=0), 1)
    prices = scipy.optimize.nnls(weighted / scales, weights)[0] / scales
    return {kind: float(f"{price:.3g}") for kind, price in zip(work, prices, strict=True)}


def _loss(layer: Layer, seconds: Seconds, prices: dict[str, dict[str, float]]) -> float:
    """Returns the time of the layout that these prices choose, over that of the fastest."""
    chosen = min(seconds, key=lambda cost: cost.at_prices(layer.problem, prices[cost.name]))
    return seconds[chosen] / min(seconds.values())


if __name__ == "__main__":
    command.run(Settings, main)
