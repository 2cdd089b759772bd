"""Writes a sweep's tables and its report."""

import csv
import math
import urllib.parse
from numbers import Real
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from caps_jax.reports.html import Html, page, picture, table_row, tag
from caps_jax.reports.pictures import save_figure
from caps_jax.runs import records
from caps_jax.runs.saved import saved_runs
from caps_jax.support.console import printable
from caps_jax.support.settings import frozen
from caps_jax.support.writing import CSV_ENCODING, escape_cell, replacing, write_csv, write_text
from caps_jax.sweeps import folder
from caps_jax.sweeps.results import Outcome, Rank, table
from caps_jax.sweeps.space import REPEATS, sweepable
from caps_jax.sweeps.trials import FAILED, FINISHED, PRUNED, Trial

_HIGHLIGHTED = 5
_COLUMNS = 3


def write_spreadsheet(path: Path, trials: list[Trial]) -> None:
    """Writes results.csv, with every trial in the folder, also those of other commands.

    There is a column for each setting that `trials` vary, or in which the folder's trials differ.
    """
    program, recorded = trials[0].run.program, folder.recorded_flags(path)
    reference = trials[0].run.description.settings()
    settings, flag_names = {}, set[str]()
    for run in saved_runs(path):
        stored = sweepable(run.description.settings())
        differing = {k: x for k, x in stored.items() if x != reference.get(k, x)}
        flags = recorded.get(run.path.name, differing)
        settings[run.path.name] = stored | {k: frozen(x) for k, x in flags.items()}
        flag_names |= flags.keys()
    varying = [k for k in sorted(flag_names) if len({x.get(k) for x in settings.values()}) > 1]
    columns = list(dict.fromkeys([*trials[0].varied, *varying]))
    scores = [f"{x}_{name}" for x in ("validation", "test") for name in program.task.scores]

    rows: list[list[object]] = [["trial", *columns, "status", *scores, "failure", "steps_taken"]]
    outcomes = [Outcome.read(path / name, x, program.monitor) for name, x in settings.items()]
    for x in sorted(outcomes, key=lambda outcome: outcome.order):
        ending = x.reason if x.status == FAILED else None, x.scores.get("steps")
        values, results = map(x.varied.get, columns), map(x.scores.get, scores)
        rows.append([x.name, *values, x.status, *results, *ending])
    write_csv(path / "results.csv", rows)


def write_out_of_fold(path: Path, ranks: list[Rank]) -> None:
    """Joins each fold's predictions for its own validation images, if the trials have folds."""
    rows: list[list[Any]] = []
    for outcome in (x for rank in ranks for x in rank.outcomes if x.status == FINISHED):
        if (file := path / outcome.name / records.FOLD_PREDICTIONS).exists():
            with file.open(encoding=CSV_ENCODING, newline="") as lines:
                header, *own = csv.reader(lines)
            names, values = (
                [*map(escape_cell, x)] for x in zip(*outcome.varied.items(), strict=True)
            )
            rows = rows or [[*names, *header]]
            rows += [[*values, *row] for row in own]
    if rows:  # The cells have been escaped once already.
        with replacing(path / records.FOLD_PREDICTIONS, CSV_ENCODING) as table:
            csv.writer(table, lineterminator="\n").writerows(rows)


def write_report(path: Path, ranks: list[Rank]) -> None:
    """Writes report.html. It shows only validation scores, so that no choice uses the test."""
    outcomes = [outcome for rank in ranks for outcome in rank.outcomes]
    heading, *rows = table(ranks)
    body = (
        table_row([], [n, *row, Html("".join(map(_link, rank.outcomes)))])
        for n, (row, rank) in enumerate(zip(rows, ranks, strict=True), 1)
    )
    head = table_row(["rank", *heading, "trials' reports"])
    failures = (f"{x.name} {x.varied}: {x.reason}" for x in outcomes if x.status == FAILED)
    notes = [tag("p", failure, class_="warning") for failure in failures]
    if PRUNED in heading:
        notes.append(tag("p", "A cross is a trial that was pruned, at its last score."))
    caption = f"Ranked by mean {_score_name(ranks)}. The spread is the deviation over its runs."
    plot = save_figure(_plots(ranks), path / "scores")
    html = page(
        f"Sweep of {len(outcomes)} trials",
        tag("p", caption),
        tag("div", tag("table", head, *body, class_="counts"), class_="wide"),
        *notes,
        picture(plot, "The score by step and by setting"),
    )
    write_text(path / "report.html", html)


def _score_name(ranks: list[Rank]) -> str:
    return ranks[0].outcomes[0].monitor.column.replace("_", " ")


def _link(outcome: Outcome) -> Html:
    text = "".join(f"{x} {outcome.varied[x]} " for x in REPEATS if x in outcome.varied) or "open"
    target = f"{urllib.parse.quote(outcome.name)}/report.html"
    return tag("a", text, href=target) if outcome.status == FINISHED else Html()


def _plots(ranks: list[Rank]) -> Figure:
    """Plots the score by step, and against each varied setting. The best ranks have colours."""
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
    curves.set(xlabel="step", ylabel=_score_name(ranks))
    for axes, name in zip(panels, names, strict=True):
        positions = _on_axis(axes, [x.varied[name] for x in (*pruned, *(x for _, x in finished))])
        axes.scatter(positions[: len(pruned)], [x.score for x in pruned], c="0.75", marker="x")
        axes.scatter(positions[len(pruned) :], [x.score for _, x in finished], c=colours)
        axes.set(xlabel=name)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def _on_axis(axes: Axes, values: list[Any]) -> list[float]:
    """Returns the values' positions: on a scale if they are many numbers, or else a tick each."""
    distinct = sorted(set(values), key=lambda x: (0, x) if isinstance(x, Real) else (1, str(x)))
    if len(distinct) > 6 and isinstance(distinct[-1], Real):
        axes.set_xscale("log" if 0 < 10 * distinct[0] <= distinct[-1] else "linear")
        return values
    axes.set_xticks(range(len(distinct)), [printable(str(x)) for x in distinct], parse_math=False)
    axes.margins(x=0.2)
    return [distinct.index(value) for value in values]
