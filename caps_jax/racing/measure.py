"""Runs a race: checks several implementations against float64, and times those that pass."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from caps_jax.support.errors import one_line
from caps_jax.support.intervals import t_interval

TEXTBOOK = "Textbook JAX"
TORCH, TORCH_EAGER = "torch.compile", "PyTorch eager"
BASELINES = (TEXTBOOK, TORCH, TORCH_EAGER)

# Tolerances for the relative error. Correct routing has about 4e-4 with a GPU's TF32 products, and
# 3e-3 to 5e-3 on a TPU or in bfloat16. Dropping one child of the paper's layer gives 3e-2.
_FLOAT32, _TF32, _BFLOAT16 = 1e-4, 2e-3, 1.5e-2

_SAMPLE_SECONDS = 0.1  # Shorter calls are timed in runs of about this length.
_DROP_OUT_RATIO = 4
_NOISY_SPAN = 1.25  # A 95% interval is noisy if its ends differ by more than this factor.


@dataclasses.dataclass(frozen=True)
class Contender:
    """A compiled function to time. `run` may return early; `wait` blocks on its result.

    If `may_drop_out` is set, a slow function that is far behind the fastest such contender is timed
    only once.
    """

    run: Callable[[], Any]
    wait: Callable[[Any], object] = jax.block_until_ready
    scratch_bytes: int | None = None
    may_drop_out: bool = False


# A compiled implementation, with its results that should match the float64 reference.
Built = tuple[Contender, Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Case:
    """Several implementations of the same computation, to be checked and timed.

    Attributes:
        expected: The float64 reference for the results.
        builds: Maps each implementation's name to the function that compiles it.
        tolerance: The largest relative error allowed against `expected`.
        inspect: Takes the results and `expected`. Describes any fault that the error would hide.
        host: Does only the host's part of the first implementation's work.
    """

    mode: str
    batch_size: int
    expected: Sequence[np.ndarray]
    builds: Mapping[str, Callable[[], Built]]
    tolerance: float
    least_flops: int | None = None
    inspect: Callable[[Sequence[Any], Sequence[np.ndarray]], str | None] | None = None
    host: Contender | None = None


@dataclasses.dataclass(frozen=True)
class Setup:
    """The settings of a race. The benchmark supplies the baselines, `pytorch` and `textbook`."""

    implementations: tuple[str, ...]
    pytorch: ModuleType | None
    dtype: str = "float32"
    precision: str = "default"
    textbook: Callable[..., Any] | None = None

    @property
    def tolerance(self) -> float:
        return tolerance(jax.default_backend(), self.dtype, self.precision)


@dataclasses.dataclass
class Result:
    """One implementation's figures (see docs/performance.md). All are None after a `failure`."""

    name: str
    failure: str | None = None
    error: float | None = None
    compile_seconds: float | None = None
    scratch_bytes: int | None = None
    median_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    examples_per_second: float | None = None
    share_of_limit: float | None = None
    samples_ms: list[float] | None = None
    ratio: float | None = None
    ratio_interval: tuple[float, float] | None = None
    noisy: bool | None = None


@dataclasses.dataclass(frozen=True)
class Timings:
    mode: str
    matmul_gflops: float | None
    results: list[Result]
    host_ms: float | None = None


def race(cases: Sequence[Case], setup: Setup, rounds: int) -> Timings:
    """Checks the implementations of some cases, times them in turns, and returns their results."""
    built = [(case, *_build_and_check(case, name)) for case in cases for name in case.builds]
    passed = [(case, result, contender) for case, result, contender in built if contender]
    flops, matmuls = _matmuls(setup) if passed and cases[0].least_flops else (0, [])
    samples = time_in_turns([*matmuls, *(contender for *_, contender in passed)], rounds)
    rate = max((flops / statistics.median(s) for s in samples[: len(matmuls)]), default=None)
    for (case, result, _), seconds in zip(passed, samples[len(matmuls) :], strict=True):
        median = statistics.median(seconds)
        result.samples_ms, result.median_ms = [1e3 * x for x in seconds], 1e3 * median
        result.min_ms, result.max_ms = 1e3 * min(seconds), 1e3 * max(seconds)
        result.examples_per_second = case.batch_size / median
        if case.least_flops and rate:
            result.share_of_limit = case.least_flops / rate / median
        result.ratio, result.ratio_interval = paired_ratio(seconds, samples[len(matmuls)])
        spans = result.ratio_interval, paired_ratio(seconds, [1.0])[1]
        result.noisy = any(x is None or x[1] > _NOISY_SPAN * x[0] for x in spans)
    host = cases[0].host
    host_ms = 1e3 * statistics.median(*time_in_turns([host], rounds)) if host else None
    results = [result for _, result, _ in built]
    return Timings(cases[0].mode, rate / 1e9 if rate else None, results, host_ms)


