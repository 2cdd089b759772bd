"""Tells which class, or which classes, an image shows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from jax import Array

from caps_jax import CapsNetOutput
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.splits import each_class_in_turn
from caps_jax.models.images import centre_crop
from caps_jax.models.pixels import to_unit_range
from caps_jax.models.trained import TrainedModel, name_of, predicted
from caps_jax.reports import report
from caps_jax.reports.findings import Findings
from caps_jax.reports.perturbations import perturb
from caps_jax.reports.reconstructions import EXAMPLES, draw_reconstructions
from caps_jax.support.writing import write_png, write_text
from caps_jax.tasks.losses import multi_hot, score
from caps_jax.tasks.task import Result, Task
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.identity import Settings
from caps_jax.training.results import on_scores

if TYPE_CHECKING:
    from caps_jax.training.run import Run

_INSPECTED = 5


class Classification(Task):
    scores = ("accuracy", "loss")
    served: ClassVar[dict[str, str]] = {"lengths": "classes", "capsules": "classes, size"}

    @staticmethod
    def defaults(usual: Settings, asked: Config, dataset: Dataset) -> Settings:
        """The spread loss sets no threshold for being present, which several labels need."""
        unfit = dataset.multi_label and usual.get("loss") == "spread"
        return usual | {"loss": "margin"} if unfit else usual

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        images = jax.vmap(self.config.augmentation)(keys, batch.images)
        for_dropout = jax.vmap(jax.random.fold_in, (0, None))(keys, 2)
        output = model(images, multi_hot(batch.labels, model.num_classes), keys=for_dropout)
        return score(output, images, batch.labels, hyper, self.config.loss, progress)

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        images = to_unit_range(centre_crop(batch.images, model.image_shape))
        output = model(images)
        return score(output, images, batch.labels, hyper, self.config.loss), output

    def eval_outputs(self, output: CapsNetOutput) -> np.ndarray:
        return np.asarray(output.lengths)

    def conclude(self, run: "Run", result: Result, outputs: np.ndarray) -> Callable[[], None]:
        test = run.scored("test")
        shown = each_class_in_turn(test.labels)[:EXAMPLES]
        output = run.steps.predict(run.state, run.hyper, test.take(shown))

        def draw() -> None:
            findings = _findings(run, test, shown, output, result=result, lengths=outputs)
            write_text(run.folder.path / "report.html", report.render(findings))
            if output.reconstructions is not None:
                write_png(run.folder.path / "reconstructions.png", draw_reconstructions(findings))

        return draw

    def summary(self, result: Result) -> str:
        return (
            f"Test accuracy {result['test_accuracy']:.2%} and loss {result['test_loss']:.4f} "
            f"on {result['test_examples']:,} examples, after {result['steps']:,} steps "
            f"at {result['images_per_second']:,.0f} images/s"
        )

    @staticmethod
    def score_names(model: TrainedModel) -> list[str]:
        return list(model.class_names)

    @staticmethod
    def label(model: TrainedModel, scores: np.ndarray) -> str:
        return name_of(predicted(scores, model.multi_label), model.class_names)


def _findings(
    run: "Run", test: Split, shown: np.ndarray, output: CapsNetOutput, **known: Any
) -> Findings:
    program = run.program
    network = program.learner.model(run.state)
    decoder = getattr(network, "decoder", None)
    few = zip(output.capsules[:_INSPECTED], output.lengths, strict=False)
    return Findings(
        title=f"{network.title} on {run.dataset.name}",
        class_names=run.dataset.class_names,
        summary=[
            *on_scores(known["result"]),
            program.hardware,
            *program.summary(),
            *program.races,
            *run.dataset.notes,
        ],
        log=run.folder.log.read(),
        test=Split(centre_crop(test.images, run.description.image_shape), test.labels),
        names=run.dataset.names.get("test", np.arange(run.dataset.test.size))[
            run.scored_rows("test")
        ],
        shown=shown,
        output=output,
        routed=_routed(run, test.images[shown[:_INSPECTED]]),
        perturbed=[perturb(decoder, *x) for x in few] if decoder else [],
        **known,
    )


def _routed(run: "Run", images: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    if not (size := run.program.probe_size):
        return []
    # At the probe's own size, so that nothing is compiled again.
    inside = run.steps.trace(run.state, np.resize(images, (size, *images.shape[1:])))
    primary, couplings = (np.asarray(x, np.float32) for x in (inside.primary, inside.couplings))
    return [(primary[n], couplings[:, n]) for n in range(min(size, len(images)))]
