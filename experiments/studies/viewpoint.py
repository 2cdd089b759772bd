"""Do capsules know an object from viewpoints that training never showed?

python -m experiments.studies.viewpoint --dataset=views.npz

Networks train on a third of the azimuths, or on the lowest third of the elevations, and are tested
on other objects. Each run is also stopped early, at the final validation accuracy of the worst run
on its trunk.
"""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.load import load_whole
from caps_jax.data.sources import npz, tfds
from caps_jax.support.errors import RunError
from caps_jax.support.settings import PATH, setting
from experiments import command
from experiments.studies import digits, heads, tuning
from experiments.studies import study as studies

_ARMS = studies.ARMS | {"matrix capsules": {"model": "matrix", "routing": "em"}}
_SIDE = 48
_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"steps": 2},
    "small": {"steps": 400, "batch_size": 32},
    "full": {"steps": 30_000, "batch_size": 64},
}
SMALLNORB = "tfds:smallnorb"

_METADATA = ("instance", "azimuth_deg", "elevation_deg", "polar_deg")
_TEST_SHARE, _VALIDATION_SHARE = 0.3, 0.2
_FIRST_FAMILIAR_AZIMUTH = 290  # A third of the circle from here has smallNORB's 300 to 40.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(heads.Settings):
    dataset: str = setting(
        SMALLNORB,
        "smallNORB, or an .npz with instance, azimuth_deg, and elevation_deg or polar_deg.",
        PATH,
    )


def main(settings: Settings) -> None:
    views = read_views(settings.dataset, _SIDE)
    cases = {angle: views.by(angle) for angle in ("azimuth", "elevation")}
    with studies.open_study("viewpoint", settings) as study:
        # A mirror image would be a view from another azimuth.
        shared = study.network | _SIZES[settings.size]
        shared |= {"dataset": settings.dataset, "flip": False}
        groups = heads.groups(settings, study.network, _ARMS, heads.HEADS)
        for group, (angle, (data, novel)) in itertools.product(groups, cases.items()):
            tests = {"familiar": data.test, "novel": novel}
            case = ", ".join(filter(None, (angle, group.trunk)))
            runs = study.compare(group.arms, shared, data, case=case, stoppable=True)
            level = min(tuning.final_validation_accuracy(run) for _, run in runs)
            table = study.table(f"Error on new objects' {angle}s{group.title_suffix}")
            for arm, run in runs:
                matched = tuning.early_stopped_state(run, level)
                states = {"": run.saved_state(), ", matched": matched}
                for when, state in states.items():
                    for name, split in tests.items():
                        table.add(arm, name + when, 1 - tuning.accuracy(run, state, split))


@dataclasses.dataclass(frozen=True)
class Views:
    """All images of a source. `roles` says which split each one's object belongs to."""

    name: str
    class_names: tuple[str, ...]
    images: Split
    roles: np.ndarray
    azimuths: np.ndarray
    elevations: np.ndarray

    def familiar(self, angle: str) -> np.ndarray:
        """Selects a third of the azimuths, or the lowest third of the range of elevations."""
        if angle == "azimuth":
            return (self.azimuths - _FIRST_FAMILIAR_AZIMUTH) % 360 < 120
        return self.elevations <= self.elevations.min() + np.ptp(self.elevations) / 3

    def by(self, angle: str) -> tuple[Dataset, Split]:
        """Returns a data set of the familiar views, and the test objects' other views."""
        seen = self.familiar(angle)
        rows = {role: seen & (self.roles == role) for role in ("train", "validation", "test")}
        rows["novel"] = ~seen & (self.roles == "test")
        for role, chosen in rows.items():
            if not chosen.any():
                raise RunError(f"split by {angle}, {self.name} has no {role} views")
        train, validation, test, novel = map(self.images.take, rows.values())
        return Dataset(f"{self.name}-{angle}", self.class_names, train, validation, test), novel


def read_views(dataset: str, image_size: int) -> Views:
    """Reads smallNORB or an .npz. A split that the source lacks is made of whole objects."""
    if dataset != SMALLNORB and Path(dataset).suffix.lower() != ".npz":
        raise RunError(f"--dataset must be {SMALLNORB} or an .npz with view angles, got {dataset}")
    whole = load_whole(dataset, image_size)
    class_names, splits = whole.class_names, {x: whole.splits[x] for x in whole.names}
    if dataset == SMALLNORB:
        metadata = [_smallnorb_metadata(split) for split in splits]
    else:
        metadata = [_npz_metadata(dataset, split, x.size) for split, x in splits.items()]
    objects, azimuths, elevations = map(np.concatenate, zip(*metadata, strict=True))
    images = digits.joined(splits.values())
    if images.labels.ndim != 1:
        raise RunError(f"{dataset} must have one label for each image")
    roles = np.repeat(np.array(list(splits), object), [x.size for x in splits.values()])
    for role, share in (("test", _TEST_SHARE), ("validation", _VALIDATION_SHARE)):
        if role in splits:
            continue
        for label, class_name in enumerate(class_names):
            left = (images.labels == label) & (roles == "train")
            own = np.unique(objects[left])
            if len(own) < 2:
                raise RunError(f"{class_name} has too few objects to hold some out for {role}")
            held_out = own[-math.ceil(share * len(own)) :]
            roles[left & np.isin(objects, held_out)] = role
    return Views(whole.name, class_names, images, roles, azimuths, elevations)


def _smallnorb_metadata(split: str) -> list[np.ndarray]:
    keys = "instance", "label_azimuth", "label_elevation"
    objects, azimuths, elevations = tfds.read_features("smallnorb", split, keys).T
    return [objects, 20.0 * azimuths, 30.0 + 5 * elevations]


def _npz_metadata(dataset: str, split: str, size: int) -> list[np.ndarray]:
    path = Path(dataset).expanduser()
    stored = {(k, role): x for role in _METADATA for k, x in npz.arrays_named(path, role).items()}
    found = {role: stored[split, role].read() for role in _METADATA if (split, role) in stored}
    for role, x in found.items():
        numeric = x.dtype.kind in "iuf" and np.isfinite(x).all()
        if x.shape != (size,) or not (numeric or role == "instance"):
            wanted = "name or number" if role == "instance" else "finite number"
            raise RunError(f"{stored[split, role].name} must hold one {wanted} for each image")
    if "polar_deg" in found:
        found.setdefault("elevation_deg", 90 - found["polar_deg"].astype(float))
    missing = [role for role in _METADATA[:3] if role not in found]
    if missing:
        raise RunError(
            f"{dataset} has no {missing[0]} for its {split} images: it needs instance, "
            "azimuth_deg, and elevation_deg or polar_deg"
        )
    return [found["instance"], *(found[role].astype(float) for role in _METADATA[1:3])]


if __name__ == "__main__":
    command.run(Settings, main)
