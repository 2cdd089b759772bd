"""A sweep's tables, for the terminal, the report and CSV files."""

import csv
from collections.abc import Collection
from pathlib import Path
from typing import Any

from caps_jax.runs import records
from caps_jax.runs.matching import saved_runs
from caps_jax.support.console import aligned
from caps_jax.support.settings import Settings, frozen
from caps_jax.support.writing import CSV_ENCODING, escape_cell, replacing, write_csv
from caps_jax.sweeps import folder
from caps_jax.sweeps.comparison import Comparison
from caps_jax.sweeps.results import Outcome
from caps_jax.sweeps.space import shown, sweepable
from caps_jax.sweeps.trials import FAILED, FINISHED, PRUNED, UNFINISHED, Trial


def cells(comparison: Comparison) -> list[list[str]]:
    """Returns a header, and a row for each setting. The spread is the standard deviation."""
    monitor, names = comparison.monitor, comparison.flag_names
    words = monitor.difference_in_words
    found = {outcome.status for outcome in comparison.outcomes}
    statuses = [status for status in (FAILED, PRUNED, UNFINISHED) if status in found]
    header = [comparison.score_name, "spread", "difference", "95% interval", "runs", *statuses]
    table = [[*names, *header]]
    for row in comparison.rows:
        mean = "-" if row.mean is None else monitor.in_words(row.mean)
        spread = "-" if row.spread is None else words(row.spread)
        difference = "-" if row.difference is None else words(row.difference)
        interval = " to ".join(map(words, row.interval)) if row.interval else "-"
        if row is comparison.rows[0]:
            difference = interval = "-"
        flags = [shown(row.rank.settings.get(name, "-")) for name in names]
        counts = [str(count) for count in (len(row.scores), *map(row.rank.count, statuses))]
        table.append([*flags, mean, spread, difference, interval, *counts])
    return table


def as_text(comparison: Comparison) -> str:
    """Formats the table for the terminal, with each setting's folders after its row."""
    lines = aligned(cells(comparison), str.rjust)
    folders = (" ".join(x.name for x in rank.outcomes) for rank in comparison.ranks)
    return "\n".join(f"{x}  {names}" for x, names in zip(lines, ["folders", *folders], strict=True))


def as_records(comparison: Comparison) -> list[dict[str, Any]]:
    """Returns the rows of comparison.csv. A flag that does not act on a row is None there."""
    rows = []
    for row in comparison.rows:
        flags = {name: row.rank.settings.get(name) for name in comparison.flag_names}
        low, high = row.interval or (None, None)
        scores = {"runs": len(row.scores), "mean": row.mean, "difference": row.difference}
        rows.append(flags | scores | {"low": low, "high": high})
    return rows


def write_comparison(path: Path, comparison: Comparison) -> None:
    rows = as_records(comparison)
    write_csv(path, [rows[0].keys(), *(row.values() for row in rows)])


def write_spreadsheet(path: Path, trial: Trial, left_out: Collection[str]) -> None:
    """Writes results.csv, with the folder's trials of any command, but for those `left_out`.

    There is a column for each setting that the sweep of `trial` varies, and for each in which the
    folder's trials differ.
    """
    program, recorded = trial.run.program, folder.read(path)
    reference = trial.run.description.settings()
    settings: dict[str, Settings] = {}  # By the trial's name.
    given: set[str] = set()
    for run in (x for x in saved_runs(path) if x.path.name not in left_out):
        stored = sweepable(run.description.settings())
        differing = {k: x for k, x in stored.items() if x != reference.get(k, x)}
        flags = recorded.flags.get(run.path.name, differing)
        settings[run.path.name] = stored | {k: frozen(x) for k, x in flags.items()}
        given |= flags.keys()
    varying = [k for k in sorted(given) if len({x.get(k) for x in settings.values()}) > 1]
    columns = list(dict.fromkeys([*trial.point, *varying]))
    scores = [f"{x}_{name}" for x in ("validation", "test") for name in program.task.scores]

    last_columns = "failure", "steps_taken", "confirmation"
    rows: list[list[object]] = [["trial", *columns, "status", *scores, *last_columns]]
    outcomes = [Outcome.read(path / name, x, program.monitor) for name, x in settings.items()]
    for outcome in sorted(outcomes, key=lambda x: (x.name in recorded.confirmations, x.order)):
        values = [outcome.varied.get(name) for name in columns]
        results = [outcome.scores.get(name) for name in scores]
        failure = outcome.reason if outcome.status == FAILED else None
        ending = failure, outcome.scores.get("steps"), outcome.name in recorded.confirmations
        rows.append([outcome.name, *values, outcome.status, *results, *ending])
    write_csv(path / "results.csv", rows)


def write_out_of_fold(path: Path, outcomes: list[Outcome]) -> None:
    """Joins each fold's predictions for its own validation images, if the trials have folds."""
    rows: list[list[Any]] = []
    outcomes = [x for x in outcomes if x.status == FINISHED]
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.varied))
    for outcome in outcomes:
        file = path / outcome.name / records.FOLD_PREDICTIONS
        if file.exists():
            with file.open(encoding=CSV_ENCODING, newline="") as lines:
                header, *own = csv.reader(lines)
            values = [escape_cell(outcome.varied.get(name)) for name in names]
            rows = rows or [[*names, *header]]
            rows += [[*values, *row] for row in own]
    if rows:  # The cells have been escaped once already.
        with replacing(path / records.FOLD_PREDICTIONS, CSV_ENCODING) as table:
            csv.writer(table, lineterminator="\n").writerows(rows)
