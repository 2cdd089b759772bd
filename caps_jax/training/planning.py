"""Turns a command's flags into a run: its data, its resolved settings and its folder."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from caps_jax.config import defaults, networks, parts, recipes
from caps_jax.config.settings import DATA, NETWORK, TRAINING, Config
from caps_jax.data.dataset import Dataset
from caps_jax.data.decoding.images import Decoding
from caps_jax.data.load import is_at_hand, load, load_whole
from caps_jax.data.settings import Reading
from caps_jax.data.splits.record import SplitRecord
from caps_jax.runs import directories, matching, records
from caps_jax.runs.description import Description, folder_name, unused_settings
from caps_jax.runs.saved import SavedRun
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, as_arguments, names_of, values_of
from caps_jax.tasks.registry import TASKS
from caps_jax.training import hosts
from caps_jax.training.own_code import CodeTracer
from caps_jax.training.predecessor import Predecessor, check_continuation, open_predecessor

RUNS = Path("runs")


class Plan(NamedTuple):
    """A run that is ready to be trained.

    Attributes:
        notes: What the user should know of how the flags were taken.
        unused: The flags that have no effect on this run.
    """

    config: Config
    dataset: Dataset
    description: Description
    notes: list[str]
    unused: list[str]

    def as_saved(self, saved: SavedRun | None) -> "Plan":
        """Adopts a saved run's digests of the user's code, which must be known to be the same."""
        if not saved:
            return self
        then = saved.description
        return self._replace(description=self.description.with_code(then.sources, then.own_code))


def plan_run(flags: Settings, dataset: Dataset | None = None) -> Plan:
    """Plans one run. Without --workdir, it gets the folder in runs/ that holds it, or a new one.

    A `dataset` is used in place of the one that the flags name.
    """
    workdir = Config(workdir=flags.get("workdir")).workdir  # `Config` checks the flag.
    saved = hosts.run_on_primary_and_broadcast(lambda: _run_in(workdir)) if workdir else None
    if not saved:
        Config.of(flags)  # This checks the flags before any data is read.
    if not (dataset or saved or "dataset" in flags or "continue_from" in flags):
        start = f"{workdir} holds no run, so give" if workdir else "give"
        raise RunError(f"{start} --dataset: mnist, tfds:NAME, a folder, a .csv or an .npz")
    plan = RunPlanner(dataset).plan(flags, saved)

    def find_same_run() -> SavedRun | None:
        if saved:
            is_same = matching.same_code(saved.description, plan.description, is_named=True)
            return saved if is_same else None
        # Damaged runs are skipped here. One is reported later, if training goes into its folder.
        runs = [] if workdir else matching.saved_runs(RUNS, skip_damaged=True)
        return matching.RunIndex(runs, is_named=False).find(plan.description)

    found = hosts.run_on_primary_and_broadcast(find_same_run)
    plan = plan.as_saved(found)
    if workdir:
        return plan
    folder = found.path if found else RUNS / folder_name(plan.description)
    return plan._replace(config=dataclasses.replace(plan.config, workdir=str(folder)))


def reading_of(config: Config) -> Reading:
    """Returns how the run's data is read."""
    names = [name for name in names_of(Reading) if name in DATA]
    return Reading(masks=TASKS[str(config.task)].reads_masks, **values_of(config, names))


