"""Runs a sweep, keeps its tables and its report current, and confirms its winner."""

import contextlib
import dataclasses
import importlib.util
import itertools
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from caps_jax.config.settings import Config
from caps_jax.config.user_code import ROLES
from caps_jax.runs import directories
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import Settings, as_arguments, take
from caps_jax.sweeps import folder, paper, report, tables, workers
from caps_jax.sweeps.comparison import Comparison, best_of_each_method
from caps_jax.sweeps.queue import Search, TrialLogger
from caps_jax.sweeps.report import Comparisons
from caps_jax.sweeps.results import Outcome, by_setting, ranking
from caps_jax.sweeps.space import Machines, Space, without_repeats
from caps_jax.sweeps.study import Studies
from caps_jax.sweeps.trials import FAILED, FINISHED, Trial, TrialPlanner, notes_on_finished
from caps_jax.training import hosts, results
from caps_jax.training.run import Run

_FIRST_NEW_SEED = 1000  # A grid of seeds that is widened later is unlikely to come this far.
_NOT_PASSED_ON = "folds", "fold", "keep_checkpoints"
_SECONDS_BETWEEN_PUSHES = 5
_SECONDS_BETWEEN_REPORTS = 20
_REPORT_SHARE = 0.05  # The most of its time that a running sweep spends on its report.


@dataclasses.dataclass(frozen=True)
class FinishedSweep:
    """What `sweep` returns.

    Attributes:
        path: The sweep's folder, or its address in a bucket.
        comparison: The rows of comparison.csv, each a dict by the names of its columns.
        conclusion: The sentence with which the command ends.
    """

    path: Path | str
    comparison: list[dict[str, Any]]
    conclusion: str


def sweep(given: Settings, logger: TrialLogger | None = None) -> FinishedSweep:
    """Runs what is left of a sweep, writes its files, and prints what it has found."""
    space, given = take(Space, given)
    machines, given = take(Machines, given)
    cluster, fixed = take(hosts.Cluster, given)
    workdir = Config(workdir=fixed.pop("workdir", None)).workdir or "runs/sweep"
    if machines.ray:
        if not importlib.util.find_spec("ray"):
            raise RunError('--ray needs Ray on every node: pip install -e ".[ray]"')
        machines.choose_platform()
        implementation = Config(implementation=fixed.pop("implementation", None)).implementation
    workers.start_alone(cluster)
    directory = directories.at(workdir)
    planner = TrialPlanner({"keep_checkpoints": 1} | fixed, directory)
    points = space.trials(fixed)
    read_only = folder.check_contents(directory)
    planned = planner.plan(points)
    _check_methods(space, planned)
    with contextlib.ExitStack() as stack:
        if not read_only:
            stack.enter_context(folder.claimed(directory))
        has_study = space.search == "tpe" or space.prune
        search = Studies(space, planner, planned, read_only) if has_study else Search()
        trials = [] if space.search == "tpe" else planned  # TPE's were planned only as a check.
        hardware = [] if machines.ray else [planned[0].run.program.hardware]
        notes = dict.fromkeys(note for trial in planned for note in trial.notes)
        say(*_summary(trials + search.proposed, search, planner), *hardware, *notes)
        pool: workers.Pool = workers.Devices(planner)
        if machines.ray and not read_only:
            from caps_jax.sweeps import ray_pool  # Ray is an extra.

            cache = cluster.compilation_cache
            joined = ray_pool.connected(machines.ray, directory, planned, implementation, cache)
            pool = stack.enter_context(joined)
        state = _State(space, planner, lambda: trials + search.proposed, read_only)
        if not read_only:
            planner.record_flags(state.trials())
        with state.kept_current():
            errors = workers.run_all(trials, pool, search, state.refresh, logger)
            errors = _rank_and_confirm(state, errors, pool, logger)
    return _conclude(state, errors)


def _rank_and_confirm(
    state: "_State", errors: list[str], pool: workers.Pool, logger: TrialLogger | None
) -> list[str]:
    """Prints the ranking, and runs --confirm if there are no `errors`. Returns all errors."""
    if not state.trials():
        raise RunError("none of the proposed settings can run: narrow the ranges")
    state.complete(state.trials())
    found = state.comparisons()
    say("", tables.as_text(found.ranking))
    if found.methods:
        say("", "Each method at its best setting:", tables.as_text(found.methods))
    if state.space.confirm and not errors and found.in_validation.rows[0].scores:
        say(found.in_validation.conclusion(), "")
        state.confirming = _plan_confirmation(state, found.in_validation, state.space.confirm)
        if not state.read_only:
            state.planner.record_flags(state.confirming, confirm=True)
        errors = workers.run_all(state.confirming, pool, on_poll=state.refresh, logger=logger)
        state.complete(state.confirming)
    state.report_winners(found)
    return errors


