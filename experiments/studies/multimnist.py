"""Can capsules pull two overlapping digits apart?

python -m experiments.studies.multimnist

A network's answer is its two best classes. Training pairs are made anew in every step.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from caps_jax.data.dataset import Split
from caps_jax.models.pixels import to_unit_range
from caps_jax.support.settings import setting
from caps_jax.tasks.overlapping import draw_each, two_best
from caps_jax.training.run import Run
from experiments import command
from experiments.studies import heads, tuning
from experiments.studies.data import digits
from experiments.studies.figure import EXAMPLES
from experiments.studies.study import ARMS, Study, conducted

_PAPER = {"max_shift": digits.MULTIMNIST_MARGIN, "reconstruction_weight": 0.0005}
# The training, validation digits, test digits, and the partners of each.
_SIZES = {
    "tiny": ({"steps": 2}, 100, 100, 1),
    "small": ({"steps": 1600, "batch_size": 32}, 2000, 10_000, 1),
    "full": ({"steps": 200_000}, 5000, 10_000, 10),
}
_SCALES = {f"{x:g}": {"agreement_scale": x} for x in (1.0, 3.0, heads.SCALE, 30.0, 100.0)}
_SCALES["learnt"] = {"agreement_scale": heads.SCALE, "learn_agreement_scale": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(heads.Settings):
    decoder: bool = setting(False, "Gives the capsule heads a decoder, which draws the digits.")


def main(settings: Settings) -> None:
    training, *scored = _SIZES[settings.size]
    with conducted("multimnist", settings) as study:
        data, single = digits.multimnist(*scored)
        shared = study.network | _PAPER | training
        study.examples["input"] = data.test.images
        drawing = {"decoder": "dense"} if settings.decoder else {}
        routed = {name: x | drawing for name, x in (heads.ROUTED | heads.MAX_MIN).items()}
        for group in heads.groups(settings, study.network, ARMS, heads.HEADS | routed):
            runs = study.compare(group.arms, shared, data, "overlapping", group.trunk)
            for arm, run in runs:
                scores, _ = run.steps.evaluate(tuning.state_of(run), run.hyper, data.test)
                table = study.table(f"Test error{group.in_titles}")
                table.add(arm, "exact pair", 1 - scores["accuracy"])
                table.add(arm, "each digit", 1 - scores["digit_accuracy"])
            if group.trunk and not settings.heads:
                _by_scale(study, group.trunk, shared | group.arms["scaled"], dict(runs)["scaled"])
            drawers = [run for _, run in runs if run.description.arguments.get("decoder")]
            if drawers and "truth" not in study.examples:
                study.examples |= _pulled_apart(drawers[0], single)


def _by_scale(study: Study, trunk: str, settings: dict[str, Any], scaled: Run) -> None:
    for name, scale in _SCALES.items():
        error = 1 - tuning.last_validation(study.vary(settings | scale, scaled, "overlapping"))
        study.table("Validation error", "agreement scale").add(f"{trunk} trunk", name, error)


def _pulled_apart(run: Run, single: Split) -> dict[str, np.ndarray]:
    """The first test pairs, right or wrong, as a run draws them."""
    (sums, _), true, classes = digits.fixed_pairs(single)
    model = run.program.learner.model(tuning.state_of(run), run.hyper)
    output = nnx.jit(lambda model: model(to_unit_range(sums[:EXAMPLES])))(model)
    best, classes = np.asarray(two_best(output)), classes[:EXAMPLES]
    crossed = (best * classes[:, ::-1]).sum((1, 2)) > (best * classes).sum((1, 2))
    best = np.where(crossed[:, None, None], best[:, ::-1], best)  # A digit keeps its colour.
    drawn = np.asarray(nnx.jit(draw_each)(model, output, jnp.asarray(best)))
    return {"input": sums, "pulled apart": _coloured(drawn), "truth": _coloured(true[:EXAMPLES])}


def _coloured(pairs: np.ndarray) -> np.ndarray:
    """`[N, 2, H, W, 1]` in red and cyan, which add up to white."""
    return np.concatenate([pairs[:, 0], pairs[:, 1], pairs[:, 1]], -1)


if __name__ == "__main__":
    command.run(Settings, main)
