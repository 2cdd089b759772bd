"""Objects seen from known angles, split into familiar and novel views of held-out objects."""

import dataclasses
import importlib
import math
from pathlib import Path

import numpy as np

from caps_jax.data import npz
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.load import load_whole
from caps_jax.support.errors import RunError

SMALLNORB = "tfds:smallnorb"

_ABOUT = ("instance", "azimuth_deg", "elevation_deg", "polar_deg")
_TEST_SHARE, _VALIDATION_SHARE = 0.3, 0.2
_FIRST_FAMILIAR_AZIMUTH = 290  # A third of the circle from here has smallNORB's 300 to 40.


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
        """A third of the circle of azimuths, or the lowest third of the range of elevations."""
        if angle == "azimuth":
            return (self.azimuths - _FIRST_FAMILIAR_AZIMUTH) % 360 < 120
        return self.elevations <= self.elevations.min() + np.ptp(self.elevations) / 3

    def by(self, angle: str) -> tuple[Dataset, Split]:
        """A data set of the familiar views, and the test objects' other views."""
        seen = self.familiar(angle)
        rows = {role: seen & (self.roles == role) for role in ("train", "validation", "test")}
        rows["novel"] = ~seen & (self.roles == "test")
        if empty := [name for name, chosen in rows.items() if not chosen.any()]:
            raise RunError(f"split by {angle}, {self.name} has no {empty[0]} views")
        train, validation, test, novel = map(self.images.take, rows.values())
        return Dataset(f"{self.name}-{angle}", self.class_names, train, validation, test), novel


def read_views(dataset: str, image_size: int) -> Views:
    """Reads smallNORB or an .npz. A split that the source lacks is made of whole objects."""
    if dataset != SMALLNORB and Path(dataset).suffix.lower() != ".npz":
        raise RunError(f"--dataset must be {SMALLNORB} or an .npz with view angles, got {dataset}")
    whole = load_whole(dataset, image_size)
    name, class_names, splits = (
        whole.name,
        whole.class_names,
        {x: whole.splits[x] for x in whole.names},
    )
    read = _of_smallnorb if dataset == SMALLNORB else _of_npz
    about = [read(dataset, split, x.size) for split, x in splits.items()]
    objects, azimuths, elevations = map(np.concatenate, zip(*about, strict=True))
    images = Split(*map(np.concatenate, zip(*splits.values(), strict=True)))
    if images.labels.ndim != 1:
        raise RunError(f"{dataset} must have one label for each image")
    roles = np.repeat(np.array(list(splits), object), [x.size for x in splits.values()])
    for role, share in (("test", _TEST_SHARE), ("validation", _VALIDATION_SHARE)):
        for label, class_name in enumerate(class_names) if role not in splits else ():
            left = (images.labels == label) & (roles == "train")
            own = np.unique(objects[left])
            if len(own) < 2:
                raise RunError(f"{class_name} has too few objects to hold some out for {role}")
            roles[left & np.isin(objects, own[-math.ceil(share * len(own)) :])] = role
    return Views(name, class_names, images, roles, azimuths, elevations)


def _of_smallnorb(dataset: str, split: str, size: int) -> list[np.ndarray]:
    keys = "instance", "label_azimuth", "label_elevation"
    tfds = importlib.import_module("caps_jax.data.tfds")
    objects, azimuths, elevations = tfds.read_features("smallnorb", split, keys).T
    return [objects, 20.0 * azimuths, 30.0 + 5 * elevations]


def _of_npz(dataset: str, split: str, size: int) -> list[np.ndarray]:
    stored = npz.find_arrays(Path(dataset).expanduser(), _ABOUT)
    found = {role: stored[split, role].whole() for role in _ABOUT if (split, role) in stored}
    for role, x in found.items():
        numeric = x.dtype.kind in "iuf" and np.isfinite(x).all()
        if x.shape != (size,) or not (numeric or role == "instance"):
            wanted = "name or number" if role == "instance" else "finite number"
            raise RunError(f"{stored[split, role].name} must hold one {wanted} for each image")
    if "polar_deg" in found:
        found.setdefault("elevation_deg", 90 - found["polar_deg"].astype(float))
    if missing := [role for role in _ABOUT[:3] if role not in found]:
        raise RunError(
            f"{dataset} has no {missing[0]} for its {split} images: it needs instance, "
            "azimuth_deg, and elevation_deg or polar_deg"
        )
    return [found["instance"], *(found[role].astype(float) for role in _ABOUT[1:3])]