def _check_methods(space: Space, planned: list[Trial]) -> None:
    """Refuses methods that would be compared with themselves."""
    for trial in planned:
        if space.compare in trial.unused:
            others = f" with {trial.label}" if without_repeats(trial.varied) else ""
            raise RunError(f"--{space.compare} has no effect{others}, so it cannot be compared")


def _summary(trials: list[Trial], search: Search, planner: TrialPlanner) -> list[str]:
    to_come, left = search.trials_to_come, sum(not search.is_done(trial) for trial in trials)
    lines = [f"Trials: {len(trials) + to_come:,}, of which {left + to_come:,} are left to run"]
    if planner.outdated:
        changed = sorted({name for names in planner.outdated.values() for name in names})
        lines.append(
            f"{some_of(changed)} {'have' if len(changed) > 1 else 'has'} changed since "
            f"{len(planner.outdated):,} of the folder's trials ran. Those are left out"
        )
    return [*lines, *notes_on_finished(trials), *search.notes]


def _plan_confirmation(state: "_State", comparison: Comparison, count: int) -> list[Trial]:
    """Plans each method, or the two best settings, with seeds that no ranked trial has had.

    Under --folds, the seeds take the folds in turn. All folds have the same test split.
    """
    planner, trials = state.planner, {trial.name: trial for trial in state.trials()}
    unranked = folder.confirmations(planner.directory.path) | planner.outdated.keys()
    used = {x.description.training["seed"] for x in planner.saved if x.path.name not in unranked}
    used |= {trial.run.config.seed for trial in trials.values()}
    seeds = itertools.islice((x for x in itertools.count(_FIRST_NEW_SEED) if x not in used), count)
    first, *others = (row.rank for row in comparison.rows)
    if comparison.method:
        ranks = [first, *(rank for rank in others if rank.scores)]
    else:
        sound = [rank for rank in others if not rank.count(FAILED)]
        ranks = [first, *sound[:1]]
    numbers = dict.fromkeys(x.varied["fold"] for x in first.outcomes if "fold" in x.varied)
    folds = [{"fold": number} for number in numbers] or [{}]
    repeats = [{"seed": seed} | fold for seed, fold in zip(seeds, itertools.cycle(folds))]
    say(f"Confirming {' against '.join(rank.label for rank in ranks)} with {count} new seeds")
    points = [trials[rank.outcomes[0].name].point for rank in ranks]
    return planner.plan([point | repeat for point in points for repeat in repeats])


