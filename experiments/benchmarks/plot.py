"""Plots a benchmark's times."""

from matplotlib.figure import Figure
from PIL import Image

from caps_jax.racing.measure import Timings
from caps_jax.reports.pixels import figure_to_picture

_MARKERS = "osD^vPX<>*p"


def plot_timings(races: dict[str, list[Timings]], title: str) -> Image.Image:
    """A panel for each mode and a row for each workload, with medians and ranges on a log scale."""
    modes = sorted({race.mode for group in races.values() for race in group})
    names = [*dict.fromkeys(r.name for group in races.values() for x in group for r in x.results)]
    figure = Figure(
        figsize=(1.5 + 5 * len(modes), 2 + 0.1 * len(names) * (1 + len(races))),
        layout="constrained",
    )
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
    figure.legend(
        legend.values(),
        legend.keys(),
        loc="outside lower center",
        ncols=min(len(names), 2 * len(modes)),
    )
    return figure_to_picture(figure)
