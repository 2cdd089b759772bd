"""Do capsules that have seen one digit at a time find two or three?

python -m experiments.studies.more_objects

All heads have the same weights at each position, so they take a wider image than they learnt from.
A network's answer is its best classes, as many as there are digits. Each class is scored by
itself: the heads without capsules learn with sigmoids, with which they find more than by a softmax.
"""

import dataclasses

import numpy as np
from flax import nnx
from jax import Array

from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.models.classifier import Classifier
from experiments import command
from experiments.studies import digits, heads
from experiments.studies.study import Arms, Size, open_study

_POOLED: Arms = {f"plain {x}": {"model": "twin_cnn", "pooling": x} for x in ("mean", "max")}
_HEADS = {
    k: x | {"share_weights": True} for k, x in (_POOLED | heads.ROUTED | heads.MAX_MIN).items()
}
# The digits in an image, and the pixels between their centres.
_ROWS = {
    "one": (1, 28),
    "two": (2, 28),
    "three": (3, 28),
    "two overlapping": (2, 16),
    "three overlapping": (3, 16),
}
_SIZES = {
    "tiny": Size({"steps": 2}, validation=100, test=100),
    "small": Size({"steps": 600, "batch_size": 32}, validation=2000, test=2000),
    "full": Size({"steps": 30_000}, validation=5000, test=10_000),
}
_BATCH_SIZE = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(heads.Settings):
    trunks: str = heads.trunks_setting("paper", "deep")


def main(settings: Settings) -> None:
    size = _SIZES[settings.size]
    with open_study("more_objects", settings) as study:
        data = digits.mnist("mnist", size.validation, size.test)
        tests = {name: digits.side_by_side(data.test, *x) for name, x in _ROWS.items()}
        study.examples |= {name: tests[name].images[:4] for name in ("three", "three overlapping")}
        for group in heads.groups(settings, study.network, {}, _HEADS):
            shared, one_hot = study.network | size.training, digits.one_hot(data)
            for arm, run in study.compare(group.arms, shared, one_hot, case=group.trunk):
                model = run.program.learner.model(run.saved_state(), run.hyper)
                table = study.table(f"All digits right{group.title_suffix}")
                for name, (images, labels) in tests.items():
                    model.image_shape = images.shape[1:]
                    batches = np.split(images, len(images) // _BATCH_SIZE)
                    logits = np.concatenate([_logits(model, x) for x in batches])
                    table.add(arm, name, share_all_right(logits, labels))


@nnx.jit
def _logits(model: Classifier, images: np.ndarray) -> Array:
    return model(to_unit_range(images)).logits


def share_all_right(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns how often every present class scores above every absent one. A tie is wrong."""
    present, absent = np.where(labels, logits, np.inf), np.where(labels, -np.inf, logits)
    return float((present.min(1) > absent.max(1)).mean())


if __name__ == "__main__":
    command.run(Settings, main)
