"""Turns a command's flags into a run: its data, its resolved settings and its folder."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from caps_jax.config import defaults, networks, recipes
from caps_jax.config.settings import DATA, NETWORK, TRAINING, Config
from caps_jax.data.dataset import Dataset
from caps_jax.data.load import load, load_like
from caps_jax.data.source import Reading
from caps_jax.data.split_record import SplitRecord
from caps_jax.runs import directories, records
from caps_jax.runs.description import Description, folder_name, identity_key, unused_settings
from caps_jax.runs.saved import SavedRun, saved_runs
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, as_arguments, names_of, values_of
from caps_jax.tasks.registry import TASKS
from caps_jax.training import hosts
from caps_jax.training.predecessor import Predecessor, check_continuation, open_predecessor

RUNS = Path("runs")


class Plan(NamedTuple):
    """A run that is ready to be trained. `notes` tell the user of flags that have no effect."""

    config: Config
    dataset: Dataset
    description: Description
    notes: list[str]

    def at(self, folder: Path) -> "Plan":
        return self._replace(config=dataclasses.replace(self.config, workdir=str(folder)))


def plan_run(flags: Settings, dataset: Dataset | None = None) -> Plan:
    """Plans one run. Without --workdir, it gets the folder in runs/ that holds it, or a new one.

    A `dataset` is used in place of the one that the flags name.
    """
    workdir = Config.of(flags).workdir
    saved = hosts.run_on_primary_and_broadcast(lambda: _run_in(workdir)) if workdir else None
    if not (dataset or saved or flags.keys() & {"dataset", "continue_from"}):
        raise RunError("give --dataset: mnist, tfds:NAME, a folder, a .csv or an .npz")
    plan = RunPlanner(dataset).plan(flags, saved)
    if not workdir:
        known = hosts.run_on_primary_and_broadcast(lambda: folders_by_identity(saved_runs(RUNS)))
        new = RUNS / folder_name(plan.description)
        plan = plan.at(known.get(identity_key(plan.description), new))
    return plan


def folders_by_identity(runs: list[SavedRun]) -> dict[str, Path]:
    return {identity_key(run.description): run.path for run in reversed(runs)}


def reading_of(config: Config) -> Reading:
    """Returns how the run's data is read."""
    names = [name for name in names_of(Reading) if name in DATA]
    return Reading(masks=TASKS[str(config.task)].reads_masks, **values_of(config, names))