def paired_ratio(
    times: Sequence[float], others: Sequence[float]
) -> tuple[float, tuple[float, float] | None]:
    """Returns the ratio of the medians, and a 95% interval.

    That is Student's interval for the logs of each round's ratio. Stalled rounds can move it away
    from the medians, so it is widened to hold their ratio. Either side may have a single time,
    which then stands for every round.
    """
    ratio = statistics.median(times) / statistics.median(others)
    logs = np.log(times) - np.log(others)
    interval = t_interval(logs.tolist()) if len(times) > 1 else None
    if interval is None:
        return ratio, None
    low, high = map(math.exp, interval)
    return ratio, (min(low, ratio), max(high, ratio))


def time_in_turns(contenders: list[Contender], rounds: int) -> list[list[float]]:
    """Returns each contender's seconds per call in each round, after one call for calibration.

    The contenders take turns, so that a change in the machine's load affects them all.
    """
    trials = [_seconds_per_call(contender, 1) for contender in contenders]
    droppable = [
        t for contender, t in zip(contenders, trials, strict=True) if contender.may_drop_out
    ]
    limit = _DROP_OUT_RATIO * max(_SAMPLE_SECONDS, min(droppable, default=0))
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, trial, seconds in zip(contenders, trials, samples, strict=True):
            count = math.ceil(_SAMPLE_SECONDS / trial)
            if contender.may_drop_out and trial > limit:
                seconds[:] = [trial]
                continue
            # This warms the caches, and outlasts the last contender's spinning threads.
            if count > 1:
                _seconds_per_call(contender, math.ceil(count / 3))
            seconds.append(_seconds_per_call(contender, count))
    return samples


def tolerance(platform: str, dtype: str, precision: str) -> float:
    """Returns the relative error that a layer may have. Accelerators round a product's factors."""
    if dtype != "float32":
        return _BFLOAT16
    if platform == "cpu" or precision == "highest":
        return _FLOAT32
    return _TF32 if platform == "gpu" else _BFLOAT16


def relative_error(results: Sequence[Any], expected: Sequence[np.ndarray]) -> float:
    """Returns the largest relative error among the arrays, or NaN if any error is NaN."""
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - reference) / np.linalg.norm(reference)
        for got, reference in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))


def label(implementation: str) -> str:
    """Returns the label of one of this library's implementations in the results."""
    return f'caps_jax "{implementation}"'


def scratch_bytes(compiled: Any) -> int | None:
    """Returns the bytes of scratch memory that XLA allocates for a compiled function."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes if memory else None


def _build_and_check(case: Case, name: str) -> tuple[Result, Contender | None]:
    start = time.perf_counter()
    try:
        contender, results = case.builds[name]()
    except Exception as error:  # Compilers raise many types, and the race should go on.
        return Result(name, one_line(error)), None
    seconds, error_size = time.perf_counter() - start, relative_error(results, case.expected)
    if not error_size < case.tolerance:
        return Result(name, f"differs from float64 by {error_size:.1e}"), None
    fault = case.inspect and case.inspect(results, case.expected)
    if fault:
        return Result(name, fault), None
    return Result(name, None, error_size, seconds, contender.scratch_bytes), contender


@functools.cache
def _matmuls(setup: Setup) -> tuple[int, list[Contender]]:
    """Returns the FLOPs of a large matmul, and that matmul in each library, for the peak rate."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (side, side), setup.dtype)
    product = jax.jit(jax.lax.dot)
    contenders = [Contender(lambda: product(x, x))]
    if setup.pytorch:
        contenders.append(setup.pytorch.matmul(side, setup.dtype))
    return 2 * side**3, contenders


def _seconds_per_call(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for n in range(calls):
        result = contender.run()
        # An accelerator works through a queue. On a CPU a queue only piles up results in memory.
        if n == calls - 1 or jax.default_backend() == "cpu":
            contender.wait(result)
        del result
    return (time.perf_counter() - start) / calls
