"""Reads the files of earlier runs as today's. Nothing on disk is changed.

A new setting gets an entry in `_ADDED` or `_ADDED_ARGUMENTS`, with the value under which earlier
runs were in effect trained. The other tables never change. They hold the defaults of release 0.2,
since format 1, which releases 0.1 and 0.2 wrote, left out a setting while it had its default.
"""

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from caps_jax.data.dataset import Dataset
from caps_jax.data.decoding.dicom import is_dicom
from caps_jax.data.kind import Kind
from caps_jax.data.sources.idx import TURNED_UPRIGHT
from caps_jax.data.splits import record as split_record
from caps_jax.runs import records

Record = dict[str, Any]

_ADDED: Record = {
    "dicom_scaled": False,
    "nodata": None,
    "reads_gaps": False,
    "input_scale": None,
    "label_values": None,
    "mask_digest": None,
    "own_code": None,
    "training_options": {},
    "training_sources": {},
    "training": {"augment": None, "scale_input": False},
    "data": {"multi_label": False, "mask_folder": None, "background": None, "keep_copies": True}
    | {"input": "images", "group_pattern": None, "nodata": None, "check_scale": True},
}
_ADDED_ARGUMENTS: dict[str, Record] = {
    "matrix": {"routing": "em", "batch_norm": False},
    "capsnet": {"hidden_caps": None},
}
_DATA: Record = {
    "exclude": [],
    "layout": "auto",
    "groups": True,
    **dict.fromkeys(("label", "pixel_range", "validation_size", "folds", "fold")),
    **dict.fromkeys(("path_column", "label_column", "label_separator", "mask_column")),
    **dict.fromkeys(("group_column", "split_column", "mask_threshold", "ignore_value")),
}
_DATA_OF_RELEASE_0_1 = {"layout": "literal", "groups": False}
_TRAINING: Record = {
    "optimizer": "adam",
    "clip_norm": 0.0,
    "finetune": False,
    "finetune_rate": 0.01,
    "average": 0.0,
    "continue_from": None,
    "class_weights": "none",
    "eval_every": None,
    "keep_best": False,
    "patience": None,
    "max_turn": 0.0,
    "max_stretch": 0.0,
    "elastic": 0.0,
}
_LOGGING = {
    "log_every": 10,
    "probe_every": None,
    "checkpoint_seconds": 60.0,
    "checkpoint_every": None,
    "keep_checkpoints": 2,
    "keep_every": None,
}
_SCALE = {"agreement_scale": 1.0, "learn_agreement_scale": False}
_WINDOW = {"primary_kernel_size": None, "primary_stride": None}
_STEMMED: Record = {"conv_features": 256, "conv_gain": 3.0}
_STEMMED |= {"standardize": False, "dtype": "float32", "precision": "default"}
_ARGUMENTS: dict[str, Record] = {
    "capsnet": _SCALE | _WINDOW,
    "efficient": _SCALE,
    "deep": _SCALE,
    "linear": _STEMMED,
    "twin_cnn": _STEMMED
    | _WINDOW
    | {"primary_types": 32, "primary_dim": 8, "primary_gain": 0.1, "class_dim": 16}
    | {"share_weights": False, "pooling": "mean"},
    "segcaps": _SCALE
    | {"batch_norm": True, "routing_bias": True, "leaky": False, "stop_gradient": False}
    | {"decoder_hidden": [64, 128]},
}
_ROUTING_OPTIONS = {"max_min": {"routing": {"least_coupling": 0.01}}}
_TASKS = {
    "segcaps": "segmentation",
    "unet": "segmentation",
    "transforming_autoencoder": "redrawing",
}
_MONITORS = {"classification": "accuracy", "segmentation": "dice", "redrawing": "loss"}
_WEIGHT_DECAYS = {"adamw": 1e-4, "lion": 1e-3}


def upgrade_config(config: Record, run: Path) -> Record:
    """Returns the contents of a run's config.json in format 3, with all of today's settings."""
    if config["format_version"] == 1:
        config = _from_format_1(config, run)
    return _from_format_2(config) if config["format_version"] == 2 else config


def _from_format_2(config: Record) -> Record:
    added = {name: _ADDED.get(name, {}) | config[name] for name in ("data", "training", "logging")}
    if config["task"] == "segmentation" and "background" not in config["data"]:
        first = config["class_names"][0]
        added["data"]["background"] = first if first.split()[0] in ("0", "#000000") else "none"
    added["arguments"] = _ADDED_ARGUMENTS.get(config["model"], {}) | config["arguments"]
    if added["arguments"].get("routing") == "vb":
        was_on_windows = config["model"] == "matrix" or ":" in config["model"]
        options = {"share_among_windows": was_on_windows, "norm_each_entry": True}
        added["options"] = config["options"] | {"routing": options}
    config = _ADDED | config | added | {"format_version": 3}
    kind = Kind.of_image(config.pop("keeps_depth", False), config.pop("is_tiled", False))
    kind = Kind.SERIES if len(config["input_shape"]) == 2 else kind
    return config | {"kind": kind, "is_window": config["data"]["pixel_range"] is not None}


