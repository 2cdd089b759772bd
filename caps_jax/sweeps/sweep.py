"""Runs a sweep, keeps its tables and its report current, and confirms its winner."""

import contextlib
import importlib.util
import itertools
import shlex
import time
from collections.abc import Callable, Iterator

import jax

from caps_jax.config.settings import Config
from caps_jax.runs import directories
from caps_jax.runs.directories import RunDir
from caps_jax.runs.saved import saved_runs
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import Settings, as_arguments, take
from caps_jax.sweeps import folder, report, tables, workers
from caps_jax.sweeps.comparison import Comparison
from caps_jax.sweeps.queue import Search
from caps_jax.sweeps.results import Outcome, by_setting, ranking
from caps_jax.sweeps.space import Machines, Space
from caps_jax.sweeps.study import Study
from caps_jax.sweeps.trials import FAILED, Trial, TrialPlanner, notes_on_finished
from caps_jax.training import hosts

_FIRST_NEW_SEED = 1000  # A grid of seeds that is widened later is unlikely to come this far.
_SECONDS_BETWEEN_PUSHES = 5
_SECONDS_BETWEEN_REPORTS = 20
_REPORT_SHARE = 0.05  # The most of its time that a running sweep spends on its report.


def sweep(given: Settings) -> None:
    space, given = take(Space, given)
    machines, given = take(Machines, given)
    cluster, fixed = take(hosts.Cluster, given)
    workdir = Config(workdir=fixed.pop("workdir", None)).workdir or "runs/sweep"
    if machines.ray:
        if not importlib.util.find_spec("ray"):
            raise RunError('--ray needs Ray on every node: pip install -e ".[ray]"')
        jax.config.update("jax_platforms", "cpu")  # This process leaves the chips to the trials.
        implementation = Config(implementation=fixed.pop("implementation", None)).implementation
    workers.start_alone(cluster)
    directory = directories.at(workdir)
    planner, points = TrialPlanner(fixed, directory), space.trials(fixed)
    read_only = folder.check_contents(directory)
    planned = planner.plan(points)
    with contextlib.ExitStack() as stack:
        if not read_only:
            stack.enter_context(folder.claimed(directory))
        has_study = space.search == "tpe" or (space.prune and not read_only)
        search = Study(space, planner, planned, read_only) if has_study else Search(space.prune)
        trials = [] if space.search == "tpe" else planned  # TPE's were planned only as a check.
        hardware = [] if machines.ray else [planned[0].run.program.hardware]
        notes = dict.fromkeys(note for trial in planned for note in trial.notes)
        say(*_summary(trials + search.proposed, search), *hardware, *notes)
        pool: workers.Pool = workers.Devices(planner)
        if machines.ray and not read_only:
            from caps_jax.sweeps import ray_pool  # Ray is an extra.

            options = planned, implementation, cluster.compilation_cache
            pool = stack.enter_context(ray_pool.connected(machines.ray, directory, *options))
        results = _Results(directory, lambda: trials + search.proposed, read_only)
        if not read_only:
            planner.record_flags(results.trials())
        with results.kept_current():
            errors = workers.run_all(trials, pool, search, results.refresh)
            if not results.trials():
                raise RunError("none of the proposed settings can run: narrow the ranges")
            say("", tables.as_text(comparison := results.comparison()))
            if space.confirm and not errors and comparison.rows[0].scores:
                say(comparison.conclusion(), "")
                results.confirming = _plan_confirmation(planner, comparison, space.confirm)
                if not read_only:
                    planner.record_flags(results.confirming, confirm=True)
                errors = workers.run_all(results.confirming, pool, on_poll=results.refresh)
    _conclude(results, planner, errors)


def _summary(trials: list[Trial], search: Search) -> list[str]:
    to_come, left = search.trials_to_come, sum(not x.is_done(search.is_pruning) for x in trials)
    line = f"Trials: {len(trials) + to_come:,}, of which {left + to_come:,} are left to run"
    return [line, *notes_on_finished(trials), *search.notes]


