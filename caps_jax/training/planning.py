"""From flags to runs: their data, their defaults, and the folders that already hold them.

A run that exists keeps the edition of the rules by which its data was read and its defaults chosen.
"""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from caps_jax.data.dataset import Dataset
from caps_jax.data.load import name_of_source
from caps_jax.extensions import names
from caps_jax.models import saved
from caps_jax.storage import places
from caps_jax.support.errors import RunError
from caps_jax.training import continuing, hosts, recipes
from caps_jax.training.config import Config
from caps_jax.training.identity import Settings, folder_name, key_of

Load = Callable[[Config, int], Dataset]

RUNS = Path("runs")

_OLDER_RULES = (
    "This was begun by release 0.1, and keeps how that read the data and chose the defaults. "
    "Today's rules differ for it: give a new --workdir to use them"
)


class Plan(NamedTuple):
    """A run to be made. `config.workdir` is its folder, and `notes` name any idle flags."""

    given: Settings
    config: Config
    dataset: Dataset
    notes: list[str]


class Saved(NamedTuple):
    path: Path
    description: saved.Description
    edition: int


def resolve(given: Settings) -> tuple[Config, Dataset]:
    """Loads the data of one run, and fills in the flags that were not given."""
    workdir = Config.of(given).workdir
    if place := workdir and places.at(workdir):
        hosts.agreed(place.peek)
    runs = hosts.agreed(lambda: _read([place.path]) if place else saved_runs(RUNS))
    ((_, config, dataset, notes),) = _choose([given], runs, RUNS, recipes.load_for)
    config = dataclasses.replace(config, workdir=workdir or config.workdir)
    return config, dataclasses.replace(dataset, notes=(*dataset.notes, *notes))


def resolve_all(each: Sequence[Settings], folder: Path, load: Load) -> list[Plan]:
    """The runs of a sweep's folder, all under one edition. The same run is planned once."""
    runs = hosts.agreed(lambda: saved_runs(folder))
    return _choose(each, runs, folder, load)


def _choose(each: Sequence[Settings], runs: list[Saved], folder: Path, load: Load) -> list[Plan]:
    """Today's edition, unless the first one finds more of the saved runs."""
    expanded, paths = [*map(continuing.expanded, each)], {str(run.path) for run in runs}

    def plans_under(edition: int) -> list[Plan]:
        datasets: dict[tuple[object, ...], Dataset] = {}
        plans = []
        for given, settings in zip(each, expanded, strict=True):
            source = data_key(flags := Config.of(settings))
            dataset = datasets[source] = datasets.get(source) or load(flags, edition)
            config = recipes.with_defaults(settings, dataset)
            if config.continue_from:
                continuing.check(config, dataset)
            plans.append(Plan(given, config, dataset, recipes.unused(given, config, dataset)))
        return _placed(plans, runs, folder)

    def found(plans: list[Plan]) -> set[str]:
        return paths & {str(plan.config.workdir) for plan in plans}

    try:
        plans, refusal = plans_under(saved.EDITION), None
    except RunError as error:
        plans, refusal = [], error
    claimed = found(plans)
    old = [run for run in runs if run.edition == 1 and str(run.path) not in claimed]
    if (refusal or len(claimed) < len(plans)) and any(_could_be(r, x) for r in old for x in each):
        with contextlib.suppress(RunError):
            if len(found(older := plans_under(1))) > len(claimed):
                return [plan._replace(notes=[*plan.notes, _OLDER_RULES]) for plan in older]
    if refusal:
        raise refusal
    return plans


def _placed(plans: list[Plan], runs: list[Saved], folder: Path) -> list[Plan]:
    """Gives each the folder that its very flags made, or else any that holds the same run."""
    by_identity = collections.defaultdict(list)
    for run in runs:
        by_identity[key_of(run.description)].append(run)
    placed: dict[Path, Plan] = {}
    for plan in plans:
        description = plan.config.describe(plan.dataset)
        new = Saved(folder / folder_name(description), description, plan.dataset.edition)
        same = by_identity[key_of(description)] = by_identity[key_of(description)] or [new]
        path = next((run for run in same if run.description == description), same[0]).path
        config = dataclasses.replace(plan.config, workdir=str(path))
        notes = placed[path].notes + plan.notes if path in placed else plan.notes
        placed[path] = placed.get(path, plan._replace(config=config))._replace(notes=notes)
    return list(placed.values())


def _could_be(run: Saved, given: Settings) -> bool:
    """Whether it is worth reading the data again, to see if these flags made the run."""
    theirs = run.description.arguments | run.description.training
    named = name_of_source(given.get("dataset", Config.dataset)) in theirs["dataset"]
    numbers = {flag: x for flag, x in given.items() if not isinstance(x, str)}
    return (named or "workdir" in given) and all(theirs.get(k, x) == x for k, x in numbers.items())


def data_key(config: Config) -> tuple[object, ...]:
    """Runs with the same key and edition have the same data."""
    stem = names.is_pretrained(config.part_named("stem")) and config.stem  # It sets the size.
    return stem, config.has_masks, *(getattr(config, name) for name in recipes.DATA_SETTINGS)


def saved_runs(folder: Path) -> list[Saved]:
    """The runs in it that are named by their hash."""
    return _read(sorted(x for x in folder.glob("*") if re.search("-[0-9a-f]{12}$", x.name)))


def _read(paths: Iterable[Path]) -> list[Saved]:
    runs = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # It is named if a run is to go there.
            runs.append(Saved(path, saved.read_description(path), saved.read_edition(path)))
    return runs