class _State:
    """Reads the trials' outcomes, and writes the sweep's tables and its report.

    Attributes:
        trials: Returns the trials that are ranked. A search adds to them.
        confirming: The trials of --confirm, with those of the first row first.
    """

    def __init__(
        self,
        space: Space,
        planner: TrialPlanner,
        trials: Callable[[], list[Trial]],
        read_only: bool,
    ) -> None:
        self.space, self.planner, self.trials, self.read_only = space, planner, trials, read_only
        self.confirming: list[Trial] = []
        self._reported: set[str] = set()
        self._next_push = self._next_report = time.monotonic() + _SECONDS_BETWEEN_PUSHES

    def comparisons(self) -> Comparisons:
        """A confirmation's settings keep their order, so that the test split chooses nothing."""
        ranks = ranking([Outcome.of(trial) for trial in self.trials()])
        method, methods = self.space.compare, None
        if method:
            values = self.space.axes(self.planner.fixed).grids[method]
            methods = Comparison.of(best_of_each_method(ranks, method, values), method, len(ranks))
        confirmed = by_setting([Outcome.of(trial) for trial in self.confirming])
        confirmation = Comparison.on_test(confirmed, method) if confirmed else None
        return Comparisons(Comparison.of(ranks), methods, confirmation)

    def complete(self, trials: list[Trial]) -> None:
        """Writes what finished trials lack, as after another --monitor or an earlier release."""
        for trial in trials:
            if trial.run.folder.has_ended() and results.missing_files(trial.run, is_trial=True):
                say(f"Scoring {trial.label} again, for files that its folder lacks")
                self._finish(trial, is_trial=True)

    def report_winners(self, found: Comparisons) -> None:
        """Draws the report of one trial of the best setting, or of each method's best."""
        trials = {trial.name: trial for trial in self.trials()}
        rows = found.methods.rows if found.methods else found.ranking.rows[:1]
        for row in rows:
            name = next((x.name for x in row.rank.outcomes if x.status == FINISHED), None)
            if name is None:
                continue
            if results.missing_files(trials[name].run, is_trial=False):
                self._finish(trials[name], is_trial=False)
            self._reported.add(name)

    @contextlib.contextmanager
    def kept_current(self) -> Iterator[None]:
        """Writes the files at the end of the block, however that ends."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError, RunError):  # The first error is the one to report.
                self._write(is_running=False)
            raise
        self._write(is_running=False)

    def refresh(self) -> None:
        """Writes the files, and uploads those and the study's journal, if either is due."""
        start = time.monotonic()
        if start > self._next_report:
            # A trial in a bucket may be replacing its local copy just now.
            with contextlib.suppress(FileNotFoundError):
                self._write(is_running=True)
            taken = time.monotonic() - start
            self._next_report = start + max(_SECONDS_BETWEEN_REPORTS, taken / _REPORT_SHARE)
        if start > self._next_push:
            self.planner.directory.push(recursive=False)
            self._next_push = start + _SECONDS_BETWEEN_PUSHES

    def _finish(self, trial: Trial, is_trial: bool) -> None:
        planned, directory = trial.run, self.planner.directory / trial.name
        run = Run(planned.config, planned.description, planned.program, directory)
        with run.opened(lambda: bool(results.missing_files(run, is_trial))):
            if results.missing_files(run, is_trial):  # A bucket's files have only now been fetched.
                results.finish(run, is_trial)
        directory.release()

    def _write(self, is_running: bool) -> None:
        trials = self.trials()
        if self.read_only or not trials:
            return
        path, found = self.planner.directory.path, self.comparisons()
        tables.write_spreadsheet(path, trials, self.planner.outdated)
        tables.write_comparison(path / "comparison.csv", found.in_validation)
        if found.confirmation:
            tables.write_comparison(path / "confirmed.csv", found.confirmation)
        elif self.planner.outdated:
            (path / "confirmed.csv").unlink(missing_ok=True)
        if not is_running:
            tables.write_out_of_fold(path, [row.rank for row in found.ranking.rows])
        paper.write_tables(path, found.final)
        report.write_report(path, found, is_running, self._reported)
        self.planner.directory.push(recursive=False)


def _conclude(state: _State, errors: list[str]) -> FinishedSweep:
    """Prints the last lines, which end with what the sweep has found."""
    found, fixed, directory = state.comparisons(), state.planner.fixed, state.planner.directory
    best = found.ranking.rows[0]
    if found.confirmation:
        say("", tables.as_text(found.confirmation))
    unchanged = ", which is read-only and was not changed" if state.read_only else ""
    say("", f"Files are in {directory.address}{unchanged}")
    if errors:
        count = f"{len(errors)} trials" if len(errors) > 1 else "a trial"
        raise RunError(
            f"{count} failed with an error, so nothing is concluded or confirmed. The same command "
            f"tries again: {some_of(errors, 3, '; ')}"
        )
    if not best.scores:
        raise RunError("every trial diverged or was pruned: try lower learning rates")
    if "folds" in fixed:
        say("To train the best setting without folds:", _train_command(fixed | best.rank.settings))
    if all(results.NOT_LEARNT in x.scores for x in best.rank.outcomes):
        say("Even the best setting is no better than a constant answer.")
    names = tables.flag_names(found.ranking)
    for role in ROLES:
        if role in names and len(names) > 1 and not found.methods:
            say(f"To compare each {role} at its own best setting, add --compare={role}.")
    if not found.confirmation:
        say("For a figure on new seeds and the test split, add --confirm=5.")
    elif any(row.rank.count(FAILED) for row in found.confirmation.rows):
        say("Some of the new seeds diverged, so the figure of the others may flatter:")
    else:
        say("This is the figure for a paper, since the settings were chosen without these runs:")
    say(found.final.conclusion())
    rows = tables.as_records(found.in_validation)
    return FinishedSweep(directories.as_given(directory.address), rows, found.final.conclusion())


def _train_command(settings: Settings) -> str:
    """Returns the command that trains one run with these flags, without any folds."""
    dataset = {} if "continue_from" in settings else {"dataset": Config.dataset}
    flags = {name: x for name, x in (dataset | settings).items() if name not in _NOT_PASSED_ON}
    return shlex.join(["python", "-m", "experiments.train", *as_arguments(flags)])
