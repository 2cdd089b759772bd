"""Trains many runs side by side, one on each device, and ranks them by validation accuracy.

python -m experiments.sweep --workdir=runs/sweep --grid=routing_iters=1,3 --grid=seed=0,1

It takes every flag of experiments.train. The same command resumes, and a wider grid runs only what
is new. See docs/sweeps.md.
"""

import contextlib
from pathlib import Path
from typing import Any

from experiments import command
from experiments.errors import RunError
from experiments.figures import sweep_report
from experiments.figures.html import write_page
from experiments.sweeps import folder, results, trials
from experiments.sweeps.space import Space
from experiments.training import hosts
from experiments.training.config import Config


def main(given: dict[str, Any]) -> None:
    space, given = command.take(Space, given)
    with hosts.joined(given) as fixed, contextlib.ExitStack() as claims:
        path = Path(fixed.pop("workdir", None) or "runs/sweep").expanduser()
        points = space.trials(fixed)
        hosts.check_same(points, "their trials")
        hosts.agreed(lambda: folder.check_owner(path))
        planned = trials.plan(fixed, points, path)
        hosts.agreed(lambda: claims.enter_context(folder.claimed(path)))
        done = hosts.agreed(lambda: [trial.is_done() for trial in planned])
        left = [trial for trial, is_done in zip(planned, done, strict=True) if not is_done]
        print(
            f"Trials: {len(planned):,}, of which {len(left):,} are left to run. Training steps to "
            f"compile: {len(trials.by_program(left))}\n{planned[0].run.program.hardware}",
            flush=True,
        )
        for note in dict.fromkeys(note for trial in planned for note in trial.notes):
            print(note, flush=True)
        trials.run_all(left)
        hosts.agreed(lambda: _conclude(planned, path))


def _conclude(planned: list[trials.Trial], path: Path) -> None:
    outcomes = [results.Outcome.of(trial) for trial in planned]
    ranks = results.ranking(outcomes)
    results.write_csv(outcomes, path / "results.csv")
    write_page(path / "report.html", sweep_report.render(ranks))
    print(f"\n{results.as_text(results.table(ranks))}\nFiles are in {path}")
    if not any(outcome.scores for outcome in outcomes):
        raise RunError("every trial diverged: try lower learning rates")


if __name__ == "__main__":
    command.run_on_flags([Space, Config, hosts.Cluster], main)
