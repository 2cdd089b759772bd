"""A sweep's tables, for the terminal, the report and CSV files."""

import csv
import statistics
from pathlib import Path
from typing import Any

from caps_jax.runs import records
from caps_jax.runs.saved import saved_runs
from caps_jax.support.console import aligned
from caps_jax.support.settings import frozen
from caps_jax.support.writing import CSV_ENCODING, escape_cell, replacing, write_csv
from caps_jax.sweeps import folder
from caps_jax.sweeps.comparison import Comparison
from caps_jax.sweeps.results import Outcome, Rank
from caps_jax.sweeps.space import sweepable
from caps_jax.sweeps.trials import FAILED, FINISHED, PRUNED, UNFINISHED, Trial


def cells(comparison: Comparison) -> list[list[str]]:
    """Returns a header, and a row for each setting. The spread is the standard deviation."""
    monitor, ranks = comparison.monitor, [row.rank for row in comparison.rows]
    words = monitor.difference_in_words
    statuses = [x for x in (FAILED, PRUNED, UNFINISHED) if any(rank.count(x) for rank in ranks)]
    header = [comparison.score_name, "spread", "difference", "95% interval", "runs", *statuses]
    table = [[*ranks[0].settings, *header]]
    for row in comparison.rows:
        mean = "-" if row.mean is None else monitor.in_words(row.mean)
        spread = words(statistics.stdev(row.scores)) if len(row.scores) > 1 else "-"
        difference = "-" if row.difference is None else words(row.difference)
        interval = " to ".join(map(words, row.interval)) if row.interval else "-"
        if row is comparison.rows[0]:
            difference = interval = "-"
        counts = len(row.scores), *map(row.rank.count, statuses)
        values = *row.rank.settings.values(), mean, spread, difference, interval, *counts
        table.append([*map(str, values)])
    return table


def as_text(comparison: Comparison) -> str:
    """Formats the table for the terminal, with each setting's folders after its row."""
    lines = aligned(cells(comparison), str.rjust)
    folders = (" ".join(x.name for x in row.rank.outcomes) for row in comparison.rows)
    return "\n".join(f"{x}  {names}" for x, names in zip(lines, ["folders", *folders], strict=True))


def write_comparison(path: Path, comparison: Comparison) -> None:
    header = [*comparison.rows[0].rank.settings, "runs", "mean", "difference", "low", "high"]
    rows = (
        [
            *x.rank.settings.values(),
            len(x.scores),
            x.mean,
            x.difference,
            *(x.interval or [None] * 2),
        ]
        for x in comparison.rows
    )
    write_csv(path, [header, *rows])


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

    last_columns = "failure", "steps_taken", "confirmation"
    rows: list[list[object]] = [["trial", *columns, "status", *scores, *last_columns]]
    confirmations = folder.confirmations(path)
    outcomes = [Outcome.read(path / name, x, program.monitor) for name, x in settings.items()]
    for x in sorted(outcomes, key=lambda x: (x.name in confirmations, x.order)):
        ending = x.reason if x.status == FAILED else None, x.scores.get("steps")
        values, results = map(x.varied.get, columns), map(x.scores.get, scores)
        rows.append([x.name, *values, x.status, *results, *ending, x.name in confirmations])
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
