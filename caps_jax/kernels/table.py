"""The table of layouts, and the choice among them. layout.py says what a row holds."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from caps_jax.kernels import xla
from caps_jax.kernels.cpu import halves_costs
from caps_jax.kernels.cpu import layouts as cpu
from caps_jax.kernels.gpu import layouts as gpu
from caps_jax.kernels.layout import ANY_PLATFORM, BackEnd, Layout, Problem
from caps_jax.kernels.tpu import layouts as tpu

LAYOUTS = [
    cpu.STREAMED,
    cpu.STREAMED_WITH_LOGITS,
    cpu.STORED,
    cpu.STORED_FEW_ROWS,
    cpu.PROJECTED_NARROW,
    cpu.PROJECTED_WIDE,
    cpu.CACHED,
    gpu.CACHED,
    tpu.STREAMED,
    xla.STREAMED_ON_CPU,
    xla.STORED_ON_CPU,
    xla.PROJECTED_ON_CPU,
    xla.STREAMED,
    xla.STORED,
    xla.PROJECTED,
]

PLAIN = "plain"  # Uses only standard operations, as converters to other formats require.

_CPU_MEMORY_LIMIT = 2**31
_SMALL_ACCELERATOR_BYTES = 12 * 2**30  # assumed for a device that does not give its memory


def implementations_of(back_end: str) -> tuple[str, ...]:
    """Returns "back_end:form" for each form of a back end, or its bare name if it has just one."""
    names = tuple(dict.fromkeys(x.name for x in LAYOUTS if x.back_end.name == back_end))
    return names if len(names) > 1 else (back_end,)


_BACK_ENDS = dict.fromkeys(x.back_end.name for x in LAYOUTS)
IMPLEMENTATIONS = tuple(
    dict.fromkeys([*_BACK_ENDS, *(x for name in _BACK_ENDS for x in implementations_of(name))])
)


def check_name(implementation: str | None) -> None:
    """Raises ValueError for an implementation that does not exist."""
    names = (None, *IMPLEMENTATIONS, PLAIN)
    if implementation not in names:
        raise ValueError(f"implementation must be one of {names}, got {implementation!r}")


def back_end_of(implementation: str) -> str:
    """Returns the first part of "back_end:form"."""
    return implementation.partition(":")[0]


def current_platform() -> str:
    """Returns the name that JAX's default platform has in its lowering."""
    platform = jax.default_backend()
    return "cuda" if platform == "gpu" else platform


def choose(implementation: str | None, problem: Problem, platform: str, dtype: DTypeLike) -> Layout:
    """Returns the layout for a platform: the cheapest with gradients of those that fit in memory.

    Raises:
        ValueError: A named implementation cannot run. Only None ever falls back.
    """
    candidates = _on_platform(implementation, platform, dtype)
    supporting = [x for x in candidates if not x.refusal(problem)]
    if not supporting:
        raise _cannot_run(implementation, candidates[0].refusal(problem))
    limit = memory_limit(platform)

    def rank(layout: Layout) -> tuple[int, int, float, int]:
        held = layout.bytes(problem)
        return layout.back_end.precedence, max(held, limit), layout.cost(problem), held

    return min(supporting, key=rank)


def choose_by_platform(
    implementation: str | None, problem: Problem, dtype: DTypeLike
) -> dict[str, Layout]:
    """Maps platforms to layouts. The key `ANY_PLATFORM`, if present, covers all other platforms."""
    platforms = dict.fromkeys(x.back_end.platform for x in _available(implementation, dtype))
    if implementation is None and current_platform() not in platforms:
        _warn_once(fallback_reason(current_platform(), "float32"))
    chosen = {x: choose(implementation, problem, x, dtype) for x in platforms}
    general = chosen.get(ANY_PLATFORM)
    return {k: x for k, x in chosen.items() if k == ANY_PLATFORM or x is not general}


