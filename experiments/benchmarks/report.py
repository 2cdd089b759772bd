"""Formats the benchmark's timings as tables, and plots them."""

from matplotlib.figure import Figure
from PIL import Image

from caps_jax.racing.measure import BASELINES, Result, Timings
from caps_jax.reports.pictures import figure_to_picture

_COLUMNS = "{:25}{:>10}{:>17}{:>12}{:>8}{:>7}{:>12}{:>9}{:>9}"
_HEADINGS = "median ms", "range", "examples/s", "time", "limit", "scratch", "compile", "error"
_MARKERS = "osD^vPX<>*p"


def table(race: Timings) -> str:
    """Formats a race. Each time is also given as a multiple of the first."""
    first = next((result.median_ms for result in race.results if result.median_ms), 1.0)
    lines = [_COLUMNS.format(race.mode, *_HEADINGS), *(_line(r, first) for r in race.results)]
    if race.host_ms:
        lines.append(f"The host takes {_ms(race.host_ms)} ms: {race.host_ms / first:.2%} of a step")
    return "\n".join(lines)


def summary(races: dict[str, list[Timings]]) -> str:
    """Formats each baseline's time as a multiple of the default's, in each workload's last race."""
    lines = [f"{'The default':16}{'ms':>9}" + "".join(f"{peer:>15}" for peer in BASELINES)]
    for name, (*_, race) in races.items():
        ours, times = race.results[0].median_ms, {x.name: x.median_ms for x in race.results}
        ratios = [f"{ms / ours:.1f}x" if ours and (ms := times.get(x)) else "" for x in BASELINES]
        lines.append(f"{name:16}{_ms(ours):>9}" + "".join(f"{x:>15}" for x in ratios))
    return "\n".join(line.rstrip() for line in lines)


def plot_timings(races: dict[str, list[Timings]], title: str) -> Image.Image:
    """Plots medians and ranges on a log scale, with a panel per mode and a row per workload."""
    modes = sorted({race.mode for group in races.values() for race in group})
    names = [*dict.fromkeys(r.name for group in races.values() for x in group for r in x.results)]
    width, height = 1.5 + 5 * len(modes), 2 + 0.1 * len(names) * (1 + len(races))
    figure = Figure(figsize=(width, height), layout="constrained")
    legend = {}
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for axes, mode in zip(panels, modes, strict=True):
        for row, group in enumerate(races.values()):
            for result in (r for race in group if race.mode == mode for r in race.results):
                if result.median_ms:
                    n = names.index(result.name)
                    y = row + 0.7 / len(names) * (n - (len(names) - 1) / 2)
                    axes.plot([result.min_ms, result.max_ms], [y, y], color=f"C{n}")
                    style = {"color": f"C{n}", "marker": _MARKERS[n], "linestyle": ""}
                    (legend[result.name],) = axes.plot(result.median_ms, y, **style)
        axes.set(title=mode.capitalize(), xscale="log", xlabel="milliseconds (lower is better)")
        axes.set_yticks(range(len(races)), list(races))
        axes.set_ylim(len(races) - 0.5, -0.5)
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    columns = min(len(names), 2 * len(modes))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=columns)
    return figure_to_picture(figure)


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