class RunPlanner:
    """Plans runs, and reads each data set and each earlier run only once for all of them.

    A `dataset` is used for every run, in place of the one that its flags name.
    """

    def __init__(self, dataset: Dataset | None = None) -> None:
        self._fixed_dataset = dataset
        self._datasets: dict[Any, Dataset] = {}
        self._restored: dict[Any, Dataset | None] = {}
        self._predecessors: dict[Any, Predecessor] = {}

    def plan(self, flags: Settings, saved: SavedRun | None = None) -> Plan:
        """Resolves the flags. It raises RunError if they cannot run, and it writes nothing.

        A setting that the flags leave out is taken from `saved`, which is the run that is to be
        resumed, or else from an --init_from or --continue_from run, or else from the defaults.
        """
        earlier = self._predecessor(flags)
        inherited = saved.settings(flags) if saved else earlier.settings if earlier else {}
        settings = {name: x for name, x in inherited.items() if name in DATA}
        settings |= defaults.choose_model(flags, inherited)
        dataset = self._fixed_dataset or self._dataset(flags, settings, saved, earlier)
        config = defaults.resolve(settings, dataset)

        init_digest = earlier.digest if earlier else None
        if saved and not (earlier and saved.description.init_digest):
            init_digest = saved.description.init_digest
        description = Description.of(config, dataset, init_digest)
        if earlier and config.continue_from:
            check_continuation(earlier, description, config.total_steps(dataset.train.size))
        notes = _on_unused_flags(flags, config, description, dataset)
        if saved:
            notes += _on_inherited_settings(flags, config, dataset, saved)
        return Plan(config, dataset, description, notes)

    def _predecessor(self, flags: Settings) -> Predecessor | None:
        key = flags.get("init_from"), flags.get("continue_from")
        if any(key) and key not in self._predecessors:
            opened = hosts.run_on_primary_and_broadcast(lambda: open_predecessor(flags))
            self._predecessors[key] = opened
        return self._predecessors.get(key)

    def _dataset(
        self,
        flags: Settings,
        settings: Settings,
        saved: SavedRun | None,
        earlier: Predecessor | None,
    ) -> Dataset:
        config = Config.of(settings)
        continued = earlier if config.continue_from else None
        if (owner := continued.run if continued else saved) and "dataset" not in settings:
            raise RunError(f"{owner} does not know where its data is: give --dataset")
        if continued:
            return self._restore(
                config,
                continued.run,
                continued.splits,
                f"{config.dataset} is not the data that {continued.run} was trained on: to take "
                "only its weights, use --init_from",
            )
        start = earlier.splits if earlier else None
        shape = start.image_shape if start and "image_size" not in flags else None
        if not saved:
            return self._load(config, start, shape)

        stored = saved.description
        if any(getattr(config, name) != stored.data[name] for name in DATA if name != "dataset"):
            return self._load(config, start, shape, stored.jpeg_draft)
        # Reading the data as for a new run also gives the notes on it. That no longer reproduces
        # the run's data if a default has changed, and then the run's own record must.
        with contextlib.suppress(RunError):
            dataset = self._load(config, start, shape, stored.jpeg_draft)
            if dataset.digest == stored.data_digest:
                return dataset
        return self._restore(
            config,
            saved,
            hosts.run_on_primary_and_broadcast(saved.split_record),
            f"{saved} holds a run on other data (the images, labels or splits differ): choose "
            "another --workdir",
        )

    def _load(
        self,
        config: Config,
        earlier: SplitRecord | None,
        image_shape: tuple[int, ...] | None,
        jpeg_draft: bool = True,
    ) -> Dataset:
        """Reads and splits the data. Images that `earlier` knows keep their split."""
        backbone = networks.backbone_of(config) or {}
        published = recipes.DATASETS.get(defaults.dataset_name(config), {})
        options: dict[str, Any] = {
            "image_size": config.image_size or backbone.get("side") or published.get("image_size"),
            "multiple": backbone.get("multiple", 1),
            "validation_size": config.validation_size,
            "image_shape": image_shape,
            "reading": dataclasses.replace(reading_of(config), jpeg_draft=jpeg_draft),
        }
        key = config.dataset, config.init_from, *options.values()
        if key not in self._datasets:
            self._datasets[key] = load(config.dataset, earlier=earlier, **options)
        return self._datasets[key]

    def _restore(self, config: Config, run: SavedRun, splits: SplitRecord, refusal: str) -> Dataset:
        """Returns the very data that a saved run had, at its size and with its splits."""
        key = config.dataset, reading_of(config), splits.digest
        if key not in self._restored:
            whole = load_like(config.dataset, splits, reading_of(config))
            self._restored[key] = splits.restore(whole)
            if not self._restored[key]:
                run.check_not_misread(whole)
        if not (dataset := self._restored[key]):
            raise RunError(refusal)
        return dataset


def _run_in(workdir: str) -> SavedRun | None:
    directory = directories.at(workdir)
    directory.fetch_metadata()
    if not (directory.path / records.CONFIG).exists():
        return None
    records.check_no_links(directory.path)
    return SavedRun.read(directory.path, directory.address)


def _on_unused_flags(
    flags: Settings, config: Config, description: Description, dataset: Dataset
) -> list[str]:
    """Returns a line on the flags that this run has no use for. A sweep over models has some."""
    network, recipe = description.network, networks.recipe_of(config.model, config.task)
    used = network.arguments.keys() - networks.ignored_by_routing(config)
    if recipe.only_routing:
        used.add("routing")
    if "parameters" in recipe.settings and "parameters" not in flags:
        used |= defaults.used_by_match(flags, dataset)
    unused = ({*NETWORK, "match", *dict(config.options)} - used) | unused_settings(description)
    unused -= {name for options in network.options.values() for name in options}
    if not (names := [f"--{name}" for name in flags if name in unused]):
        return []
    routing = f" and --routing={config.routing}" if "routing" in network.arguments else ""
    parts = f"--model={config.model}{routing}"
    return [f"Without effect under {parts}, with these settings: {', '.join(names)}"]


def _on_inherited_settings(
    flags: Settings, config: Config, dataset: Dataset, saved: SavedRun
) -> list[str]:
    """Returns a line on the saved settings that the same flags would not give a new run."""
    stored = saved.description.settings()
    settings = defaults.choose_model(flags | values_of(config, ("dataset", "model", "task")), {})
    new = defaults.resolve(settings, dataset)
    skipped = {*flags, *unused_settings(saved.description), "image_size"}
    names = [x for x in (*DATA, *NETWORK, *TRAINING) if x in stored and x not in skipped]
    taken = {x: stored[x] for x in names if stored[x] != getattr(new, x)}
    if config.model != TASKS[str(config.task)].default_model and "model" not in flags:
        taken = {"model": config.model} | taken
    return [f"Settings taken from {saved}: {' '.join(as_arguments(taken))}"] if taken else []