def choose_halves(
    implementation: str | None, problem: Problem, dtype: DTypeLike
) -> dict[str, Layout]:
    """Maps platforms to the kernels that a routing's `ops` run on there (see halves.py).

    A platform is left out if XLA would be faster on stored votes, and they fit in memory. An
    implementation that names one form gets it at any cost.
    """
    if implementation == PLAIN:
        return {}
    named = _named(implementation)
    is_forced = len({x.name for x in named}) == 1
    options: dict[str, list[tuple[float, Layout]]] = {}
    for x in named:
        if x.halves_cost and not _why_unavailable(x.back_end, dtype) and not x.refusal(problem):
            options.setdefault(x.back_end.platform, []).append((x.halves_cost(problem), x))
    chosen = {}
    for platform, priced in options.items():
        cost, layout = min(priced, key=lambda option: option[0])
        fits = xla.STORED.bytes(problem) <= memory_limit(platform)
        stored_cost = halves_costs.stored if platform == "cpu" else xla.STORED.cost
        if is_forced or not fits or cost < stored_cost(problem):
            chosen[platform] = layout
    return chosen


def back_ends(implementation: str | None, platform: str, dtype: DTypeLike) -> list[BackEnd]:
    """Returns the back ends that can run on a platform, with the default first.

    Raises:
        ValueError: A named implementation cannot run there.
    """
    found = dict.fromkeys(x.back_end for x in _on_platform(implementation, platform, dtype))
    return sorted(found, key=lambda back_end: back_end.precedence)


def uses_cpu_kernel(implementation: str | None, dtype: DTypeLike) -> bool:
    """Returns whether a CPU would run the C++. Convolutions and matrix capsules follow that."""
    return any(x.back_end is cpu.BACK_END for x in _available(implementation, dtype))


def fallback_reason(platform: str, dtype: DTypeLike) -> str | None:
    """Returns why a platform's kernel cannot run on this machine, or None if it has no such."""
    own = (x.back_end for x in LAYOUTS if x.back_end.platform == platform)
    return next(filter(None, (_why_unavailable(x, dtype) for x in own)), None)


def memory_limit(platform: str) -> int:
    """Returns the bytes that a layout may hold. They are whole GiB, so that all hosts agree."""
    if platform == "cpu":
        return _CPU_MEMORY_LIMIT
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", _SMALL_ACCELERATOR_BYTES) // 2**30 * 2**29


def wrong_platform(implementation: str | None) -> ValueError:
    return ValueError(
        f'implementation "{implementation}" runs only on the '
        f"{_named(implementation)[0].back_end.platform} platform, which is not the one in use: "
        'pass "xla" or None'
    )


def _named(implementation: str | None) -> list[Layout]:
    check_name(implementation)
    return [x for x in LAYOUTS if implementation in (None, x.name, x.back_end.name)]


def _available(implementation: str | None, dtype: DTypeLike) -> list[Layout]:
    named = _named(implementation)
    available = [x for x in named if not _why_unavailable(x.back_end, dtype)]
    if not available:
        raise _cannot_run(implementation, _why_unavailable(named[0].back_end, dtype))
    return available


def _on_platform(implementation: str | None, platform: str, dtype: DTypeLike) -> list[Layout]:
    available = _available(implementation, dtype)
    found = [x for x in available if x.back_end.platform in (platform, ANY_PLATFORM)]
    if not found:
        raise wrong_platform(implementation)
    return found


def _why_unavailable(back_end: BackEnd, dtype: DTypeLike) -> str | None:
    if back_end.is_kernel and jnp.dtype(dtype).itemsize > 4:
        return f'the kernel computes in float32: use "xla" for {jnp.dtype(dtype)}'
    return back_end.load_error()


def _cannot_run(implementation: str | None, reason: str | None) -> ValueError:
    return ValueError(f'implementation "{implementation}" cannot run: {reason}')


@functools.cache
def _warn_once(reason: str | None) -> None:
    if reason:
        logging.getLogger(__name__).warning('Routing on "xla", which is slower, because %s', reason)