def _from_format_1(config: Record, run: Path) -> Record:
    model, arguments, training = config["model"], config["arguments"], dict(config["training"])
    task_of_loss = "segmentation" if training["loss"] == "dice" else "classification"
    task = training.pop("task", None) or _TASKS.get(model, task_of_loss)
    name, data_digest = training.pop("dataset"), training.pop("data_digest")
    init_digest = training.pop("init_digest", None)

    training = _TRAINING | training
    resolved = {
        "monitor": _MONITORS[task],
        "weight_decay": _WEIGHT_DECAYS.get(training["optimizer"], 0.0),
        "reconstruction_weight": 0.0005 * 784 / math.prod(config["image_shape"]),
    }
    training |= {name: x for name, x in resolved.items() if training.get(name) is None}

    is_first_release = _is_of_release_0_1(run)
    data = _DATA | _origin(run).get("data", {}) | (_DATA_OF_RELEASE_0_1 if is_first_release else {})
    config = {"pixel_range": None, "sources": {}, "backbone": None} | config
    return config | {
        "format_version": 2,
        "task": task,
        "arguments": _ARGUMENTS.get(model, {}) | arguments,
        "options": _ROUTING_OPTIONS.get(arguments.get("routing"), {}) | config.get("options", {}),
        "jpeg_draft": not is_first_release,
        "data": data | {"dataset": name, "image_size": max(config["input_shape"][:2])},
        "data_digest": data_digest,
        "init_digest": init_digest,
        "training": training,
        "logging": _LOGGING,
    }


def upgrade_origin(origin: Record) -> Record:
    """Returns the contents of origin.json without the settings that config.json now holds."""
    if "edition" not in origin:
        return origin
    return {"data": {k: x for k, x in origin.get("data", {}).items() if k not in _DATA}}


def upgrade_result(result: Record, run: Path) -> Record:
    """Adds what release 0.1 left out of result.json, and a warning if its scores mislead."""
    if "test_dice" in result and "test_miou" not in result:
        warning = "It was scored on resized masks, and empty ones counted as right"
        return result | {"warning": f"{warning}: remove its result.json to score it again"}
    if "versions" in result:
        return result
    added: Record = {"versions": {"caps_jax": "0.1"}}
    for line in records.read_log(run):
        if line["step"] == result["steps"]:
            added |= {name: x for name, x in line.items() if name.startswith("validation_")}
    config = records.read_record(run / records.CONFIG)
    if config and config["training"].get("eval_limit"):
        added["warning"] = (
            "It was scored on the first --eval_limit examples, which may lack some classes: "
            "remove its result.json to score it again"
        )
    return added | result


def upgrade_sweep(sweep: Record) -> Record:
    """Returns the contents of sweep.json in format 3. Release 0.1 did not list the trials."""
    if sweep["format_version"] not in (1, 2):
        return sweep
    return {"trials": {}} | sweep | {"format_version": 3}


def with_earlier_names(tree: Any) -> Any:
    """Returns a checkpoint's nested dicts as format 1 named them, with the leaves in their order.

    EM routing's two costs were parameters of the layer itself, and not of its `algorithm`.
    """
    if not isinstance(tree, dict):
        return tree
    renamed: dict[Any, Any] = {}
    for key, value in tree.items():
        if key == "algorithm" and isinstance(value, dict) and value.keys() == {"beta_a", "beta_u"}:
            renamed |= value
        elif isinstance(key, str):
            renamed[re.sub(r"\.algorithm(\.beta_[au])$", r"\1", key)] = with_earlier_names(value)
        else:
            renamed[key] = with_earlier_names(value)
    return renamed


@contextlib.contextmanager
def upgraded_checkpoint(folder: Path) -> Iterator[Path]:
    """Yields the checkpoint, or a temporary view of it in which each item has a manifest.

    Below a path with brackets, release 0.1 left the arrays in the writing process's own store.
    """
    stores = folder.glob("*/ocdbt.process_*")
    if not (unmerged := [x for x in stores if not (x.parent / "manifest.ocdbt").exists()]):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in [*folder.glob("*/*"), *(x for store in unmerged for x in store.iterdir())]:
            link = Path(temporary, path.relative_to(folder).parts[0], path.name)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path.absolute())
        yield Path(temporary)


def misreading(run: Path, dataset: Dataset) -> str | None:
    """Returns how the release that began a run misread data of this kind, if it did."""
    if _stored_config(run).get("format_version", 0) > 2:
        return None
    if dataset.root and is_dicom(dataset.root / dataset.names["train"][0]):
        return "its release misread some DICOM files with padding, a rescale or a VOI table"
    has_tiffs = any(
        str(name).lower().endswith((".tif", ".tiff")) for name in dataset.names["train"]
    )
    if not _is_of_release_0_1(run):
        return "its release misread some kinds of TIFF file" if has_tiffs else None
    if TURNED_UPRIGHT in dataset.notes:
        return "release 0.1 read EMNIST's images transposed"
    if dataset.name.startswith("tfds:"):
        return "release 0.1 misread the image modes of some TFDS data sets, and COIL-100's label"
    return "release 0.1 scrambled TIFF files that have an orientation" if has_tiffs else None


def split_files(run: Path) -> tuple[str, ...]:
    """Returns the files that a run must have on its splits. Format 1 could be without either."""
    return () if _stored_config(run).get("format_version") == 1 else split_record.FILES


def _stored_config(run: Path) -> Record:
    return records.read_record(run / records.CONFIG) or {}


def _origin(run: Path) -> Record:
    origin = records.read_record(run / records.ORIGIN) or {}
    return origin if "edition" in origin else {}


def _is_of_release_0_1(run: Path) -> bool:
    """That release wrote no origin.json. When 0.2 read data in its way, it noted edition 1."""
    return _stored_config(run).get("format_version") == 1 and _origin(run).get("edition", 1) == 1
