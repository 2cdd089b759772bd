"""Scores a saved run again, on its own test or validation images or on other data."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from caps_jax.config import defaults
from caps_jax.config.settings import DATA, FIELDS, Config
from caps_jax.data.dataset import Dataset, PackedMask, Split
from caps_jax.data.load import check_scale, load_whole, name_of_source
from caps_jax.data.splits.holding_out import in_proportion, pooled
from caps_jax.data.splits.record import SplitRecord
from caps_jax.reports.score_tables import score_lines
from caps_jax.runs.outputs import json_keys, writable
from caps_jax.runs.saved import SavedRun
from caps_jax.serving.model import model_of
from caps_jax.serving.settings import EvaluateSettings, RunSettings
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, names_of
from caps_jax.support.writing import write_json
from caps_jax.tasks.task import Hyperparameters, Result
from caps_jax.training.parallel import Evaluation, Steps
from caps_jax.training.planning import reading_of
from caps_jax.training.results import details, score_split
from caps_jax.training.step import Learner, make_task

# These say what the data means, so other data takes them from the run unless flags give them.
_MEANING = ("input", "ignore_value", "mask_threshold", "label_separator")


def print_scores(flags: Settings) -> None:
    """Prints the scores, and writes them to --json."""
    asked = EvaluateSettings(**flags)
    path = writable(asked.json, _are_our_scores) if asked.json else None
    try:
        scores = evaluate_run(flags)
    except ValueError as error:
        raise RunError(str(error)) from error
    numbers = {name: x for name, x in scores.items() if isinstance(x, int | float)}
    say(*(f"{name:40}{x:{',' if isinstance(x, int) else '.4f'}}" for name, x in numbers.items()))
    say(*score_lines(scores, asked.split))
    if path:
        write_json(path, scores)


def _are_our_scores(path: Path) -> bool:
    keys = json_keys(path)
    return any(
        {f"{split}_loss", f"{split}_examples"} <= keys and all(x.startswith(split) for x in keys)
        for split in ("test", "validation")
    )


def evaluate_run(flags: Settings) -> Result:
    """Returns the scores under their names in result.json. `flags` are the command's."""
    asked = EvaluateSettings(**flags)
    run = SavedRun.open(str(asked.workdir))
    model = model_of(run, asked, implementation=asked.implementation)
    config, record = _config(run, flags), run.split_record()
    reading = reading_of(config)
    if "dataset" in flags:  # Its classes are matched by name, and the run's background holds.
        reading = dataclasses.replace(reading, background="none")
    whole = load_whole(config.dataset, record.image_shape, reading, record.decoding)
    restored = record.restore(whole, run.description.data["keep_copies"], bool(config.folds))
    data = restored or _with_split(whole, record, asked.split)
    if not data.splits[asked.split].size:
        raise RunError(
            f"neither {whole.name} nor the run has a {asked.split} split of these images"
        )
    if not restored and not record.is_split(data.splits[asked.split].images, asked.split):
        run.check_not_misread(whole)
        if not asked.dataset:
            raise RunError(
                f"{config.dataset} has changed since {run} was trained: give it as dataset"
            )
        if whole.doubts:
            raise RunError(whole.doubts[0])
        if asked.check_scale:
            check_scale(data, asked.split, run.description.scale)
        if not record.fingerprints and not asked.keep_copies:
            raise RunError(
                f"{run} keeps no record of its training images, and any among these would flatter "
                "the scores: to score them all the same, give --keep_copies"
            )

    run.warn_of_changed_code(config.loss)
    task = make_task(config, model.class_names)
    relabel = functools.partial(
        task.relabel,
        names=data.class_names,
        multi_label=model.multi_label,
        values=run.description.label_values,
    )
    trained = np.concatenate([record.trained, *([data.fingerprints["train"]] if restored else [])])
    is_copy = np.isin(data.keys(asked.split), trained).any(0)
    images, labels = data.splits[asked.split].images, relabel(data.splits[asked.split].labels)
    (rows,) = np.nonzero(~is_copy | asked.keep_copies)
    if not len(rows):
        raise RunError(
            f"all these images, or their groups, have trained {run}: to score them, give "
            "--keep_copies"
        )
    rows = rows[in_proportion(labels[rows], config.eval_limit)]
    groups, masks = data.groups.get(asked.split), data.own_masks.get(asked.split)
    if masks is not None:
        masks = np.array([PackedMask(relabel(x.unpack())) for x in masks], object)

    learner = Learner.of(model.network, config, 1, task)
    steps, state = Steps(learner, jax.local_devices()), learner.weights_of(model.network)

    def evaluate(subset: np.ndarray | slice) -> Evaluation:
        chosen = rows[subset]
        examples = Split(images, labels).take(chosen)
        own = None if masks is None else masks[chosen]
        return steps.evaluate(state, Hyperparameters.of(config), examples, own)

    groups = None if groups is None else groups[rows]
    result, evaluation = score_split(asked.split, evaluate, task, is_copy[rows])
    result |= details(asked.split, task, evaluation.outputs, labels[rows], groups)
    if is_copy.any() and not asked.keep_copies:
        result[f"{asked.split}_copies"] = int(is_copy.sum())
    return result


def _config(run: SavedRun, flags: Settings) -> Config:
    """Returns the run's settings under the flags. For other data, only `_MEANING` is kept."""
    settings = run.settings(flags) | {"eval_limit": None}
    if "routing_iters" in flags:
        settings["eval_routing_iters"] = None
    if "dataset" not in flags and not run.dataset:
        raise RunError(f"{run} does not know where its data is: give it as dataset")
    # If the run does not know where its data is, data of the same name is taken for its own.
    own_name = None if run.dataset else run.description.data["dataset"]
    if "dataset" in flags and name_of_source(flags["dataset"]) != own_name:
        kept = {*_MEANING, "background"}
        settings = {name: x for name, x in settings.items() if name not in DATA or name in kept}
    if "background" in flags:
        raise RunError("--background is the run's own, and cannot be changed")
    changed = {k: x for k, x in flags.items() if k in FIELDS and k not in names_of(RunSettings)}
    return Config.of(defaults.choose_model(changed, settings))


def _with_split(whole: Dataset, record: SplitRecord, split: str) -> Dataset:
    """Returns the data with the split to score.

    That is the source's own split, or else the one that the run held out of it. Failing both, the
    test split is all of the source.
    """
    if whole.splits[split].size:
        return whole
    if (rows := record.rows(whole, split)) is not None and len(rows):
        return whole.select({split: ("train", rows)})
    if split == "test":
        whole = pooled(whole)
        return whole.select({split: ("train", np.arange(whole.train.size))})
    return whole
