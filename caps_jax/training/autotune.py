"""Races the ways to route at a run's own sizes, and gives each routing layer the fastest."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import math
import os
import platform
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax import DenseCaps
from caps_jax.kernels import backends, sources
from caps_jax.racing import entries, layer, measure
from caps_jax.racing.layer import Layer
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.writing import write_json
from caps_jax.training import hosts
from caps_jax.training.config import Config

# A race takes about a quarter of a minute, and may save a good part of the routing's time. That
# time is guessed from the sizes alone, so that a resumed run decides as it did before.
_WORTH_A_RACE_SECONDS = 60
_ROUTING_FLOPS = {"cpu": 2e10, "gpu": 1e12, "tpu": 1e12}
_LEAST_SECONDS_A_STEP = 3e-4
_ROUNDS = 5


@dataclasses.dataclass(frozen=True)
class Choice:
    """The implementation that won a race, and what the user is told of the race."""

    implementation: str
    outcome: str


def tune(model: Any, config: Config, rows: int, steps: int) -> list[Choice]:
    """Sets the implementation of each routing layer, if the run is to race. All processes agree.

    Args:
        model: The network, whose weights may be mere shapes.
        config: The run's settings.
        rows: The examples on one device.
        steps: The length of the whole run.
    """
    layers = _routing_layers(model, rows)
    if not _should_race(config, [sizes for _, sizes in layers], steps):
        return []
    choices = hosts.agreed(lambda: [_choose(sizes, config) for _, sizes in layers])
    for (module, _), choice in zip(layers, choices, strict=True):
        module.implementation = choice.implementation
    return choices


def _should_race(config: Config, layers: list[Layer], steps: int) -> bool:
    if config.autotune is not None:
        return config.autotune
    rate = _ROUTING_FLOPS.get(jax.default_backend(), math.inf)
    seconds = sum(max(x.least_flops(True) / rate, _LEAST_SECONDS_A_STEP) for x in layers)
    return config.implementation is None and steps * seconds >= _WORTH_A_RACE_SECONDS


def _routing_layers(model: Any, rows: int) -> list[tuple[DenseCaps, Layer]]:
    """Each layer that has a choice, with its sizes, which show only when the model is traced."""
    found = {path: x for path, x in nnx.iter_graph(model) if isinstance(x, DenseCaps)}
    seen: dict[Any, Layer] = {}

    class Watched(DenseCaps):
        path: Any

        def __call__(self, children: Any, mask: Any = None, **_: Any) -> Array:
            batch, count, parents = children.shape[:-2], children.shape[-2], self.out_capsules
            types, in_dim, out_dim = len(self.kernel[...]), *self.kernel.shape[2:]
            sizes = math.prod(batch), self.iters, count, types, in_dim, parents, out_dim
            seen[self.path] = Layer(*sizes, self.routing, self.leaky, self.stop_gradient)
            return jnp.zeros((*batch, parents, out_dim), children.dtype)

    def trace(copy: Any) -> None:
        for path, module in nnx.iter_graph(copy):
            if path in found:
                module.__class__, module.path = Watched, path
        copy(jnp.zeros((rows, *copy.image_shape)))

    if found:
        jax.eval_shape(lambda graph_and_state: trace(nnx.merge(*graph_and_state)), nnx.split(model))
    return [(found[path], sizes) for path, sizes in seen.items() if found[path].has_rule]


def _choose(sizes: Layer, config: Config) -> Choice:
    asked = config.implementation
    forms = entries.forms_here(config.dtype, sizes)
    candidates = [x for x in forms if asked in (None, x, backends.split(x)[0])] or [str(asked)]
    path = _record(sizes, config, candidates)
    with contextlib.suppress(OSError, ValueError, TypeError):  # Without a sound record it races.
        choice = Choice(**json.loads(path.read_bytes()))
        if choice.implementation in candidates:
            return dataclasses.replace(choice, outcome=f"{choice.outcome} (remembered in {path})")
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return Choice(asked or "xla", "No race: JAX_PLATFORMS lacks the cpu, which checks it")
    say(f"Racing {len(candidates)} implementations of {sizes}")
    choice = _race(sizes, config, candidates)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, dataclasses.asdict(choice))
    except OSError as error:
        return dataclasses.replace(choice, outcome=f"{choice.outcome} (not remembered: {error})")
    return choice


def _race(sizes: Layer, config: Config, candidates: list[str]) -> Choice:
    setup = entries.Setup(tuple(candidates), None, config.dtype, config.precision)
    with jax.default_matmul_precision(setup.precision):
        (case,) = layer.cases(sizes, setup, baselines=False, forward=False)
        race = measure.race(dataclasses.replace(case, least_flops=None), setup, _ROUNDS)
    results = dict(zip(candidates, race.results, strict=True))
    times = sorted((x.median_ms, name) for name, x in results.items() if x.median_ms)
    dropped = [f'"{name}" was dropped: {x.failure}' for name, x in results.items() if x.failure]
    if not times:
        raise RunError(
            f"no implementation of {sizes} passed its check: try --precision=highest, or train "
            f"unchecked with --noautotune. {'. '.join(dropped)}"
        )
    if obstacle := entries.kernel_obstacle(config.dtype):
        dropped.append(f"The kernel was left out: {obstacle}")
    ranking = ", ".join(f'"{name}" {ms:.3g}' for ms, name in times)
    winner = times[0][1]
    summary = f'Chose "{winner}" for {sizes}. Milliseconds with gradients: {ranking}'
    return Choice(winner, ". ".join([summary, *dropped]))


def _record(sizes: Layer, config: Config, candidates: list[str]) -> Path:
    """The file for a race's outcome. Its name follows from all that could change the outcome."""
    device = jax.local_devices()[0]
    host = (platform.node(), os.cpu_count()) if device.platform == "cpu" else ()
    versions = [importlib.metadata.version(x) for x in ("jax", "jaxlib")], sources.package_digest()
    problem = sizes.as_json(), config.dtype, config.precision, candidates
    key = json.dumps([device.device_kind, device.client.platform_version, host, versions, problem])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return folder / "caps_jax/routing" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
