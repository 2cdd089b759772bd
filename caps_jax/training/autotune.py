"""Tries the routing's implementations on the device at hand, before a run trains on them.

A race checks each implementation against float64, times it, and gives each layer the fastest. A
GPU's kernel needs no race, but is checked once on each kind of device. Outcomes are cached on disk.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import os
import platform
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from caps_jax.capsules import poses_and_activations
from caps_jax.config.settings import Config
from caps_jax.kernels import sources, table
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.inspection import record_calls
from caps_jax.racing import layer, measure
from caps_jax.racing.layer import Layer
from caps_jax.runs.records import digest
from caps_jax.support.console import complain, say
from caps_jax.support.errors import RunError, as_run_error, one_line
from caps_jax.support.writing import write_json
from caps_jax.training import caches, hosts

# No TPU has been timed, so a long run races there unasked. A race takes about 15 seconds. The
# routing's time is guessed from the sizes alone, so that a resumed run decides as it did before.
_WORTH_A_RACE_SECONDS = 60
_TPU_ROUTING_FLOPS = 1e12
_LEAST_SECONDS_A_STEP = 3e-4
_ROUNDS = 5

# The kernel is checked on this layer, whose batch, children and sizes all need padding.
_CHECKED_LAYER = Layer(batch_size=40, children=300, types=300, in_dim=6, parents=10, out_dim=12)


class Choice(NamedTuple):
    """The implementation that won a race, and what the user is told of the race."""

    implementation: str
    outcome: str


def tune(model: Any, config: Config, rows: int, steps: int) -> dict[Any, Choice]:
    """Returns the winner for each routing layer by its path, if the run is to race at all.

    Args:
        model: The network, whose weights may be shapes.
        config: The run's settings.
        rows: The examples on one device.
        steps: The length of the whole run.
    """
    may_race = config.autotune
    if may_race is None:
        may_race = jax.default_backend() == "tpu" and config.implementation is None
    layers = _routing_layers(model, rows) if may_race else {}
    if not layers or not (config.autotune or _is_worth_a_race(list(layers.values()), steps)):
        return {}
    return hosts.run_on_primary_and_broadcast(
        lambda: {path: _choose(sizes, config) for path, sizes in layers.items()}
    )


def back_end_in_use(model: Any, config: Config, rows: int) -> str:
    """Returns the back end that the network's last routing layer takes at its sizes."""
    with as_run_error():  # A named kernel may refuse a layer.
        layers = [*_routing_layers(model, rows).values()]
    if not layers:
        return "xla"
    return layer.chosen_layout(layers[-1], config.implementation, config.dtype).back_end.name


def checked_default() -> str | None:
    """Returns None, which leaves the choice to each layer, or "xla" if a GPU's kernel is wrong."""
    is_on_kernel = layer.available_back_ends("float32")[0] == "gpu"
    fault = gpu_kernel_fault() if is_on_kernel else None
    if fault:
        complain(f'Routing on "xla", which is slower, because {fault}')
    return "xla" if fault else None


def gpu_kernel_fault() -> str | None:
    """Checks the GPU's kernel against "xla". Returns what is wrong with it, or None.

    Only a pass is remembered, since a failure may have a passing cause, such as a full device.
    """
    path = _cache_file("checked")
    if path.exists():
        return None
    complain(f'Checking "gpu" against "xla", once for this {jax.local_devices()[0].device_kind}')
    arrays = layer.random_inputs(_CHECKED_LAYER, "float32")

    def results(implementation: str, precision: str) -> list[np.ndarray]:
        with jax.default_matmul_precision(precision):
            run = jax.jit(layer.with_gradients(layer.routing_fn(_CHECKED_LAYER, implementation)))
            return [np.asarray(x) for x in run(*arrays)]

    expected = results("xla", "highest")
    try:
        error = measure.relative_error(results("gpu", "default"), expected)
    except Exception as failure:  # Compilers and drivers raise many types.
        return f"the kernel failed its check ({one_line(failure)})"
    if not error < measure.tolerance("gpu", "float32", "default"):
        return f'the kernel differs from "xla" by {error:.1e} on this device'
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"error": error})
    return None


