"""Do capsules that have only seen shifted digits cope with turned, sheared and stretched ones?

python -m experiments.studies.affine

A better network is better on both kinds of digits. So each run is also stopped early, at the final
validation accuracy of the worst run on its trunk.
"""

import dataclasses
from pathlib import Path

import numpy as np

from caps_jax.data.augmentation import warps
from caps_jax.data.dataset import Split
from caps_jax.support.settings import PATH, setting
from experiments import command
from experiments.studies import digits, heads, tuning
from experiments.studies import study as studies

_ARMS: studies.Arms = studies.ARMS | {
    "capsules, shared": {"share_weights": True},
    "uniform, shared": {"share_weights": True, "routing": "uniform"},
}
_SIZES = {
    "tiny": studies.Size({"steps": 2}, validation=20, test=20),
    "small": studies.Size({"steps": 750, "batch_size": 32}, validation=1000, test=2000),
    "full": studies.Size({"steps": 30_000}, validation=5000, test=10_000),
}
_DIGITS_IN_A_CURVE = {"tiny": 10, "small": 500, "full": 10_000}
# For each argument of `linear_map`: its name, its values, and whether their signs alternate.
_CURVES = {
    "degrees": ("turn in degrees", (0, 15, 30, 45, 60), True),
    "shear": ("shear", (0, 0.25, 0.5, 0.75, 1), True),
    "stretch": ("scale", (0.6, 0.8, 1, 1.2, 1.4, 1.6), False),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(heads.Settings):
    affnist: str | None = setting(None, "A .mat file of real affNIST, or a folder of them.", PATH)


def main(settings: Settings) -> None:
    size = _SIZES[settings.size]
    real = settings.affnist and digits.read_affnist(Path(settings.affnist).expanduser())
    with studies.open_study("affine", settings) as study:
        margin = digits.AFFNIST_MARGIN
        centred = digits.mnist("shifted-mnist", size.validation, size.test, margin)
        validation, test = (digits.shifted(x, margin) for x in (centred.validation, centred.test))
        data = dataclasses.replace(centred, validation=validation, test=test)
        tests = {"shifted": test, "affNIST-style": digits.affnist_style(centred.test)}
        if real:
            tests["affNIST"] = real
        study.examples |= {name: split.images for name, split in tests.items()}
        curves = _warped(centred.test.take(slice(_DIGITS_IN_A_CURVE[settings.size])))

        shared = study.network | size.training | {"max_shift": margin}
        for group in heads.groups(settings, study.network, _ARMS, heads.HEADS):
            runs = study.compare(group.arms, shared, data, case=group.trunk, stoppable=True)
            level = min(tuning.final_validation_accuracy(run) for _, run in runs)
            for arm, run in runs:
                matched = tuning.early_stopped_state(run, level)
                for when, state in ("at the end", run.saved_state()), ("when matched", matched):
                    table = study.table(f"Accuracy {when}{group.title_suffix}")
                    for name, split in tests.items():
                        table.add(arm, name, tuning.accuracy(run, state, split))
                for (axis, value), split in curves.items():
                    table = study.table(f"Accuracy when matched{group.title_suffix}", axis)
                    table.add(arm, value, tuning.accuracy(run, matched, split))


def _warped(split: Split) -> dict[tuple[str, float], Split]:
    """Returns the digits under one kind of warp at a time, by the warp's name and amount."""
    warped = {}
    for argument, (axis, values, alternates) in _CURVES.items():
        for value in values:
            amounts = value, -value if alternates else value
            both = [warps.linear_map(**{argument: x}) for x in amounts]
            maps = np.resize(both, (split.size, 2, 2))
            warped[axis, value] = split._replace(images=warps.warp(split.images, maps))
    return warped


if __name__ == "__main__":
    command.run(Settings, main)
