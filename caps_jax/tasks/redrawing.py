"""Teaches a transforming auto-encoder. Each image is placed twice: one input, and one target."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax import reconstruction_loss
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.splits import each_class_in_turn
from caps_jax.data.warps import inverse, like_affnist, place, product
from caps_jax.models.pixels import to_unit_range
from caps_jax.models.trained import TrainedModel
from caps_jax.reports.redrawings import EXAMPLES, draw_redrawings, plot_shifts
from caps_jax.support.errors import RunError
from caps_jax.support.writing import write_png
from caps_jax.tasks.task import Result, Task
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.identity import Settings

if TYPE_CHECKING:
    from caps_jax.training.run import Run

_EXAMPLES_IN_A_RUN = 1_100_000  # 20 epochs of MNIST
_FEWEST_TO_FIT = 10


class Redrawn(NamedTuple):
    """`shifts [B, 2, 2]` holds the true shift from input to target, and then the poses'."""

    inputs: Array
    targets: Array
    outputs: Array
    shifts: Array


class Redrawing(Task):
    """Positions are (row, column), in pixels from the image's centre."""

    scores = ("loss",)
    served: ClassVar[dict[str, str]] = {"presences": "capsules", "poses": "capsules, ..."}

    @staticmethod
    def defaults(usual: Settings, asked: Config, dataset: Dataset) -> Settings:
        if dataset.validation.size < _FEWEST_TO_FIT or not asked.max_shift or asked.crop:
            raise RunError(
                f"reading shifts from poses needs {_FEWEST_TO_FIT} validation images, a "
                "--max_shift of at least 1, and no --crop"
            )
        return {"epochs": _EXAMPLES_IN_A_RUN / dataset.train.size}

    @property
    def is_affine(self) -> bool:
        return self.config.options_of("model")["transform"] == "affine"

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        inputs, targets, moves, _ = jax.vmap(self._pair)(keys, batch.images)
        return {"loss": reconstruction_loss(model(inputs, moves).images, targets)}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        inputs, targets, moves, shifts = jax.vmap(self._pair)(
            jax.vmap(_own_key)(batch.images), batch.images
        )
        before, after = model(inputs, moves), model(targets)
        change = after.poses - before.poses
        change = change[..., 2] if self.is_affine else change
        weights = (before.presences * after.presences)[..., None]
        found = (weights * change).sum(1) / (weights.sum(1) + 1e-9)
        output = Redrawn(inputs, targets, before.images, jnp.stack([shifts, found], 1))
        return {"loss": reconstruction_loss(before.images, targets)}, output

    def eval_outputs(self, output: Redrawn) -> np.ndarray:
        return np.asarray(output.shifts)

    def conclude(self, run: "Run", result: Result, outputs: np.ndarray) -> Callable[[], None]:
        """Scores the poses, by a 2x2 map to pixels that is fitted on validation images."""
        steps, test = run.steps, run.scored("test")
        _, known = steps.evaluate(run.state, run.hyper, run.scored("validation"))
        to_pixels = np.linalg.lstsq(known[:, 1], known[:, 0], rcond=None)[0]
        for split, x in {"validation": known, "test": outputs}.items():
            result[f"{split}_explained_variance"] = explained_variance(x[:, 0], x[:, 1] @ to_pixels)
        shown = test.take(each_class_in_turn(test.labels)[:EXAMPLES])
        redrawn = steps.predict(run.state, run.hyper, shown)

        def draw() -> None:
            write_png(run.folder.path / "transformed.png", draw_redrawings(*redrawn[:3]))
            shifts = outputs[:, 0], outputs[:, 1] @ to_pixels
            write_png(
                run.folder.path / "shifts.png",
                plot_shifts(*shifts, result["test_explained_variance"]),
            )

        return draw

    def summary(self, result: Result) -> str:
        return (
            f"The poses explain {result['test_explained_variance']:.1%} of the variance of the "
            f"true shift on {result['test_examples']:,} test images. The squared error of an "
            f"image is {result['test_loss']:.2f}"
        )

    @staticmethod
    def score_names(model: TrainedModel) -> list[str]:
        return [f"presence {n}" for n in range(model.network.recognise.kernel.shape[0])]

    def _pair(self, key: Array, image: np.ndarray) -> tuple[Array, Array, Array, Array]:
        """The input, the target, the move between them, and how far the centre goes."""
        (first, start), (second, end) = map(self._placement, jax.random.split(key))
        linear = product(second, inverse(first))
        affine = jnp.column_stack([linear, end - product(linear, start)])
        move = affine if self.is_affine else end - start
        pixels = to_unit_range(image)
        return place(pixels, first, start), place(pixels, second, end), move, end - start

    def _placement(self, key: Array) -> tuple[Array, Array]:
        """A matrix and a shift. A shift alone is by whole pixels, which keeps the image sharp."""
        most = self.config.max_shift
        if not self.is_affine:
            return jnp.eye(2), jnp.float32(jax.random.randint(key, (2,), -most, most + 1))
        draws = jax.random.uniform(key, (6,), minval=-1)
        return like_affnist(draws[:4]), most * draws[4:]


def explained_variance(true: np.ndarray, predicted: np.ndarray) -> float:
    """R^2, over both axes together."""
    total = np.square(true - true.mean(0)).sum()
    return float(1 - np.square(true - predicted).sum() / total) if total else 0.0


def _own_key(image: np.ndarray) -> Array:
    """A key that follows from the pixels, so that every run is scored on the same pairs."""
    weights = np.random.default_rng(0).integers(2**32, size=image.shape, dtype=np.uint32)
    return jax.random.key((image * weights).sum())
