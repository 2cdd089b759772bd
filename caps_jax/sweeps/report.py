"""Writes a sweep's report.html, and the plots in it."""

import inspect
import math
import urllib.parse
from numbers import Real
from pathlib import Path
from typing import Any

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from caps_jax.reports.html import Html, page, picture, table_row, tag
from caps_jax.reports.pictures import drawing, save_figure
from caps_jax.support.console import printable
from caps_jax.support.writing import write_text
from caps_jax.sweeps import tables
from caps_jax.sweeps.comparison import Comparison
from caps_jax.sweeps.results import Outcome, Rank
from caps_jax.sweeps.space import REPEATS
from caps_jax.sweeps.study import silence_optuna
from caps_jax.sweeps.trials import FAILED, FINISHED, PRUNED, UNFINISHED
from caps_jax.training.tracker import CURVE_EXAMPLES

_COLOURED = 6  # The best settings have a colour each, and the others are grey.
_COMPARED = 20  # The most settings whose differences are plotted.
_FEW_VALUES = 6  # A flag with no more values than this has a tick for each.
_COLUMNS = 3
_RELOAD_SECONDS = 30


def write_report(
    path: Path, comparison: Comparison, confirmation: Comparison | None, is_running: bool
) -> None:
    """Writes report.html. Only a confirmation has test scores, so that no choice uses them."""
    ranks = [row.rank for row in comparison.rows]
    outcomes = [outcome for rank in ranks for outcome in rank.outcomes]
    body = [tag("p", "The sweep is still running.", class_="warning")] if is_running else []
    if confirmation:
        body += [tag("h2", "Confirmed on the test split"), *_table(confirmation)]
    body += [tag("h2", "Ranking"), *_table(comparison)]
    for rank in ranks:
        failed = (x for x in rank.outcomes if x.status == FAILED)
        body += [
            tag("p", f"{rank.label} failed in {x.name}: {x.reason}", class_="warning")
            for x in failed
        ]
    for name in ("differences", "scores", "importances"):  # They may be another command's.
        for suffix in (".png", ".pdf"):
            (path / name).with_suffix(suffix).unlink(missing_ok=True)
    with drawing():
        if any(row.interval for row in comparison.rows[1:]):
            body.append(_plot(_differences(comparison), path / "differences", "The differences"))
        if any(outcome.curve for outcome in outcomes):
            caption = (
                "Each line and each point is a trial. A cross marks one that was pruned, at its "
                f"last score. Between validations, the curves are taken on {CURVE_EXAMPLES:,} "
                "of the validation images at most."
            )
            plot = _plot(_scores(comparison), path / "scores", "The score by step and by flag")
            body += [tag("h2", "Scores"), tag("p", caption), plot]
        if shares := importances(ranks):
            caption = (
                "These are Optuna's PED-ANOVA importances: how much each flag sets the better half "
                "of the settings apart from all of them. They sum to 100%, even if the differences "
                "are only noise."
            )
            plot = _plot(_importance_bars(shares), path / "importances", "The importances")
            body += [tag("h2", "Which flags matter"), tag("p", caption), plot]
    reload = _RELOAD_SECONDS if is_running else None
    html = page(f"Sweep of {len(outcomes)} trials", *body, reload_seconds=reload)
    write_text(path / "report.html", html)


def importances(ranks: list[Rank]) -> dict[str, float]:
    """Returns each flag's importance, or nothing if there are too few flags or settings.

    The method goes by the order of the settings alone, so pruned and failed ones count too.
    """
    ended = [rank for rank in ranks if not rank.count(UNFINISHED)]
    values = {name: _distinct([x.settings[name] for x in ended]) for name in ranks[0].settings}
    values = {name: x for name, x in values.items() if len(x) > 1}
    if len(values) < 2 or len(ended) < 4:
        return {}
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(x) - 1)
        if _is_scale(x)
        else optuna.distributions.CategoricalDistribution(range(len(x)))
        for name, x in values.items()
    }
    silence_optuna()
    study = optuna.create_study()
    for place, rank in enumerate(ended):
        params = {name: x.index(rank.settings[name]) for name, x in values.items()}
        trial = optuna.trial.create_trial(params=params, distributions=distributions, value=place)
        study.add_trial(trial)
    method: Any = optuna.importance.PedAnovaImportanceEvaluator
    names = inspect.signature(method).parameters
    quantile = "target_quantile" if "target_quantile" in names else "baseline_quantile"  # Optuna 4
    return optuna.importance.get_param_importances(study, evaluator=method(**{quantile: 0.5}))


def _table(comparison: Comparison) -> list[Html]:
    heading, *cells = tables.cells(comparison)
    rows = (
        table_row([], [*texts, Html("".join(map(_link, row.rank.outcomes)))])
        for texts, row in zip(cells, comparison.rows, strict=True)
    )
    table = tag("table", table_row([*heading, "trials' reports"]), *rows, class_="counts")
    caption = (
        "The spread is the standard deviation over the runs. The difference is from the first row, "
        f"paired by {comparison.unit}."
    )
    conclusion = tag("p", tag("strong", comparison.conclusion()))
    return [conclusion, tag("div", table, class_="wide"), tag("p", caption, class_="faint")]


