"""Do capsules know an object from viewpoints that training never showed?

python -m experiments.studies.viewpoint --dataset=views.npz

Networks train on a third of the azimuths, or on the lowest third of the elevations, and are tested
on other objects. Each run is also stopped early, at the validation accuracy with which the worst
run ends.
"""

import dataclasses
from typing import Any

from caps_jax.support.settings import PATH, setting
from experiments import command
from experiments.studies import study as studies
from experiments.studies import tuning
from experiments.studies.data.views import SMALLNORB, read_views

_ARMS = studies.ARMS | {"matrix capsules": {"model": "matrix"}}
_SIDE = 48
_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"steps": 2},
    "small": {"steps": 400, "batch_size": 32},
    "full": {"steps": 30_000, "batch_size": 64},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(studies.Settings):
    dataset: str = setting(
        SMALLNORB,
        "Or an .npz that also has instance, azimuth_deg, and elevation_deg or polar_deg.",
        PATH,
    )


def main(settings: Settings) -> None:
    views = read_views(settings.dataset, _SIDE)
    cases = {angle: views.by(angle) for angle in ("azimuth", "elevation")}
    with studies.conducted("viewpoint", settings) as study:
        # A mirror image would be a view from another azimuth.
        shared = (
            study.network | _SIZES[settings.size] | {"dataset": settings.dataset, "flip": False}
        )
        for angle, (data, novel) in cases.items():
            tests = {"familiar": data.test, "novel": novel}
            runs = study.compare(_ARMS, shared, data, case=angle, stoppable=True)
            level = min(tuning.last_validation(run) for _, run in runs)
            for arm, run in runs:
                states = {"": tuning.state_of(run), ", matched": tuning.stopped_at(run, level)}
                for when, state in states.items():
                    for name, split in tests.items():
                        error = 1 - tuning.accuracy(run, state, split)
                        study.table(f"Error on new objects' {angle}s").add(arm, name + when, error)


if __name__ == "__main__":
    command.run(Settings, main)