def _is_worth_a_race(layers: list[Layer], steps: int) -> bool:
    each = (max(x.least_flops(True) / _TPU_ROUTING_FLOPS, _LEAST_SECONDS_A_STEP) for x in layers)
    return steps * sum(each) >= _WORTH_A_RACE_SECONDS


def _routing_layers(model: Any, rows: int) -> dict[Any, Layer]:
    """Returns the sizes of each layer that has kernels when the model is called, by its path."""
    layers = {
        path: x
        for path, x in nnx.iter_graph(model)
        if isinstance(x, DenseCaps) and x.rule.has_logits
    }
    shapes: dict[Any, tuple[int, ...]] = {}

    def call(graph_and_state: Any) -> None:
        images = jnp.zeros((rows, *model.image_shape))
        calls, _ = record_calls(nnx.merge(*graph_and_state), set(layers), lambda x: x(images))
        for path, recorded in calls.items():
            poses, _ = poses_and_activations(recorded.children)
            shapes[path] = poses.shape

    if layers:
        jax.eval_shape(call, nnx.split(model))
    return {path: _sizes(layers[path], shape) for path, shape in shapes.items()}


def _sizes(module: DenseCaps, children_shape: tuple[int, ...]) -> Layer:
    types, _, in_dim, out_dim = module.kernel.shape
    return Layer(
        batch_size=math.prod(children_shape[:-2]),
        routing_iters=module.iters,
        children=children_shape[-2],
        types=types,
        in_dim=in_dim,
        parents=module.out_capsules,
        out_dim=out_dim,
        routing=module.routing,
        leaky=module.leaky,
        stop_gradient=module.stop_gradient,
    )


def _choose(sizes: Layer, config: Config) -> Choice:
    asked = config.implementation
    forms = layer.available_forms(config.dtype, sizes)
    matching = [x for x in forms if asked in (None, x, table.back_end_of(x))]
    candidates = matching or [str(asked)]
    path = _cache_file(sizes.as_json(), config.dtype, config.precision, candidates)
    with contextlib.suppress(OSError, ValueError, TypeError):  # Without a sound record it races.
        choice = Choice(**json.loads(path.read_bytes()))
        if choice.implementation in candidates:
            return choice._replace(outcome=f"{choice.outcome} (remembered in {path})")
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return Choice(asked or "xla", "No race: JAX_PLATFORMS lacks the cpu, which checks it")
    say(f"Racing {len(candidates)} implementations of {sizes}")
    choice = _race(sizes, config, candidates)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, choice._asdict())
    except OSError as error:
        return choice._replace(outcome=f"{choice.outcome} (not remembered: {error})")
    return choice


def _race(sizes: Layer, config: Config, candidates: list[str]) -> Choice:
    setup = measure.Setup(tuple(candidates), None, config.dtype, config.precision)
    with jax.default_matmul_precision(setup.precision):
        (case,) = layer.cases(sizes, setup, baselines=False, forward=False)
        race = measure.race([dataclasses.replace(case, least_flops=None)], setup, _ROUNDS)
    results = dict(zip(candidates, race.results, strict=True))
    times = sorted((x.median_ms, name) for name, x in results.items() if x.median_ms)
    dropped = [f'"{name}" was dropped: {x.failure}' for name, x in results.items() if x.failure]
    if not times:
        raise RunError(
            f"no implementation of {sizes} passed its check: try --precision=highest, or train "
            f"unchecked with --noautotune. {'. '.join(dropped)}"
        )
    obstacle = layer.why_no_kernel(config.dtype)
    if obstacle:
        dropped.append(f"The kernel was left out: {obstacle}")
    ranking = ", ".join(f'"{name}" {ms:.3g}' for ms, name in times)
    winner = times[0][1]
    summary = f'Chose "{winner}" for {sizes}. Milliseconds with gradients: {ranking}'
    return Choice(winner, ". ".join([summary, *dropped]))


def _cache_file(*problem: object) -> Path:
    """Returns the file for an outcome, named by a hash of all that could change it."""
    device = jax.local_devices()[0]
    host = (platform.node(), os.cpu_count()) if device.platform == "cpu" else ()
    versions = [importlib.metadata.version(x) for x in ("jax", "jaxlib")], sources.package_digest()
    key = json.dumps([device.device_kind, device.client.platform_version, host, versions, problem])
    return caches.cache_folder() / "routing" / f"{digest(key)}.json"
