"""Do capsules know an object from viewpoints that training never showed?

python -m experiments.studies.viewpoint --dataset=views.npz

Networks train on a third of the azimuths, or on the lowest third of the elevations, and are tested
on other objects. Each run is also stopped early, at the validation accuracy with which the worst
run on its trunk ends.
"""

import dataclasses
import itertools
from typing import Any

from caps_jax.support.settings import PATH, setting
from experiments import command
from experiments.studies import heads, tuning
from experiments.studies import study as studies
from experiments.studies.data.views import SMALLNORB, read_views

_ARMS = studies.ARMS | {"matrix capsules": {"model": "matrix"}}
_SIDE = 48
_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"steps": 2},
    "small": {"steps": 400, "batch_size": 32},
    "full": {"steps": 30_000, "batch_size": 64},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(heads.Settings):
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
        groups = heads.groups(settings, study.network, _ARMS, heads.HEADS)
        for group, (angle, (data, novel)) in itertools.product(groups, cases.items()):
            tests = {"familiar": data.test, "novel": novel}
            case = ", ".join(filter(None, (angle, group.trunk)))
            runs = study.compare(group.arms, shared, data, case=case, stoppable=True)
            level = min(tuning.last_validation(run) for _, run in runs)
            table = study.table(f"Error on new objects' {angle}s{group.in_titles}")
            for arm, run in runs:
                states = {"": tuning.state_of(run), ", matched": tuning.stopped_at(run, level)}
                for when, state in states.items():
                    for name, split in tests.items():
                        table.add(arm, name + when, 1 - tuning.accuracy(run, state, split))


if __name__ == "__main__":
    command.run(Settings, main)
