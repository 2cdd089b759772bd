"""The files that `experiments.predict` is given, and what went wrong with them."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.models.trained import TrainedModel
from caps_jax.serving.predict import Prepared, images_in, prepared, scored
from caps_jax.support.console import complain
from caps_jax.support.errors import RunError, some_of


class Trouble:
    """The files that could not be scored, and those whose scores are in doubt, by the reason."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self.doubts: dict[str, list[str]] = {}

    def tell(self) -> None:
        complain(*(f"Warning: {reason}: {some_of(x, 3)}" for reason, x in self.doubts.items()))
        if self.failures:
            count = f"{len(self.failures)} of the files could not be scored"
            raise RunError("\n".join([*self.failures, count]))


def readable(model: TrainedModel, files: list[Path], trouble: Trouble) -> Iterator[Prepared]:
    """A file that cannot be read does not stop the others."""
    for path in files:
        try:
            for name, image in images_in(path):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    ready = prepared(model, name, image)
                for warning in caught or ():
                    trouble.doubts.setdefault(str(warning.message), []).append(name)
                yield ready
        except ValueError as error:
            trouble.failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")


def answered(
    model: TrainedModel, files: list[Path], batch_size: int, trouble: Trouble
) -> Iterator[tuple[Any, ...]]:
    """What `scored` gives for the images that can be read, and whose scores are numbers."""
    for origin, scores, *poses in scored(model, readable(model, files, trouble), batch_size):
        if np.isfinite(scores).all():
            yield origin, scores, *poses
        else:
            trouble.failures.append(f"{origin.name}: the model's output is not finite")
