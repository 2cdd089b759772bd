"""Tells which class, or which classes, an image shows."""

from collections.abc import Callable
from pathlib import Path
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
from caps_jax.reports.score_tables import score_lines
from caps_jax.support.errors import some_of
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.support.writing import write_png, write_text
from caps_jax.tasks import scores
from caps_jax.tasks.losses import balancing_weights, multi_hot, score
from caps_jax.tasks.task import Classes, Result, Task
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.identity import Settings
from caps_jax.training.results import on_scores

if TYPE_CHECKING:
    from caps_jax.training.run import Run

_INSPECTED, _CLASSES_COUNTED = 5, 20
_UNEVEN = 2  # times as many of one class as of another


class Classification(Task):
    served: ClassVar[dict[str, str]] = {"lengths": "classes", "capsules": "classes, size"}

    def __init__(self, config: Config, classes: Classes) -> None:
        """The score of one class, such as "recall:crack", is among `scores` if it is monitored."""
        super().__init__(config, classes)
        kind, _, name = (config.monitor or "").partition(":")
        is_known = kind in scores.OF_A_CLASS and name in classes.names
        self._of_one_class = (
            {f"{kind}:{name}": (kind, classes.names.index(name))} if is_known else {}
        )
        self.scores = "accuracy", "loss", *scores.OVERALL, *self._of_one_class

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
        metrics = score(output, images, batch.labels, hyper, self.config.loss, progress)
        if self.config.class_weights == "none":
            return metrics
        extra = balancing_weights(batch.labels, self.classes.counts) - 1
        return metrics | {"loss": metrics["loss"] + extra * metrics[f"{self.config.loss}_loss"]}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        images = to_unit_range(centre_crop(batch.images, model.image_shape))
        output = model(images)
        return score(output, images, batch.labels, hyper, self.config.loss), output

    def eval_outputs(self, output: CapsNetOutput) -> np.ndarray:
        return np.asarray(output.lengths)

    def overall(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """A class that is never answered has a precision of 0, as in scikit-learn."""
        known = scores.point(outputs, labels)
        known["class_precision"] = np.nan_to_num(known["class_precision"])
        found = {name: known[name] for name in scores.OVERALL}
        found |= {k: known[f"class_{kind}"][n] for k, (kind, n) in self._of_one_class.items()}
        return {name: float(x) for name, x in found.items() if not np.isnan(x)}

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        return scores.details(outputs, labels, groups, self.classes.names)

    def on_data(self, dataset: Dataset) -> list[str]:
        counts = np.array([*map(dataset.counts_in, dataset.splits.values())]).T
        each = [
            f"{x} {'/'.join(map(str, n))}" for x, n in zip(dataset.class_names, counts, strict=True)
        ]
        lines = [f"Classes (train/validation/test): {some_of(each, _CLASSES_COUNTED)}"]
        if dataset.groups:
            sizes = (str(len({*dataset.groups.get(x, ())})) for x in dataset.splits)
            lines.append(f"Groups (train/validation/test): {'/'.join(sizes)}")
        trained = counts[:, 0]
        if trained.max() >= _UNEVEN * trained.min():
            most, least = (dataset.class_names[n] for n in (trained.argmax(), trained.argmin()))
            cure = ", and consider --class_weights=balanced" * (self.config.class_weights == "none")
            lines.append(
                f"The classes are uneven, with {trained.max() / max(1, trained.min()):.1f} times "
                f"as many of {most} as of {least}: go by the balanced accuracy{cure}"
            )
        return lines

    def conclude(self, run: "Run", result: Result, outputs: np.ndarray) -> Callable[[], None]:
        rows, data = run.scored_rows("test"), run.dataset
        test, names = data.test.take(rows), data.names.get("test", np.arange(data.test.size))[rows]
        shown = each_class_in_turn(test.labels)[:EXAMPLES]
        output = run.steps.predict(run.state, run.hyper, run.scored("test").take(shown))

        def draw() -> None:
            known = {"result": result, "lengths": outputs, "names": names}
            write_predictions(run.folder.path / "predictions.csv", data, names, test, outputs)
            findings = _findings(run, test, shown, output, **known)
            write_text(run.folder.path / "report.html", report.render(findings))
            if output.reconstructions is not None:
                write_png(run.folder.path / "reconstructions.png", draw_reconstructions(findings))

        return draw

    def summary(self, result: Result) -> str:
        sentence = (
            f"Test accuracy {result['test_accuracy']:.2%} and loss {result['test_loss']:.4f} "
            f"on {result['test_examples']:,} examples, after {result['steps']:,} steps "
            f"at {result['images_per_second']:,.0f} images/s"
        )
        return "\n".join([*score_lines(result, "test"), sentence])

    @staticmethod
    def label(model: TrainedModel, scores: np.ndarray) -> str:
        return name_of(predicted(scores, model.multi_label), model.class_names)


def write_predictions(
    path: Path, dataset: Dataset, examples: np.ndarray, split: Split, lengths: np.ndarray
) -> None:
    """A row for each example. Scores have all their digits, so that they give the same AUROC."""
    names, answers = dataset.class_names, predicted(lengths, split.labels.ndim == 2)
    rows = (
        [example, name_of(label, names), name_of(answer, names), *each]
        for example, label, answer, each in zip(
            examples.tolist(), split.labels, answers, lengths, strict=True
        )
    )
    with open_csv(path) as file:
        write_rows(file, [["example", "label", "prediction", *names], *rows])


def _findings(
    run: "Run", test: Split, shown: np.ndarray, output: CapsNetOutput, **known: Any
) -> Findings:
    program, groups = run.program, run.dataset.groups.get("test")
    network = program.whole.model(run.state, run.hyper)
    decoder = getattr(network, "decoder", None)
    few = zip(output.capsules[:_INSPECTED], output.lengths, strict=False)
    return Findings(
        title=f"{network.title} on {run.dataset.name}",
        class_names=run.dataset.class_names,
        caveats=on_scores(known["result"]),
        groups=None if groups is None else groups[run.scored_rows("test")],
        summary=[
            program.hardware,
            *program.summary(),
            *program.races,
            *run.dataset.notes,
        ],
        log=run.folder.log.read(),
        test=Split(centre_crop(test.images, run.description.image_shape), test.labels),
        source=run.dataset,
        batch_size=run.config.batch_size,
        shown=shown,
        output=output,
        routed=_routed(run, run.scored("test").images[shown[:_INSPECTED]]),
        perturbed=[perturb(decoder, *x) for x in few] if decoder else [],
        **known,
    )


def _routed(run: "Run", images: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    if not (size := run.program.probe_size):
        return []
    # At the probe's own size, so that nothing is compiled again.
    inside = run.steps.trace(run.state, run.hyper, np.resize(images, (size, *images.shape[1:])))
    primary, couplings = (np.asarray(x, np.float32) for x in (inside.primary, inside.couplings))
    return [(primary[n], couplings[:, n]) for n in range(min(size, len(images)))]
