"""Runs a sweep, and writes its table and its report."""

import contextlib
import os
from pathlib import Path
from typing import Any

from caps_jax.reports import sweep_report
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import take
from caps_jax.support.writing import write_text
from caps_jax.sweeps import folder, results, trials
from caps_jax.sweeps.space import Space
from caps_jax.training import hosts


def sweep(given: dict[str, Any]) -> None:
    space, given = take(Space, given)
    with hosts.joined(given) as fixed, contextlib.ExitStack() as claims:
        path = Path(fixed.pop("workdir", None) or "runs/sweep").expanduser()
        points = space.trials(fixed)
        hosts.check_same(points, "their trials")
        hosts.agreed(lambda: folder.check_owner(path))
        planned = trials.plan(fixed, points, path)
        read_only = hosts.agreed(lambda: path.exists() and not os.access(path, os.W_OK))
        if not read_only:
            hosts.agreed(lambda: claims.enter_context(folder.claimed(path)))
        done = hosts.agreed(lambda: [trial.is_done() for trial in planned])
        left = [trial for trial, is_done in zip(planned, done, strict=True) if not is_done]
        say(
            f"Trials: {len(planned):,}, of which {len(left):,} are left to run. Training steps to "
            f"compile: {len(trials.by_program(left))}",
            planned[0].run.program.hardware,
            *dict.fromkeys(note for trial in planned for note in trial.notes),
            *hosts.agreed(lambda: trials.on_recalled(planned)),
        )
        trials.run_all(left)
        hosts.agreed(lambda: _conclude(planned, path, read_only))


def _conclude(planned: list[trials.Trial], path: Path, read_only: bool) -> None:
    outcomes = [results.Outcome.of(trial) for trial in planned]
    ranks = results.ranking(outcomes)
    say("", results.as_text(results.table(ranks)))
    if not read_only:
        results.write_csv(outcomes, path / "results.csv")
        write_text(path / "report.html", sweep_report.render(ranks))
    say(f"Files are in {path}" + ", which is read-only and was not changed" * read_only)
    if not any(outcome.scores for outcome in outcomes):
        raise RunError("every trial diverged: try lower learning rates")
