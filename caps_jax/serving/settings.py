"""The flags of `evaluate`, `predict` and `export`."""

import dataclasses

from caps_jax.config.settings import FIELDS
from caps_jax.data.settings import FileSettings
from caps_jax.kernels.table import IMPLEMENTATIONS
from caps_jax.support.settings import (
    ITERATIONS,
    PATH,
    PATH_OR_BUCKET,
    POSITIVE,
    Checked,
    ending_in,
    one_of,
    setting,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Checked):
    topic = "The run"

    workdir: str | None = setting(
        None, "The folder of a training run, or builtin:mnist.", PATH_OR_BUCKET, required=True
    )
    routing_iters: int | None = setting(
        None, "The number of routing iterations. By default the run's own.", ITERATIONS
    )
    checkpoint: str | None = setting(
        None, "The checkpoint: last, best or a step. By default the one that the run was tested on."
    )
    trust_code: bool = setting(False, "Lets the run import the user's code that it names.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(FileSettings, RunSettings):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings(RunSettings):
    topic = "Predicting"

    output: str | None = setting(
        None, "A file for the CSV, in place of stdout. For segmentation, a folder for masks.", PATH
    )
    poses: str | None = setting(None, "A file for each image's capsules.", ending_in(".npz"))
    regions: str | None = setting(
        None, "A folder for a picture of each image, with the regions that made its answer.", PATH
    )
    probabilities: bool = setting(
        False, "For segmentation, also writes NAME.probabilities.npy, of [height, width, classes]."
    )
    check_scale: bool = setting(True, FIELDS["check_scale"].metadata["doc"])
    batch_size: int = setting(32, "The number of images that are scored at once.", POSITIVE)
    exclude: tuple[str, ...] = setting(
        (), "A pattern of files to leave out when a folder is searched.", repeated=True
    )
    paths: tuple[str, ...] = setting((), "The files and folders to score.", positional=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(RunSettings):
    topic = "Exporting"

    output: str | None = setting(None, "The file to write.", PATH, required=True)
