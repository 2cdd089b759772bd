"""Scores a saved run again, on its own test or validation images or on other data."""

import dataclasses
import functools
import warnings

import jax
import numpy as np

from caps_jax.config import defaults
from caps_jax.config.settings import DATA, FIELDS, Config
from caps_jax.data.dataset import Dataset, Split, fingerprints
from caps_jax.data.load import load_like, name_of_source
from caps_jax.data.settings import FileSettings
from caps_jax.data.split_record import SplitRecord
from caps_jax.data.splits import in_proportion, pooled
from caps_jax.kernels.backends import IMPLEMENTATIONS
from caps_jax.reports.score_tables import score_lines
from caps_jax.runs import records
from caps_jax.runs.saved import SavedRun
from caps_jax.serving.settings import RunSettings
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import PATH, POSITIVE, Settings, ending_in, names_of, one_of, setting
from caps_jax.support.writing import writable, write_json
from caps_jax.tasks.task import Hyperparameters, Result
from caps_jax.training.parallel import Steps
from caps_jax.training.planning import reading_of
from caps_jax.training.results import score_split
from caps_jax.training.step import Learner, make_task

_NO_FINGERPRINTS = (
    "The run keeps no record of its training images, so any among these are not counted, and "
    "would flatter the scores"
)
_NOT_IGNORED = (
    "The run left out the value {0} in its masks, and in these it counts as a class: if it marks "
    "pixels without a label here too, give --ignore_value={0}"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation(FileSettings, RunSettings):
    """The flags of `experiments.evaluate`."""

    topic = "Scoring"

    split: str = setting(
        "test",
        "The split to score. Make choices on validation, never on test.",
        one_of("test", "validation"),
        common=True,
    )
    dataset: str | None = setting(
        None, "Labelled images to score in place of the run's own.", PATH, common=True
    )
    json: str | None = setting(None, "A file to write the scores to.", ending_in(".json"))
    eval_limit: int | None = setting(
        None, "The most examples to score. By default all are scored.", POSITIVE
    )
    batch_size: int | None = setting(
        None, "The number of images that are scored at once. By default as in training.", POSITIVE
    )
    implementation: str | None = setting(
        None, FIELDS["implementation"].metadata["doc"], one_of(*IMPLEMENTATIONS)
    )


def print_scores(flags: Settings) -> None:
    """Prints the scores, and writes them to --json."""
    asked = Evaluation(**flags)
    path = writable(asked.json) if asked.json else None
    if path and path.name in records.JSON_FILES and path.with_name(records.CONFIG).exists():
        raise RunError(f"{path} is one of a run's own files: give --json another name")
    try:
        scores = evaluate_run(flags)
    except ValueError as error:
        raise RunError(str(error)) from error
    numbers = {name: x for name, x in scores.items() if isinstance(x, int | float)}
    say(*(f"{name:40}{x:{',' if isinstance(x, int) else '.4f'}}" for name, x in numbers.items()))
    say(*score_lines(scores, asked.split))
    if path:
        write_json(path, scores)


def evaluate_run(flags: Settings) -> Result:
    """Returns the scores under their names in result.json. `flags` are those of `Evaluation`."""
    asked = Evaluation(**flags)
    run = SavedRun.open(str(asked.workdir))
    model = asked.load(run, implementation=asked.implementation)
    config, record = _config(run, flags), run.split_record()
    whole = load_like(config.dataset, record, reading_of(config))
    examples, groups = _examples(whole, record, asked.split)

    trained_on = record.fingerprints.get("train")
    if trained_on is not None:
        is_own_data = record.is_split(examples.images, asked.split)
    elif restored := record.restore(whole):
        is_own_data, trained_on = True, restored.fingerprints["train"]
    else:
        is_own_data = False
    if not is_own_data:
        run.check_not_misread(whole)
    if not is_own_data and not asked.dataset:
        raise RunError(f"{config.dataset} has changed since {run} was trained: give it as dataset")
    if trained_on is None:
        warnings.warn(_NO_FINGERPRINTS, stacklevel=3)

    task = make_task(config, model.class_names)
    labels = task.relabel(examples.labels, whole.class_names, model.multi_label)
    rows = in_proportion(labels, config.eval_limit)
    examples = Split(examples.images, labels).take(rows)
    groups = None if groups is None else groups[rows]
    is_copy = np.isin(fingerprints(examples.images), [] if trained_on is None else trained_on)

    learner = Learner.of(model.network, config, 1, task)
    state, hyper = learner.weights_of(model.network), Hyperparameters.of(config)
    evaluate = functools.partial(Steps(learner, jax.local_devices()).evaluate, state, hyper)
    return score_split(asked.split, evaluate, task, examples, is_copy, groups)[0]


def _config(run: SavedRun, flags: Settings) -> Config:
    """Returns the run's settings under the flags. Other data is read as the flags alone say."""
    settings = run.settings(flags) | {"eval_limit": None}
    if "routing_iters" in flags:
        settings["eval_routing_iters"] = None
    if "dataset" not in flags and not run.dataset:
        raise RunError(f"{run} does not know where its data is: give it as dataset")
    # If the run does not know where its data is, data of the same name is taken for its own.
    own_name = None if run.dataset else run.description.data["dataset"]
    if "dataset" in flags and name_of_source(flags["dataset"]) != own_name:
        if "ignore_value" not in flags and settings["ignore_value"] is not None:
            warnings.warn(_NOT_IGNORED.format(settings["ignore_value"]), stacklevel=4)
        settings = {name: x for name, x in settings.items() if name not in DATA}
    changed = {k: x for k, x in flags.items() if k in FIELDS and k not in names_of(RunSettings)}
    return Config.of(defaults.choose_model(changed, settings))


def _examples(whole: Dataset, record: SplitRecord, split: str) -> tuple[Split, np.ndarray | None]:
    """Returns the examples to score, and any groups that they have.

    They are the source's own split, or else the one that the run held out of it. Failing both, the
    test split is all of the source.
    """
    part, rows = split, np.arange(whole.splits[split].size)
    if not len(rows) and (held_out := record.rows(whole, split)) is not None:
        part, rows = "train", held_out
    if not len(rows) and split == "test":
        whole = pooled(whole)
        part, rows = "train", np.arange(whole.train.size)
    if not len(rows):
        raise RunError(f"neither {whole.name} nor the run has a {split} split of these images")
    groups = whole.groups.get(part)
    return whole.splits[part].take(rows), None if groups is None else groups[rows]
