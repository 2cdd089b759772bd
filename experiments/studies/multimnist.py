"""Can capsules pull two overlapping digits apart?

python -m experiments.studies.multimnist

A network's answer is its two best classes. Training pairs are made anew in every step.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from caps_jax import CapsNetOutput, reconstruction_loss
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.support.settings import setting
from caps_jax.tasks.classification import Classification
from caps_jax.tasks.task import Hyperparameters, Metrics, Task
from caps_jax.training.run import Run
from experiments import command
from experiments.studies import digits, heads, tuning
from experiments.studies.report import EXAMPLES
from experiments.studies.study import ARMS, Size, Study, open_study

_PAPER = {"max_shift": digits.MULTIMNIST_MARGIN, "reconstruction_weight": 0.0005}
_SIZES = {
    "tiny": Size({"steps": 2}, validation=100, test=100),
    "small": Size({"steps": 1600, "batch_size": 32}, validation=2000, test=10_000),
    "full": Size({"steps": 200_000}, validation=5000, test=10_000),
}
_PAIRS_A_DIGIT = {"tiny": 1, "small": 1, "full": 10}
_SCALES = {f"{x:g}": {"agreement_scale": x} for x in (1.0, 3.0, heads.SCALE, 30.0, 100.0)}
_SCALES["learnt"] = {"agreement_scale": heads.SCALE, "learn_agreement_scale": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(heads.Settings):
    decoder: bool = setting(False, "Gives the capsule heads a decoder, which draws the digits.")


def main(settings: Settings) -> None:
    size = _SIZES[settings.size]
    with open_study("multimnist", settings) as study:
        data, single = digits.multimnist(size.validation, size.test, _PAIRS_A_DIGIT[settings.size])
        shared = study.network | _PAPER | size.training
        study.examples["input"] = data.test.images
        decoder = {"decoder": "dense"} if settings.decoder else {}
        routed = {name: x | decoder for name, x in (heads.ROUTED | heads.MAX_MIN).items()}
        for group in heads.groups(settings, study.network, ARMS, heads.HEADS | routed):
            runs = study.compare(group.arms, shared, data, Overlapping, group.trunk)
            for arm, run in runs:
                scores = run.steps.evaluate(run.saved_state(), run.hyper, data.test).scores
                table = study.table(f"Test error{group.title_suffix}")
                table.add(arm, "exact pair", 1 - scores["accuracy"])
                table.add(arm, "each digit", 1 - scores["digit_accuracy"])
            if group.trunk and not settings.heads:
                _vary_scale(study, group.trunk, shared | group.arms["scaled"], dict(runs)["scaled"])
            decoding = [run for _, run in runs if run.description.network.arguments.get("decoder")]
            if decoding and "truth" not in study.examples:
                study.examples |= _reconstructed_pairs(decoding[0], single)


class Overlapping(Classification):
    """MultiMNIST's task. It trains on single digits, which it pairs, and is scored on pairs."""

    scores = "accuracy", "loss"  # Other scores would not take the two best classes.
    overall, details, describe_data = Task.overall, Task.details, Task.describe_data

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        sums, each, classes = digits.overlap(keys, *jax.tree.map(jnp.asarray, batch))
        output = model(sums, keys=jax.vmap(jax.random.fold_in, (0, None))(keys, 3))
        metrics = self._score(output, sums, classes.max(1), hyper)
        if output.reconstructions is None:
            return metrics
        errors = reconstruction_loss(reconstruct_each(model, output, classes), each).sum(1)
        loss = metrics["loss"] + hyper.reconstruction_weight * errors
        return metrics | {"loss": loss, "reconstruction_loss": errors}

    def class_frequencies(self, dataset: Dataset) -> np.ndarray:
        """Returns how often a pair shows each class. The second digit is of another class."""
        p = super().class_frequencies(dataset)
        odds = p / (1 - p)
        return p + p * (odds.sum() - odds)

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        """Scores stored pairs. They lack the separate digits, so there is no decoder loss."""
        sums = to_unit_range(batch.images)
        output = model(sums)
        return self._score(output, sums, batch.labels, hyper), output

    def _score(
        self, output: CapsNetOutput, sums: Array, targets: Any, hyper: Hyperparameters
    ) -> Metrics:
        classes_only = dataclasses.replace(output, reconstructions=None)
        metrics = self.score(classes_only, sums, targets, hyper)
        del metrics["reconstruction_loss"]
        right = (two_best(output).sum(1) * targets).sum(1)
        return metrics | {"accuracy": jnp.float32(right == 2), "digit_accuracy": right / 2}


def two_best(output: CapsNetOutput) -> Array:
    """Returns the two best classes, one-hot `[B, 2, J]`, by the logits, which do not saturate."""
    return jax.nn.one_hot(lax.top_k(output.logits, 2)[1], output.logits.shape[-1])


def reconstruct_each(model: Any, output: CapsNetOutput, classes: Array) -> Array:
    """Returns a reconstruction for each row of `classes [B, 2, J]`."""
    return model.decoder(jnp.repeat(output.capsules[:, None], 2, 1), classes)


def _vary_scale(study: Study, trunk: str, settings: dict[str, Any], scaled: Run) -> None:
    """Trains one seed at each agreement scale, with the data, steps and rate of `scaled`."""
    settings = settings | {"steps": scaled.config.steps}
    data, rates = scaled.dataset, [scaled.config.learning_rate]
    for name, scale in _SCALES.items():
        (run,), _ = tuning.tune_rate(settings | scale, data, rates, 1, study.path, Overlapping)
        error = 1 - tuning.final_validation_accuracy(run)
        study.table("Validation error", "agreement scale").add(f"{trunk} trunk", name, error)


def _reconstructed_pairs(run: Run, single: Split) -> dict[str, np.ndarray]:
    """Returns the first test pairs, and a run's reconstructions of them, right or wrong."""
    (sums, _), true, classes = digits.fixed_pairs(single)
    model = run.program.learner.model(run.saved_state(), run.hyper)
    output = nnx.jit(lambda model: model(to_unit_range(sums[:EXAMPLES])))(model)
    best, classes = np.asarray(two_best(output)), classes[:EXAMPLES]
    crossed = (best * classes[:, ::-1]).sum((1, 2)) > (best * classes).sum((1, 2))
    best = np.where(crossed[:, None, None], best[:, ::-1], best)  # A digit keeps its colour.
    drawn = np.asarray(nnx.jit(reconstruct_each)(model, output, jnp.asarray(best)))
    return {"input": sums, "pulled apart": _coloured(drawn), "truth": _coloured(true[:EXAMPLES])}


def _coloured(pairs: np.ndarray) -> np.ndarray:
    """Draws pairs `[N, 2, H, W, 1]` in red and cyan, which add up to white."""
    return np.concatenate([pairs[:, 0], pairs[:, 1], pairs[:, 1]], -1)


if __name__ == "__main__":
    command.run(Settings, main)
