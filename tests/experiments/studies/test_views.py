import numpy as np
import pytest

from caps_jax.support.errors import RunError
from experiments.studies.viewpoint import read_views
from tests import shapes


def read(tmp_path, **changes):
    arrays = {name: x for name, x in (shapes.views() | changes).items() if x is not None}
    np.savez(tmp_path / "views.npz", **arrays)
    return read_views(str(tmp_path / "views.npz"), 8)


def seen(split, channel):
    return sorted(set(split.images[:, 0, 0, channel].tolist()))


def test_objects_and_angles_are_held_out(tmp_path):
    data, novel = read(tmp_path).by("azimuth")
    objects = [seen(x, 0) for x in (*data.splits.values(), novel)]
    assert objects == [[0, 1, 10, 11], [2, 12], [3, 4, 13, 14], [3, 4, 13, 14]]
    assert [seen(x, 1) for x in data.splits.values()] == [[0, 30]] * 3
    assert seen(novel, 1) == [6, 12, 18, 24]


def test_a_polar_angle_counts_from_above(tmp_path):
    polar = np.uint8(90 - shapes.views()["elevation_deg"])
    data, novel = read(tmp_path, elevation_deg=None, polar_deg=polar).by("elevation")
    assert (seen(data.train, 2), seen(novel, 2)) == ([0, 20], [40, 90])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"azimuth_deg": None}, "has no azimuth_deg"),
        ({"azimuth_deg": np.zeros(3)}, "one finite number for each image"),
        ({"azimuth_deg": np.full(240, np.nan)}, "one finite number for each image"),
        ({"azimuth_deg": np.zeros(240)}, "has no novel views"),
        ({"instance": np.array(["a", "b"] * 120)}, "too few objects"),
    ],
)
def test_refusals(changes, message, tmp_path):
    with pytest.raises(RunError, match=message):
        read(tmp_path, **changes).by("azimuth")
