"""Runs a sweep, and writes its table and its report."""

import contextlib
import shlex

from caps_jax.config.settings import Config
from caps_jax.runs import directories
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, as_arguments, take
from caps_jax.sweeps import folder, report, results, workers
from caps_jax.sweeps.queue import Queue, Search
from caps_jax.sweeps.space import Space
from caps_jax.sweeps.study import Study
from caps_jax.sweeps.trials import Trial, TrialPlanner, notes_on_finished
from caps_jax.training import hosts


def sweep(given: Settings) -> None:
    space, given = take(Space, given)
    workdir = Config(workdir=given.pop("workdir", None)).workdir or "runs/sweep"
    with hosts.connected(given) as fixed, contextlib.ExitStack() as claims:
        directory = directories.at(workdir)
        planner = TrialPlanner(fixed, directory)
        points = space.trials(fixed)
        hosts.check_same((points, space), "their trials")
        read_only = hosts.run_on_primary_and_broadcast(lambda: folder.check_contents(directory))
        trials, search = planner.plan(points), Search(space.prune)
        notes = dict.fromkeys(note for trial in trials for note in trial.notes)
        hardware = trials[0].run.program.hardware
        if not read_only:
            claim = folder.claimed(directory)
            hosts.run_on_primary_and_broadcast(lambda: claims.enter_context(claim))
        if hosts.is_primary() and (space.search == "tpe" or (space.prune and not read_only)):
            with hosts.single_process():
                search = Study(space, planner, trials)
        if space.search == "tpe":
            trials = []  # They were planned only to check the grids and the ranges.
        known = search.proposed + trials
        say(*hosts.run_on_primary_and_broadcast(lambda: _summary(known, search)), hardware, *notes)
        if not read_only:
            hosts.run_on_primary_and_broadcast(lambda: planner.record_flags(known))
        queue = workers.run_all(planner, trials, search)
        hosts.run_on_primary_and_broadcast(lambda: _write_results(planner, queue, read_only))


def _summary(trials: list[Trial], search: Search) -> list[str]:
    to_come, left = search.trials_to_come, sum(not x.is_done(search.is_pruning) for x in trials)
    line = f"Trials: {len(trials) + to_come:,}, of which {left + to_come:,} are left to run"
    return [line, *notes_on_finished(trials)]


def _write_results(planner: TrialPlanner, queue: Queue | None, read_only: bool) -> None:
    directory, trials = planner.directory, [*queue.trials.values()] if queue else []
    if not trials:
        raise RunError("none of the proposed settings can run: narrow the ranges")
    ranks = results.ranking([*map(results.Outcome.of, trials)])
    say("", results.as_text(ranks))
    if not read_only:
        report.write_spreadsheet(directory.path, trials)
        report.write_out_of_fold(directory.path, ranks)
        report.write_report(directory.path, ranks)
        directory.push(recursive=False)
    unchanged = ", which is read-only and was not changed" if read_only else ""
    say(f"Files are in {directory.address}{unchanged}")
    if not ranks[0].scores:
        raise RunError("every trial diverged or was pruned: try lower learning rates")
    say("To train the winner by itself:", _train_command(planner.fixed | ranks[0].settings))


def _train_command(settings: Settings) -> str:
    """Returns the command that trains one run with these flags, without any folds."""
    dataset = {} if "continue_from" in settings else {"dataset": Config.dataset}
    flags = {name: x for name, x in (dataset | settings).items() if name not in ("folds", "fold")}
    return shlex.join(["python", "-m", "experiments.train", *as_arguments(flags)])