class RunPlanner:
    """Plans runs, and reads each data set and each earlier run only once for all of them.

    A `dataset` is used for every run, in place of the one that its flags name.
    """

    def __init__(self, dataset: Dataset | None = None) -> None:
        self.tracer = CodeTracer()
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
        inherited = earlier.settings if earlier else {}
        if saved:
            inherited = saved.settings(flags)
        # The data's settings are inherited even if the flags ask for another model.
        settings = {name: x for name, x in inherited.items() if name in DATA}
        settings |= defaults.choose_model(flags, inherited)
        dataset = self._fixed_dataset or self._dataset(flags, settings, saved, earlier)
        config = defaults.resolve(settings, dataset)
        parts.check_unambiguous(flags, config)
        if config.folds and config.keeps_best and not saved:
            raise RunError(
                "with --keep_best or --patience, a fold would choose the checkpoint that it then "
                "scores: drop them under --folds, and sweep --steps or --epochs"
            )

        # A resumed run keeps its record of the weights that it started from. If it has one and the
        # flags name such weights again, their digest is used, so that a change is noticed.
        init_digest = saved.description.init_digest if saved else None
        if earlier and (init_digest or not saved):
            init_digest = earlier.digest
        description = Description.of(config, dataset, init_digest)
        description = self.tracer.with_digests(description, config, dataset)
        if saved and not saved.description.mask_digest:  # An older release may have saved none.
            description = dataclasses.replace(description, mask_digest=None)
        if earlier and config.continue_from:
            check_continuation(earlier, description, config.total_steps(dataset.train.size))
        unused = _unused_flags(flags, config, description, dataset)
        notes = _note_unused_flags(unused, config, description)
        doubts = *dataset.doubts, *dataset.group_doubts
        notes += [f"A new run would be refused, since {x}" for x in doubts]
        if saved:
            notes += _note_inherited_settings(flags, config, dataset, saved)
        return Plan(config, dataset, description, notes, unused)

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
        """Returns the data: as a continued or resumed run had it, or else newly loaded."""
        config = Config.of(settings)
        continued = earlier if config.continue_from else None
        owner = continued.run if continued else saved
        if owner and "dataset" not in settings:
            raise RunError(f"{owner} does not know where its data is: give --dataset")
        if owner and "dataset" not in flags and not is_at_hand(config.dataset):
            raise RunError(f"the data of {owner} is no longer at {config.dataset}: give --dataset")
        if continued:
            return self._restore(
                config,
                continued.run,
                continued.splits,
                f"{config.dataset} is not the data that {continued.run} was trained on: to take "
                "only its weights, use --init_from",
            )
        record = earlier.splits if earlier else None
        shape = record.image_shape if record and "image_size" not in flags else None
        if not saved:
            return self._load(config, record, shape, Decoding())

        stored = saved.description
        # The path is left out of the comparison, since the same data may have been moved.
        if any(getattr(config, name) != stored.data[name] for name in DATA if name != "dataset"):
            decoding = stored.decoding._replace(nodata=None)  # `load` takes it from the settings.
            return self._load(config, record, shape, decoding)
        # A normal load comes first, for its notes. If it is refused or gives other data, as after a
        # change of a default, the splits are rebuilt from the run's own record.
        with contextlib.suppress(RunError):
            dataset = self._load(config, record, shape, stored.decoding)
            if (dataset.digest, dataset.decoding) == (stored.data_digest, stored.decoding):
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
        record: SplitRecord | None,
        image_shape: tuple[int, ...] | None,
        decoding: Decoding,
    ) -> Dataset:
        """Reads and splits the data. Images in an earlier run's `record` keep their split."""
        backbone = networks.backbone_of(config) or {}
        published = recipes.DATASETS.get(defaults.dataset_name(config), {})
        options: dict[str, Any] = {
            "image_size": config.image_size or backbone.get("side") or published.get("image_size"),
            "multiple": backbone.get("multiple", 1),
            "validation_size": config.validation_size,
            "image_shape": image_shape,
            "reading": reading_of(config),
            "decoding": decoding,
        }
        key = config.dataset, config.init_from, *options.values()
        if key not in self._datasets:
            self._datasets[key] = load(config.dataset, earlier=record, **options)
        return self._datasets[key]

    def _restore(self, config: Config, run: SavedRun, splits: SplitRecord, refusal: str) -> Dataset:
        """Returns the very data that a saved run had, at its size and with its splits."""
        reading = reading_of(config)
        key = config.dataset, reading, splits.digest
        if key not in self._restored:
            whole = load_whole(config.dataset, splits.image_shape, reading, splits.decoding)
            self._restored[key] = splits.restore(whole, config.keep_copies, bool(config.folds))
            if not self._restored[key]:
                run.check_not_misread(whole)
        dataset = self._restored[key]
        if not dataset:
            raise RunError(refusal)
        return dataset


def _run_in(workdir: str) -> SavedRun | None:
    directory = directories.at(workdir)
    directory.fetch_metadata()
    if not (directory.path / records.CONFIG).exists():
        return None
    records.check_no_links(directory.path)
    return SavedRun.read(directory.path, directory.address)


def _unused_flags(
    flags: Settings, config: Config, description: Description, dataset: Dataset
) -> list[str]:
    """Returns the flags that this run has no use for. A sweep over models has some."""
    network, recipe = description.network, networks.recipe_of(config.model, config.task)
    used = network.arguments.keys() - parts.ignored_by_routing(config)
    if recipe.is_matched and "parameters" not in flags:
        used |= defaults.used_by_match(flags, dataset)
    network_flags = {*NETWORK, "match", *dict(config.options)}
    used_by_parts = {name for options in description.options.values() for name in options}
    unused = (network_flags - used) | unused_settings(description)
    unused -= used_by_parts
    return [name for name in flags if name in unused]


def _note_unused_flags(unused: list[str], config: Config, description: Description) -> list[str]:
    if not unused:
        return []
    has_routing = "routing" in description.network.arguments
    named = f"--model={config.model}" + (f" and --routing={config.routing}" if has_routing else "")
    flags = ", ".join(f"--{name}" for name in unused)
    return [f"Without effect under {named}, with these settings: {flags}"]


def _note_inherited_settings(
    flags: Settings, config: Config, dataset: Dataset, saved: SavedRun
) -> list[str]:
    """Returns a line on the saved settings that the same flags would not give a new run."""
    stored = saved.description.settings()
    chosen = values_of(config, ("dataset", "model", "task"))
    try:
        new = defaults.resolve(defaults.choose_model(flags | chosen, {}), dataset)
    except RunError:  # A flag may need a saved setting, as --fold needs --folds.
        new = defaults.resolve(defaults.choose_model(chosen, {}), dataset)
    skipped = {*flags, *unused_settings(saved.description), "image_size"}
    names = [x for x in (*DATA, *NETWORK, *TRAINING) if x in stored and x not in skipped]
    taken = {x: stored[x] for x in names if stored[x] != getattr(new, x)}
    # The parts' own options are compared with their defaults, or with what a new run would set.
    usual_options = {}
    for role, name in parts.all_parts(config).items():
        usual_options.update(parts.option_defaults(role, name))
    usual_options.update(new.options)
    for name, value in config.options:
        if name not in flags and value is not None and value != usual_options.get(name):
            taken[name] = value
    if config.model != TASKS[str(config.task)].default_model and "model" not in flags:
        taken = {"model": config.model} | taken
    return [f"Settings taken from {saved}: {' '.join(as_arguments(taken))}"] if taken else []
