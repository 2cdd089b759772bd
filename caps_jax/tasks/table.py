"""The tasks that a network can name."""

from caps_jax.models.trained import TrainedModel
from caps_jax.tasks.classification import Classification
from caps_jax.tasks.overlapping import Overlapping
from caps_jax.tasks.redrawing import Redrawing
from caps_jax.tasks.segmentation import Segmentation
from caps_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "overlapping": Overlapping,
    "redrawing": Redrawing,
    "segmentation": Segmentation,
}


def task_of(model: TrainedModel) -> type[Task]:
    return TASKS[model.network.task]