def _link(outcome: Outcome) -> Html:
    text = " ".join(f"{x}\u00a0{outcome.varied[x]}" for x in REPEATS if x in outcome.varied)
    link = tag("a", text or "open", href=f"{urllib.parse.quote(outcome.name)}/report.html")
    return Html(f"{link} " if outcome.status == FINISHED else "")


def _plot(figure: Figure, path: Path, alt: str) -> Html:
    return picture(save_figure(figure, path), alt)


def _plain(text: object) -> str:
    """Keeps Matplotlib from reading a user's text as a formula."""
    return printable(str(text)).replace("$", r"\$")


def _colour(place: int) -> str:
    return f"C{place}" if place < _COLOURED else "0.65"


def _differences(comparison: Comparison) -> Figure:
    rows = [(n, row) for n, row in enumerate(comparison.rows) if row.differences][:_COMPARED]
    figure = Figure(figsize=(8.4, 1 + 0.3 * len(rows)), layout="constrained")
    axes, scale = figure.add_subplot(), 100 if comparison.monitor.sign > 0 else 1
    for y, (place, row) in enumerate(rows):
        if row.interval:
            axes.plot([scale * x for x in row.interval], [y, y], color=_colour(place))
        axes.plot(scale * (row.difference or 0), y, "o", color=_colour(place))
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [_plain(row.rank.label) for _, row in rows])
    unit = ", in points" if scale > 1 else ""
    label = f"{comparison.score_name} less the best's{unit}, with its 95% interval"
    axes.set(xlabel=_plain(label), ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    return figure


def _scores(comparison: Comparison) -> Figure:
    """Plots the score by step and, below that, against each flag."""
    ranks = [row.rank for row in comparison.rows]
    names = [*ranks[0].settings]
    columns = max(1, min(_COLUMNS, len(names)))
    rows = 1 + math.ceil(len(names) / columns)
    figure = Figure(figsize=(8.4, 1 + 2.8 * rows), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    # The best are drawn last, and so lie on top.
    drawn = [(n, x) for n, rank in enumerate(ranks) for x in rank.outcomes if x.curve][::-1]
    curves = figure.add_subplot(grid[0, :])
    for place, outcome in drawn:
        is_pruned = outcome.status == PRUNED
        curves.plot(
            *zip(*outcome.curve, strict=True),
            ":" if is_pruned else ".-",
            color=_colour(place),
            linewidth=1,
        )
        if is_pruned:
            curves.plot(*outcome.curve[-1], "x", color=_colour(place))
    curves.set(xlabel="step")
    shown = sorted({place for place, _ in drawn if place < _COLOURED})
    lines = [Line2D([], [], color=_colour(place)) for place in shown]
    labels = [_plain(ranks[place].label) for place in shown]
    legend_columns = 2 if max(map(len, labels), default=0) < 45 else 1
    figure.legend(lines, labels, loc="outside upper center", ncols=legend_columns, frameon=False)
    ended = [(n, x) for n, x in drawn if x.status in (FINISHED, PRUNED) and x.has_score]
    for n, name in enumerate(names if ended else []):
        axes = figure.add_subplot(grid[1 + n // columns, n % columns])
        positions = _on_axis(axes, [x.varied[name] for _, x in ended])
        for position, (place, outcome) in zip(positions, ended, strict=True):
            marker = "x" if outcome.status == PRUNED else "o"
            axes.plot(position, outcome.score, marker, color=_colour(place), markersize=5)
        axes.set(xlabel=name)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        if comparison.monitor.sign > 0:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.supylabel(_plain(comparison.score_name), size="medium")
    return figure


def _importance_bars(shares: dict[str, float]) -> Figure:
    figure = Figure(figsize=(8.4, 0.7 + 0.35 * len(shares)), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1.1), xticks=[])
    bars = axes.barh([*shares][::-1], [*shares.values()][::-1])
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    return figure


def _distinct(values: list[Any]) -> list[Any]:
    return sorted(set(values), key=lambda x: (0, x) if isinstance(x, Real) else (1, str(x)))


def _is_scale(distinct: list[Any]) -> bool:
    return len(distinct) > _FEW_VALUES and isinstance(distinct[-1], Real)


def _on_axis(axes: Axes, values: list[Any]) -> list[float]:
    """Returns the values' positions: on a scale if they are many numbers, or else a tick each."""
    if _is_scale(distinct := _distinct(values)):
        axes.set_xscale("log" if 0 < 10 * distinct[0] <= distinct[-1] else "linear")
        return values
    axes.set_xticks(range(len(distinct)), [*map(_plain, distinct)])
    axes.set_xlim(-0.5, len(distinct) - 0.5)
    return [distinct.index(value) for value in values]
