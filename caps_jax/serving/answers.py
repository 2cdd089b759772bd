"""Answers for a user's files: a table of scores, or a mask for each."""

from pathlib import Path

from caps_jax.serving.masks import write_masks
from caps_jax.serving.predict import files_at
from caps_jax.serving.settings import Predicting
from caps_jax.serving.table import write_table
from caps_jax.support.errors import RunError
from caps_jax.tasks.table import task_of


def write_answers(settings: Predicting) -> None:
    if not settings.paths:
        raise RunError("name at least one image, folder or .npz after the flags")
    paths = [Path(text).expanduser() for text in settings.paths]
    files = [x for path in paths for x in files_at(path, settings.exclude)]
    model = settings.open()
    write = write_masks if task_of(model).gives_masks else write_table
    write(model, files, settings)
