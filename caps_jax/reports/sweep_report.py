"""A sweep's report.html. It shows validation scores alone, so that the test chooses nothing."""

import math
import urllib.parse
from numbers import Real
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from caps_jax.reports.html import Html, page, picture, tag
from caps_jax.reports.pixels import figure_to_picture
from caps_jax.support.console import printable
from caps_jax.sweeps.results import Outcome, Rank, table
from caps_jax.sweeps.space import REPEATS
from caps_jax.sweeps.trials import FAILED, FINISHED, PRUNED

_HIGHLIGHTED = 5
_COLUMNS = 3


def render(ranks: list[Rank]) -> str:
    outcomes = [outcome for rank in ranks for outcome in rank.outcomes]
    heading, *rows = table(ranks)
    body = (
        tag("tr", tag("td", n), *(tag("td", x) for x in row), tag("td", *map(_link, rank.outcomes)))
        for n, (row, rank) in enumerate(zip(rows, ranks, strict=True), 1)
    )
    head = tag("tr", *(tag("th", x) for x in ("rank", *heading, "trials' reports")))
    failures = (f"{x.name} {x.varied}: {x.reason}" for x in outcomes if x.status == FAILED)
    return page(
        f"Sweep of {len(outcomes)} trials",
        tag("p", f"Ranked by mean {_title(ranks)}. The spread is the deviation over its runs."),
        tag("div", tag("table", head, *body, class_="counts"), class_="wide"),
        *(tag("p", failure, class_="warning") for failure in failures),
        *[tag("p", "A cross is a trial that was pruned, at its last score.")] * (PRUNED in heading),
        picture(figure_to_picture(_plots(ranks)), "The score by step and by setting"),
    )


def _title(ranks: list[Rank]) -> str:
    return ranks[0].outcomes[0].monitor.column.replace("_", " ")


def _link(outcome: Outcome) -> Html:
    text = "".join(f"{x} {outcome.varied[x]} " for x in REPEATS if x in outcome.varied) or "open"
    target = f"{urllib.parse.quote(outcome.name)}/report.html"
    return tag("a", text, href=target) if outcome.status == FINISHED else Html()


def _plots(ranks: list[Rank]) -> Figure:
    """The best few ranks each have a colour, which is the same in every panel."""
    names = list(ranks[0].outcomes[0].varied)
    rows = math.ceil((1 + len(names)) / _COLUMNS)
    figure = Figure(figsize=(12, 3.4 * rows), layout="constrained")
    curves, *panels = (figure.add_subplot(rows, _COLUMNS, n + 1) for n in range(1 + len(names)))
    drawn = [(n, x) for n, rank in enumerate(ranks) for x in rank.outcomes if x.curve][::-1]
    finished = [(n, x) for n, x in drawn if x.status == FINISHED]
    pruned = [x for _, x in drawn if x.status == PRUNED]
    colours = [f"C{n}" if n < _HIGHLIGHTED else "0.6" for n, _ in finished]
    for outcome in pruned:
        curves.plot(*zip(*outcome.curve, strict=True), "x:", color="0.75")
    legend = {}
    for (n, outcome), colour in zip(finished, colours, strict=True):
        (legend[n],) = curves.plot(*zip(*outcome.curve, strict=True), ".-", color=colour)
    best = sorted(legend)[:_HIGHLIGHTED]
    curves.legend([legend[n] for n in best], [f"rank {n + 1}" for n in best])
    curves.set(xlabel="step", ylabel=_title(ranks))
    for axes, name in zip(panels, names, strict=True):
        places = _on_axis(axes, [x.varied[name] for x in (*pruned, *(x for _, x in finished))])
        axes.scatter(places[: len(pruned)], [x.score for x in pruned], c="0.75", marker="x")
        axes.scatter(places[len(pruned) :], [x.score for _, x in finished], c=colours)
        axes.set(xlabel=name)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def _on_axis(axes: Axes, values: list[Any]) -> list[float]:
    """Many numbers get a scale, logarithmic if they span a decade. Others get a tick each."""
    kinds = sorted(
        set(values), key=lambda x: (not isinstance(x, Real), x if isinstance(x, Real) else str(x))
    )
    if len(kinds) > 6 and isinstance(kinds[-1], Real):
        axes.set_xscale("log" if 0 < 10 * kinds[0] <= kinds[-1] else "linear")
        return values
    axes.set_xticks(range(len(kinds)), [printable(str(x)) for x in kinds], parse_math=False)
    axes.margins(x=0.2)
    return [kinds.index(value) for value in values]
