"""Runs a sweep, and writes its table and its report."""

import contextlib
import importlib
import os
import shlex

from caps_jax.reports import sweep_report
from caps_jax.storage import places
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import take
from caps_jax.support.writing import write_text
from caps_jax.sweeps import folder, results, spreadsheet, timesheet, workers
from caps_jax.sweeps.queue import Queue
from caps_jax.sweeps.search import Search
from caps_jax.sweeps.space import Space, sweepable
from caps_jax.sweeps.trials import Planner, Trial, on_recalled
from caps_jax.training import hosts
from caps_jax.training.config import Config
from caps_jax.training.identity import Settings


def sweep(given: Settings) -> None:
    space, given = take(Space, given)
    workdir = Config(workdir=given.pop("workdir", None)).workdir or "runs/sweep"
    with hosts.joined(given) as fixed, contextlib.ExitStack() as claims:
        planner = Planner(fixed, place := places.at(workdir))
        points = space.trials(fixed)
        hosts.check_same((points, space), "their trials")
        hosts.agreed(lambda: folder.check_owner(place))
        trials, search = planner.plan(points), Search(space.prune)
        notes = dict.fromkeys(note for trial in trials for note in trial.notes)
        hardware = trials[0].run.program.hardware
        read_only = hosts.agreed(lambda: place.path.exists() and not os.access(place.path, os.W_OK))
        if not read_only:
            hosts.agreed(lambda: claims.enter_context(folder.claimed(place)))
        if hosts.leads() and (space.search == "tpe" or (space.prune and not read_only)):
            with hosts.alone():  # Optuna is slow to import, and only this needs it.
                search = importlib.import_module("caps_jax.sweeps.study").Study(
                    space, planner, trials
                )
        known = search.proposed + trials * (space.search != "tpe")
        say(*hosts.agreed(lambda: _outlook(known, search)), hardware, *notes)
        if not read_only:
            hosts.agreed(lambda: _remember(planner, known))
        queue = workers.run_all(planner, trials * (space.search != "tpe"), search)
        hosts.agreed(lambda: _conclude(planner, queue, read_only) if queue else None)


def _outlook(trials: list[Trial], search: Search) -> list[str]:
    more, left = search.trials_to_come, sum(not x.is_done(search.is_pruning) for x in trials)
    line = f"Trials: {len(trials) + more:,}, of which {left + more:,} are left to run"
    return [line, *on_recalled(trials)]


def _remember(planner: Planner, trials: list[Trial], **more: object) -> None:
    flags = {trial.name: sweepable(planner.fixed) | trial.varied for trial in trials}
    folder.remember(planner.place, flags, **more)


def _conclude(planner: Planner, queue: Queue, read_only: bool) -> None:
    place, trials, usage = planner.place, [*queue.trials.values()], queue.timesheet.as_json()
    if not trials:
        raise RunError("none of the proposed settings can run: narrow the ranges")
    ranks = results.ranking([*map(results.Outcome.of, trials)])
    if usage["most_at_once"]:
        say(timesheet.in_words(usage))
    say("", results.as_text(ranks))
    if not read_only:
        _remember(planner, trials, **{"usage": usage} if usage["most_at_once"] else {})
        spreadsheet.write(place.path, trials)
        write_text(place.path / "report.html", sweep_report.render(ranks))
        place.push(deep=False)
    say(f"Files are in {place.address}" + ", which is read-only and was not changed" * read_only)
    if not ranks[0].scores:
        raise RunError("every trial diverged or was pruned: try lower learning rates")
    say("To train the winner by itself:", _command(planner.fixed | ranks[0].settings))


def _command(settings: Settings) -> str:
    """The command line of a lone run."""
    words = ["python", "-m", "experiments.train"]
    usual = {} if "continue_from" in settings else {"dataset": Config.dataset}
    for name, value in (usual | settings).items():
        if name in ("folds", "fold"):
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no{name}")
        else:
            words += [f"--{name}={x}" for x in (value if name == "exclude" else [value])]
    return shlex.join(words)
