"""Formats the benchmark's timings as tables, and plots them."""

from typing import Any

from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from caps_jax.racing.measure import BASELINES, Result, Timings

_COLUMNS = "{:>10}{:>12} {:>25}{:>10}{:>13}{:>9}{:>7}"
_HEADINGS = (
    "median ms",
    "examples/s",
    "ratio (95% interval)",
    "of limit",
    "scratch",
    "compile",
    "error",
)
_MARKERS, _LINES = "osD^vPX<>*p", ("-", "--", ":")
_NOISY = "What is marked noisy is uncertain: use a quieter machine, or more --rounds"


def table(race: Timings) -> str:
    """Formats a race. Each time is also given as a multiple of the first."""
    width = max(map(len, [race.mode, *(result.name for result in race.results)]))
    lines = [race.mode.ljust(width) + _COLUMNS.format(*_HEADINGS)]
    lines += [result.name.ljust(width) + _cells(result) for result in race.results]
    if race.host_ms and (first := race.results[0].median_ms):
        lines.append(
            f"The host takes {_digits(race.host_ms)} ms: {race.host_ms / first:.2%} of a step"
        )
    if any(result.noisy for result in race.results):
        lines.append(_NOISY)
    return "\n".join(lines)


def summary(races: dict[str, list[Timings]]) -> str:
    """Formats each baseline's time as a multiple of the default's, in each workload's last race."""
    width = max(map(len, ["The default", *races]))
    timed = {result.name for *_, race in races.values() for result in race.results}
    peers = [peer for peer in BASELINES if peer in timed]
    lines = [f"{'The default':{width}}{'ms':>9}" + "".join(f"{peer:>26}" for peer in peers)]
    for name, (*_, race) in races.items():
        ours, results = race.results[0].median_ms, {x.name: x for x in race.results}
        ratios = [_ratio(results[x]) if ours and x in results else "" for x in peers]
        lines.append(f"{name:{width}}{_digits(ours):>9}" + "".join(f"{x:>26}" for x in ratios))
    return "\n".join(line.rstrip() for line in lines)


def plot_timings(races: dict[str, list[Timings]], title: str) -> Figure:
    """Plots medians and ranges on a log scale, with a panel per mode and a row per workload."""
    modes = sorted({race.mode for group in races.values() for race in group})
    names = _names([*races.values()])
    width, height = 2.5 + 5 * len(modes), 2 + 0.1 * len(names) * (1 + len(races))
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for axes, mode in zip(panels, modes, strict=True):
        for row, group in enumerate(races.values()):
            for result in (r for race in group if race.mode == mode for r in race.results):
                if result.median_ms:
                    n = names.index(result.name)
                    y = row + 0.7 / len(names) * (n - (len(names) - 1) / 2)
                    axes.plot([result.min_ms, result.max_ms], [y, y], color=f"C{n}")
                    axes.plot(result.median_ms, y, **_style(n, result.name) | {"linestyle": ""})
        axes.set(title=mode.capitalize(), xscale="log", xlabel="milliseconds (lower is better)")
        axes.set_yticks(range(len(races)), list(races))
        axes.set_ylim(len(races) - 0.5, -0.5)
        _label_log_axis(axes.xaxis)
    return _finished(figure, title)


def plot_scan(races: list[list[Timings]], size: str, values: list[int], title: str) -> Figure:
    """Plots throughput above memory, against the size that was scanned, with a column per mode.

    A bar spans the slowest and the fastest round.
    """
    names, modes = _names(races), [race.mode for race in races[0]]
    figure = Figure(figsize=(2.5 + 4.5 * len(modes), 7.5), layout="constrained")
    panels = figure.subplots(2, len(modes), sharex=True, squeeze=False)
    for column, (speed, memory) in enumerate(panels.T):
        by_value = [{x.name: x for x in group[column].results} for group in races]
        for n, name in enumerate(names):
            timed = {v: x[name] for v, x in zip(values, by_value, strict=True) if name in x}
            rates = {v: x.examples_per_second for v, x in timed.items() if x.median_ms}
            sizes = {v: x.scratch_bytes / 2**20 for v, x in timed.items() if x.scratch_bytes}
            for axes, points in (speed, rates), (memory, sizes):
                axes.plot([*points], [*points.values()], **_style(n, name))
            for value, rate in rates.items():
                x: Any = timed[value]
                ends = [rate * x.median_ms / ms for ms in (x.max_ms, x.min_ms)]
                speed.plot([value, value], ends, color=f"C{n}")
        speed.set(title=modes[column].capitalize(), ylabel="examples a second (higher is better)")
        memory.set(xlabel=size, ylabel="XLA's scratch memory (MiB)")
        for axes in speed, memory:
            axes.set(xscale="linear" if size == "routing_iters" else "log", yscale="log")
            _label_log_axis(axes.yaxis)
        memory.set_xticks(values, [f"{x:,}" for x in values])
        memory.xaxis.set_minor_locator(ticker.NullLocator())
    return _finished(figure, title)


def _names(races: list[list[Timings]]) -> list[str]:
    return [*dict.fromkeys(r.name for group in races for race in group for r in race.results)]


def _style(n: int, name: str) -> dict[str, Any]:
    marker, line = _MARKERS[n % len(_MARKERS)], _LINES[n // 10 % len(_LINES)]
    return {"color": f"C{n}", "marker": marker, "linestyle": line, "label": name}


def _label_log_axis(axis: Axis) -> None:
    """Gives a log axis a few plain numbers, however few or many decades it spans."""
    low, high = axis.get_view_interval()
    steps = (1,) if high > 300 * low else (1, 2, 5)
    is_narrow = high < 5 * low
    axis.set_major_locator(ticker.MaxNLocator(5) if is_narrow else ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _finished(figure: Figure, title: str) -> Figure:
    legend: dict[str, Any] = {}
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        legend |= {name: line for line, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    letters = 8 + max(map(len, legend), default=0)
    columns = max(1, int(12 * figure.get_figwidth() / letters))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=columns)
    figure.suptitle(title)
    return figure


def _cells(result: Result) -> str:
    if result.failure:
        return f"  FAILED: {result.failure}"
    return _COLUMNS.format(
        _digits(result.median_ms),
        f"{result.examples_per_second:,.0f}",
        _ratio(result),
        f"{result.share_of_limit:.1%}" if result.share_of_limit else "",
        "" if result.scratch_bytes is None else f"{_digits(result.scratch_bytes / 2**20)} MiB",
        f"{result.compile_seconds:.1f} s",
        f"{result.error:.0e}",
    )


def _ratio(result: Result) -> str:
    if result.ratio is None:
        return ""
    if result.ratio_interval is None:
        return f"{result.ratio:.3g}x (timed once)"
    low, high = result.ratio_interval
    interval = f" ({low:.3g}-{high:.3g})" if low < high else ""
    return f"{'noisy ' if result.noisy else ''}{result.ratio:.3g}x{interval}"


def _digits(x: float | None) -> str:
    return "" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:.3g}"
