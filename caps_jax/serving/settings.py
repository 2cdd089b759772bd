"""The flags that name a saved run, and those of `experiments.predict`."""

import dataclasses
from typing import Any

from caps_jax.models.trained import TrainedModel, load_with
from caps_jax.storage import places
from caps_jax.support.errors import opening
from caps_jax.support.settings import ITERATIONS, PATH, PLACE, POSITIVE, check, ending_in, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedRun:
    """The run"""

    workdir: str | None = setting(None, "The folder of a training run.", PLACE, required=True)
    routing_iters: int | None = setting(
        None, "Routing iterations. By default as in training.", ITERATIONS
    )
    checkpoint: str | None = setting(
        None, "last, best or a step. By default the one that the run was tested on."
    )
    trust_code: bool = setting(
        False, "Import any routing, stem or model of your own that the run names."
    )

    def __post_init__(self) -> None:
        check(self)

    def open(self, **options: Any) -> TrainedModel:
        with opening("workdir"):
            run = places.readable(str(self.workdir))
            return load_with(run, self.routing_iters, self.trust_code, self.checkpoint, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predicting(SavedRun):
    output: str | None = setting(
        None, "A file for the CSV, in place of stdout; or the folder for masks.", PATH
    )
    poses: str | None = setting(None, "A file for each image's capsules.", ending_in(".npz"))
    regions: str | None = setting(
        None, "A folder for a picture of each image, with the regions that made its answer.", PATH
    )
    batch_size: int = setting(32, "Images that are scored at once.", POSITIVE)
    exclude: tuple[str, ...] = setting(
        (), "Leaves out the files in folders that match.", repeated=True
    )
    paths: tuple[str, ...] = setting((), "Files and folders.", positional=True)
