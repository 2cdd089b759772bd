"""Runs a sweep, keeps its tables and its report current, and confirms its winner."""

import contextlib
import dataclasses
import importlib.util
import itertools
import shlex
import time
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
from caps_jax.sweeps.queue import TrialLogger, is_done
from caps_jax.sweeps.report import Comparisons
from caps_jax.sweeps.results import Outcome, by_setting, ranking
from caps_jax.sweeps.space import Machines, Space, label_of, without_repeats
from caps_jax.sweeps.study import notes_on_tpe, open_studies
from caps_jax.sweeps.trials import FAILED, FINISHED, Trial, TrialPlanner, notes_on_finished
from caps_jax.training import hosts, results
from caps_jax.training.run import Run

_FIRST_NEW_SEED = 1000  # A grid of seeds that is widened later is unlikely to come this far.
_NOT_PASSED_ON = "folds", "fold", "keep_checkpoints"
_SECONDS_BETWEEN_PUSHES = 5
_SECONDS_BETWEEN_REPORTS = 20
_REPORT_SHARE = 0.05  # The most of its time that a running sweep spends on its report.
_FOR_A_PAPER = "This is the figure for a paper, since the settings were chosen without these runs:"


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
    points = space.trials(fixed)
    read_only = folder.check_contents(directory)
    planner = TrialPlanner({"keep_checkpoints": 1} | fixed, directory)
    planned = planner.plan(points)
    _check_methods(space, space.methods(space.axes(fixed)), planned)
    with contextlib.ExitStack() as stack:
        if not read_only:
            stack.enter_context(folder.claimed(directory))
        running = _Sweep(space, planner, planned, read_only)
        hardware = [] if machines.ray else [planned[0].run.program.hardware]
        notes = dict.fromkeys(note for trial in planned for note in trial.notes)
        say(*running.summary(), *hardware, *notes)
        pool: workers.Pool = workers.Devices(planner)
        if machines.ray and not read_only:
            from caps_jax.sweeps import ray_pool  # Ray is an extra.

            cache = cluster.compilation_cache
            joined = ray_pool.connected(machines.ray, directory, planned, implementation, cache)
            pool = stack.enter_context(joined)
        errors = running.run(pool, logger)
    return running.conclude(errors)


def _check_methods(space: Space, methods: list[Settings], planned: list[Trial]) -> None:
    """Refuses methods that would be compared with themselves."""
    for trial in planned:
        if space.compare in trial.unused:
            others = f" with {trial.label}" if without_repeats(trial.varied) else ""
            raise RunError(f"--{space.compare} has no effect{others}, so it cannot be compared")
    for method in methods:  # Of the points that give one run, only the first is planned.
        if not any(trial.is_of(method) for trial in planned):
            raise RunError(f"{label_of(method)} gives the same runs as an earlier value: drop it")


