"""A race as text."""

from caps_jax.racing.entries import PEERS
from caps_jax.racing.measure import Result, Timings

_COLUMNS = "{:25}{:>10}{:>17}{:>12}{:>8}{:>7}{:>12}{:>9}{:>9}"
_HEADINGS = "median ms", "range", "examples/s", "time", "limit", "scratch", "compile", "error"


def table(race: Timings) -> str:
    """Times are also given as multiples of the first."""
    first = next((result.median_ms for result in race.results if result.median_ms), 1.0)
    lines = [_COLUMNS.format(race.mode, *_HEADINGS), *(_line(r, first) for r in race.results)]
    if race.host_ms:
        lines.append(f"The host takes {_ms(race.host_ms)} ms: {race.host_ms / first:.2%} of a step")
    return "\n".join(lines)


def summary(races: dict[str, list[Timings]]) -> str:
    """How many times as long each peer takes as the default, in each workload's last race."""
    lines = [f"{'The default':16}{'ms':>9}" + "".join(f"{peer:>15}" for peer in PEERS)]
    for name, (*_, race) in races.items():
        ours, times = race.results[0].median_ms, {x.name: x.median_ms for x in race.results}
        ratios = [f"{ms / ours:.1f}x" if ours and (ms := times.get(x)) else "" for x in PEERS]
        lines.append(f"{name:16}{_ms(ours):>9}" + "".join(f"{x:>15}" for x in ratios))
    return "\n".join(line.rstrip() for line in lines)


def _line(result: Result, first: float) -> str:
    if result.failure:
        return f"{result.name:25}  FAILED: {result.failure}"
    median, scratch = result.median_ms, result.scratch_bytes
    return _COLUMNS.format(
        result.name,
        _ms(median),
        f"{_ms(result.min_ms)}-{_ms(result.max_ms)}" if median else "",
        f"{result.examples_per_second:,.0f}" if median else "",
        f"{median / first:.1f}x" if median else "",
        f"{result.share_of_limit:.1%}" if result.share_of_limit else "",
        "" if scratch is None else f"{scratch / 2**20:,.1f} MiB",
        f"{result.compile_seconds:.1f} s",
        f"{result.error:.0e}",
    )


def _ms(ms: float | None) -> str:
    return "" if ms is None else f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"
