"""Checks a workload's contenders against float64, and then times those that passed."""

import dataclasses
import functools
import statistics
import time

import jax

from caps_jax.racing import checks, timing
from caps_jax.racing.entries import Build, Case, Setup
from caps_jax.racing.timing import Contender
from caps_jax.support.errors import one_line


@dataclasses.dataclass
class Result:
    """One contender's figures, as docs/performance.md explains them. With a `failure`, none."""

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


@dataclasses.dataclass(frozen=True)
class Timings:
    mode: str
    matmul_gflops: float | None
    results: list[Result]
    host_ms: float | None = None


def race(case: Case, setup: Setup, rounds: int) -> Timings:
    """Checks and times a case's contenders, and gives their results in order."""
    entered = [_enter(name, build, case) for name, build in case.builds.items()]
    passed = [(result, contender) for result, contender in entered if contender]
    flops, matmuls = _matmuls(setup) if passed and case.least_flops else (0, [])
    samples = timing.race([*matmuls, *(contender for _, contender in passed)], rounds)
    rate = max((flops / statistics.median(s) for s in samples[: len(matmuls)]), default=None)
    for (result, _), seconds in zip(passed, samples[len(matmuls) :], strict=True):
        median = statistics.median(seconds)
        result.median_ms = 1e3 * median
        result.min_ms, result.max_ms = 1e3 * min(seconds), 1e3 * max(seconds)
        result.examples_per_second = case.batch_size / median
        result.share_of_limit = case.least_flops and rate and case.least_flops / rate / median
    host_ms = 1e3 * statistics.median(*timing.race([case.host], rounds)) if case.host else None
    return Timings(case.mode, rate and rate / 1e9, [result for result, _ in entered], host_ms)


def _enter(name: str, build: Build, case: Case) -> tuple[Result, Contender | None]:
    start = time.perf_counter()
    try:
        contender, results = build()
    except Exception as error:  # Compilers raise many types. The others are still worth timing.
        return Result(name, one_line(error)), None
    seconds, error_size = time.perf_counter() - start, checks.relative_error(results, case.expected)
    if not error_size < case.tolerance:
        return Result(name, f"differs from float64 by {error_size:.1e}"), None
    if fault := case.inspect(results):
        return Result(name, fault), None
    return Result(name, None, error_size, seconds, contender.scratch_bytes), contender


@functools.cache
def _matmuls(setup: Setup) -> tuple[int, list[Contender]]:
    """A large product in each library, and its operations. The faster sets the machine's rate."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x, product = (
        jax.random.normal(jax.random.key(0), (side, side), setup.dtype),
        jax.jit(jax.lax.dot),
    )
    contenders = [Contender(lambda: product(x, x))]
    if setup.pytorch:
        contenders.append(Contender(setup.pytorch.matmul(side, setup.dtype), setup.pytorch.wait))
    return 2 * side**3, contenders
