"""The tasks, by the names that --task and a network's `task` use."""

from caps_jax.tasks.classification import Classification
from caps_jax.tasks.redrawing import Redrawing
from caps_jax.tasks.segmentation import Segmentation
from caps_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {x.name: x for x in (Classification, Segmentation, Redrawing)}