def _plan_confirmation(planner: TrialPlanner, comparison: Comparison, count: int) -> list[Trial]:
    """Plans the two best settings with seeds that no ranked trial in the folder has had.

    Under --folds, the seeds take the folds in turn. All folds have the same test split.
    """
    path = planner.directory.path
    unranked = folder.confirmations(path)
    ranked = (run for run in saved_runs(path) if run.path.name not in unranked)
    used = {run.description.training["seed"] for run in ranked}
    seeds = itertools.islice((x for x in itertools.count(_FIRST_NEW_SEED) if x not in used), count)
    best, *others = (row.rank for row in comparison.rows)
    ranks = [best, *[rank for rank in others if not rank.count(FAILED)][:1]]
    numbers = dict.fromkeys(x.varied["fold"] for x in best.outcomes if "fold" in x.varied)
    folds = [{"fold": number} for number in numbers] or [{}]
    repeats = [{"seed": seed} | fold for seed, fold in zip(seeds, itertools.cycle(folds))]
    say(f"Confirming {' against '.join(rank.label for rank in ranks)} with {count} new seeds")
    return planner.plan([rank.settings | repeat for rank in ranks for repeat in repeats])


class _Results:
    """Reads the trials' outcomes, and writes the sweep's tables and its report.

    Attributes:
        trials: Returns the trials that are ranked. A search adds to them.
        confirming: The trials of --confirm, with those of the best setting first.
    """

    def __init__(
        self, directory: RunDir, trials: Callable[[], list[Trial]], read_only: bool
    ) -> None:
        self.directory, self.trials, self.read_only = directory, trials, read_only
        self.confirming: list[Trial] = []
        self._next_push = self._next_report = time.monotonic() + _SECONDS_BETWEEN_PUSHES

    def comparison(self) -> Comparison:
        return Comparison.of(ranking([*map(Outcome.of, self.trials())]))

    def confirmation(self) -> Comparison | None:
        """The settings keep their order, so that the test split chooses nothing."""
        ranks = by_setting([*map(Outcome.of, self.confirming)])
        return Comparison.of(ranks, "test") if ranks else None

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
        if (start := time.monotonic()) > self._next_report:
            # A trial in a bucket may be replacing its local copy just now.
            with contextlib.suppress(FileNotFoundError):
                self._write(is_running=True)
            taken = time.monotonic() - start
            self._next_report = start + max(_SECONDS_BETWEEN_REPORTS, taken / _REPORT_SHARE)
        if start > self._next_push:
            self.directory.push(recursive=False)
            self._next_push = start + _SECONDS_BETWEEN_PUSHES

    def _write(self, is_running: bool) -> None:
        if self.read_only or not (trials := self.trials()):
            return
        path, comparison, confirmation = self.directory.path, self.comparison(), self.confirmation()
        tables.write_spreadsheet(path, trials)
        tables.write_comparison(path / "comparison.csv", comparison)
        if confirmation:
            tables.write_comparison(path / "confirmed.csv", confirmation)
        if not is_running:
            tables.write_out_of_fold(path, [row.rank for row in comparison.rows])
        report.write_report(path, comparison, confirmation, is_running)
        self.directory.push(recursive=False)


def _conclude(results: _Results, planner: TrialPlanner, errors: list[str]) -> None:
    """Prints the last lines, which end with what the sweep has found."""
    comparison, confirmation = results.comparison(), results.confirmation()
    best = comparison.rows[0]
    if confirmation:
        say("", tables.as_text(confirmation))
    unchanged = ", which is read-only and was not changed" if results.read_only else ""
    say("", f"Files are in {results.directory.address}{unchanged}")
    if errors:
        count = f"{len(errors)} trials" if len(errors) > 1 else "a trial"
        raise RunError(
            f"{count} failed with an error, so nothing is concluded or confirmed. The same command "
            "tries again: "
            f"{some_of(errors, 3, '; ')}"
        )
    if not best.scores:
        raise RunError("every trial diverged or was pruned: try lower learning rates")
    if "folds" in planner.fixed:
        command = _train_command(planner.fixed | best.rank.settings)
        say("To train the best setting without folds:", command)
    if not confirmation:
        say("For a figure on new seeds and the test split, add --confirm=5.")
    elif any(row.rank.count(FAILED) for row in confirmation.rows):
        say("Some of the new seeds diverged, so the figure of the others may flatter:")
    else:
        say("This is the figure for a paper, since the settings were chosen without these runs:")
    say((confirmation or comparison).conclusion())


def _train_command(settings: Settings) -> str:
    """Returns the command that trains one run with these flags, without any folds."""
    dataset = {} if "continue_from" in settings else {"dataset": Config.dataset}
    flags = {name: x for name, x in (dataset | settings).items() if name not in ("folds", "fold")}
    return shlex.join(["python", "-m", "experiments.train", *as_arguments(flags)])