class _Sweep:
    """Runs and confirms a sweep's trials, and keeps its tables and its report current.

    Its folder must have been claimed, unless it is `read_only`.
    """

    def __init__(
        self, space: Space, planner: TrialPlanner, planned: list[Trial], read_only: bool
    ) -> None:
        self._space, self._planner, self._read_only = space, planner, read_only
        self._directory = planner.directory
        self._studies = open_studies(space, planner, planned, read_only)
        self._planned = [] if space.search == "tpe" else planned  # TPE's were only a check.
        self._confirming: list[Trial] = []  # Those of the first row come first.
        self._reported: set[str] = set()  # The trials that have a report of their own.
        self._next_push = self._next_report = 0.0

    @property
    def _trials(self) -> list[Trial]:
        """The trials that are ranked. A search adds to them."""
        return self._planned + [trial for study in self._studies for trial in study.proposed]

    def summary(self) -> list[str]:
        """Returns the lines with which the command begins."""
        trials, outdated = self._trials, self._planner.outdated
        to_come = sum(study.trials_to_come for study in self._studies)
        left = to_come + sum(not is_done(trial, self._studies) for trial in trials)
        lines = [f"Trials: {len(trials) + to_come:,}, of which {left:,} are left to run"]
        if outdated:
            changed = sorted({name for names in outdated.values() for name in names})
            lines.append(
                f"{some_of(changed)} {'have' if len(changed) > 1 else 'has'} changed since "
                f"{len(outdated):,} of the folder's trials ran. Those are left out"
            )
        lines += notes_on_finished(trials)
        if self._space.search == "tpe":
            lines += notes_on_tpe(self._space.draws, self._studies)
        return lines

    def run(self, pool: workers.Pool, logger: TrialLogger | None) -> list[str]:
        """Returns a line for each trial that raised. It writes the files however it ends."""
        self._next_push = self._next_report = time.monotonic() + _SECONDS_BETWEEN_PUSHES
        if not self._read_only:
            self._planner.record_flags(self._trials)
        try:
            errors = self._rank_and_confirm(pool, logger)
        except BaseException:
            with contextlib.suppress(OSError, RunError):  # The first error is the one to report.
                self._write(is_running=False)
            raise
        self._write(is_running=False)
        return errors

    def conclude(self, errors: list[str]) -> FinishedSweep:
        """Prints the last lines, which end with what the sweep has found."""
        found, fixed, address = self._comparisons(), self._planner.fixed, self._directory.address
        best = found.ranking.ranks[0]
        if found.confirmation:
            say("", tables.as_text(found.confirmation))
        unchanged = ", which is read-only and was not changed" if self._read_only else ""
        say("", f"Files are in {address}{unchanged}")
        if errors:
            count = f"{len(errors)} trials" if len(errors) > 1 else "a trial"
            raise RunError(
                f"{count} failed with an error, so nothing is concluded or confirmed. The same "
                f"command tries again: {some_of(errors, 3, '; ')}"
            )
        if not best.scores:
            raise RunError("every trial diverged or was pruned: try lower learning rates")
        if "folds" in fixed:
            say("To train the best setting without folds:", _train_command(fixed | best.settings))
        if all(results.NOT_LEARNT in x.scores for x in best.outcomes):
            say("Even the best setting is no better than a constant answer.")
        names = found.ranking.flag_names
        for role in ROLES:
            if role in names and len(names) > 1 and not found.methods:
                say(f"To compare each {role} at its own best setting, add --compare={role}.")
        if not found.confirmation:
            say("For a figure on new seeds and the test split, add --confirm=5.")
        elif any(rank.count(FAILED) for rank in found.confirmation.ranks):
            say("Some of the new seeds diverged, so the figure of the others may flatter:")
        else:
            say(_FOR_A_PAPER)
        say(found.final.conclusion())
        rows = tables.as_records(found.in_validation)
        return FinishedSweep(directories.as_given(address), rows, found.final.conclusion())

    def _rank_and_confirm(self, pool: workers.Pool, logger: TrialLogger | None) -> list[str]:
        """Runs the trials and prints their ranking. Unless one has raised, it runs --confirm."""
        errors = workers.run_all(self._planned, pool, self._studies, self._refresh, logger)
        if not self._trials:
            raise RunError("none of the proposed settings can run: narrow the ranges")
        self._complete(self._trials)
        found = self._comparisons()
        say("", tables.as_text(found.ranking))
        if found.methods:
            say("", "Each method at its best setting:", tables.as_text(found.methods))
        if self._space.confirm and not errors and found.in_validation.ranks[0].scores:
            say(found.in_validation.conclusion(), "")
            self._confirming = self._plan_confirmation(found.in_validation, self._space.confirm)
            if not self._read_only:
                self._planner.record_flags(self._confirming, confirm=True)
            errors = workers.run_all(self._confirming, pool, on_poll=self._refresh, logger=logger)
            self._complete(self._confirming)
        # One trial of the best setting gets a report, or one of each method's best.
        for rank in found.methods.ranks if found.methods else found.ranking.ranks[:1]:
            name = next((x.name for x in rank.outcomes if x.status == FINISHED), None)
            if name:
                self._finish(next(x for x in self._trials if x.name == name), is_trial=False)
                self._reported.add(name)
        return errors

    def _plan_confirmation(self, comparison: Comparison, count: int) -> list[Trial]:
        """Plans each method, or the two best settings, with seeds that no ranked trial has had.

        Under --folds, the seeds take the folds in turn. All folds have the same test split.
        """
        planner, trials = self._planner, {trial.name: trial for trial in self._trials}
        unranked = folder.read(self._directory.path).confirmations | planner.outdated.keys()
        ranked = (run for run in planner.saved if run.path.name not in unranked)
        used = {run.description.training["seed"] for run in ranked}
        used |= {trial.run.config.seed for trial in trials.values()}
        unused = (seed for seed in itertools.count(_FIRST_NEW_SEED) if seed not in used)
        first, *others = comparison.ranks
        if comparison.method:
            ranks = [first, *(rank for rank in others if rank.scores)]
        else:
            sound = [rank for rank in others if not rank.count(FAILED)]
            ranks = [first, *sound[:1]]
        numbers = dict.fromkeys(x.varied["fold"] for x in first.outcomes if "fold" in x.varied)
        folds = itertools.cycle([{"fold": number} for number in numbers] or [{}])
        repeats = [{"seed": next(unused)} | next(folds) for _ in range(count)]
        say(f"Confirming {' against '.join(rank.label for rank in ranks)} with {count} new seeds")
        points = [trials[rank.outcomes[0].name].point for rank in ranks]
        return planner.plan([point | repeat for point in points for repeat in repeats])

    def _comparisons(self) -> Comparisons:
        """A confirmation's settings keep their order, so that the test split chooses nothing."""
        ranks = ranking([Outcome.of(trial) for trial in self._trials])
        method, methods = self._space.compare, None
        if method:
            values = self._space.axes(self._planner.fixed).grids[method]
            methods = Comparison.of(best_of_each_method(ranks, method, values), method, len(ranks))
        confirmed = by_setting([Outcome.of(trial) for trial in self._confirming])
        confirmation = Comparison.on_test(confirmed, method) if confirmed else None
        return Comparisons(Comparison.of(ranks), methods, confirmation)

    def _complete(self, trials: list[Trial]) -> None:
        """Writes what finished trials lack, as after another --monitor or an earlier release."""
        for trial in trials:
            if trial.run.folder.has_ended() and results.missing_files(trial.run, is_trial=True):
                say(f"Scoring {trial.label} again, for files that its folder lacks")
                self._finish(trial, is_trial=True)

    def _finish(self, trial: Trial, is_trial: bool) -> None:
        """Writes any files that a finished trial lacks, as a trial or else as a lone run."""
        if not results.missing_files(trial.run, is_trial):
            return
        planned, directory = trial.run, self._directory / trial.name
        run = Run(planned.config, planned.description, planned.program, directory)
        with run.opened(lambda: bool(results.missing_files(run, is_trial))):
            if results.missing_files(run, is_trial):  # A bucket's files have only now been fetched.
                results.finish(run, is_trial)
        directory.release()

    def _refresh(self) -> None:
        """Writes the files, and uploads those and the study's journal, if either is due."""
        start = time.monotonic()
        if start > self._next_report:
            # A trial in a bucket may be replacing its local copy just now.
            with contextlib.suppress(FileNotFoundError):
                self._write(is_running=True)
            taken = time.monotonic() - start
            self._next_report = start + max(_SECONDS_BETWEEN_REPORTS, taken / _REPORT_SHARE)
        if start > self._next_push:
            self._directory.push(recursive=False)
            self._next_push = start + _SECONDS_BETWEEN_PUSHES

    def _write(self, is_running: bool) -> None:
        if self._read_only or not self._trials:
            return
        path, found = self._directory.path, self._comparisons()
        tables.write_spreadsheet(path, self._trials[0], self._planner.outdated)
        tables.write_comparison(path / "comparison.csv", found.in_validation)
        if found.confirmation:
            tables.write_comparison(path / "confirmed.csv", found.confirmation)
        elif self._planner.outdated:
            (path / "confirmed.csv").unlink(missing_ok=True)
        if not is_running:
            tables.write_out_of_fold(path, found.ranking.outcomes)
        paper.write_tables(path, found.final)
        report.write_report(path, found, is_running, self._reported)
        self._directory.push(recursive=False)


def _train_command(settings: Settings) -> str:
    """Returns the command that trains one run with these flags, without any folds."""
    dataset = {} if "continue_from" in settings else {"dataset": Config.dataset}
    flags = {name: x for name, x in (dataset | settings).items() if name not in _NOT_PASSED_ON}
    return shlex.join(["python", "-m", "experiments.train", *as_arguments(flags)])
