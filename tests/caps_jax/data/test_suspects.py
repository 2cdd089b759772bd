"""One rule finds groups that were not named, in paths, columns and arrays."""

import re

import numpy as np
import pytest
from PIL import Image

from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.support.errors import RunError

ROWS = np.arange(96)
OWNERS = ROWS // 4
LABELS = OWNERS % 2
IMAGES = np.random.default_rng(0).integers(256, size=(96, 8, 8), dtype=np.uint8)


def write(root, paths):
    for path, image in zip(paths, IMAGES, strict=False):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / path)
    return str(root)


def assert_no_owner_is_cut(data, owner_of):
    owners = [{owner_of(name) for name in names} for names in data.names.values()]
    assert all(owners) and sum(map(len, owners)) == len(set().union(*owners))


@pytest.mark.parametrize(
    "name",
    [
        lambda owner, n: f"P{owner:03}_slice{n % 4}.png",
        lambda owner, n: f"patient_{chr(65 + owner)}_{n % 4}.png",
        lambda owner, n: f"rec{owner}-{n % 4}.png",
        lambda owner, n: f"patient{owner}_{n % 4}.png" if owner < 10 else f"{n}.png",
        lambda owner, n: f"slide_{owner}_x{n % 2}_y{n % 4 // 2}.png",
        lambda owner, n: f"TCGA-A1-{owner:04}-01Z_{n % 4}_{n}.png",
        lambda owner, n: f"{['', 'flip_', 'rot_', 'blur_'][n % 4]}img{owner}.png",
        lambda owner, n: f"n{n}_P{owner}_cam{n % 4}.png",
        lambda owner, n: f"s{owner}{'abcd'[n % 4]}.png",
    ],
    ids=range(9),
)
def test_names_that_repeat_stop_the_run_and_the_pattern_settles_it(name, tmp_path):
    owners = {f"{'ab'[x % 2]}/{name(x, n)}": x for n, x in enumerate(OWNERS)}
    root = write(tmp_path, owners)
    with pytest.raises(RunError, match="--nogroups") as refusal:
        load(root)
    pattern = re.search("--group_pattern='(.*)'", str(refusal.value))[1]
    data = load(root, reading=Reading(group_pattern=pattern))
    assert_no_owner_is_cut(data, lambda path: path if path[2].isdigit() else owners[path])
    assert not load(root, reading=Reading(groups=False)).groups


@pytest.mark.parametrize("name", ["bearing", "session", "speaker", "q"])
def test_an_array_of_any_name_that_goes_with_the_labels_stops_the_run(name, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=IMAGES, y=LABELS, **{name: OWNERS})
    with pytest.raises(RunError, match=f"--group_column={name} "):
        load(str(path))
    assert_no_owner_is_cut(load(str(path), reading=Reading(group_column=name)), OWNERS.take)


@pytest.mark.parametrize("values", [ROWS, ROWS % 12 // 2 + ROWS // 48, LABELS, ROWS % 3])
def test_an_array_that_is_unique_or_coarse_or_mixed_does_not(values, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=IMAGES, y=LABELS, extra=values)
    assert not load(str(path)).groups


def test_a_fact_about_a_patient_is_not_taken_for_the_patient(tmp_path):
    facts = {"patient_sex": OWNERS // 2 % 2, "textile": ROWS % 5, "example_type": ROWS % 7}
    np.savez(
        path := tmp_path / "a.npz",
        x=IMAGES,
        y=LABELS,
        **facts,
        table=np.rec.fromarrays([ROWS, ROWS]),
    )
    assert not load(str(path)).groups
    np.savez(path, x=IMAGES, y=LABELS, **facts, patient_age=OWNERS % 12, lesion_id=OWNERS)
    with pytest.raises(RunError, match="--group_column=lesion_id"):
        load(str(path))


def test_what_the_user_held_out_is_the_test_split(tmp_path):
    arrays = {"x_train": IMAGES[:72], "y_train": LABELS[:72], "x_val": IMAGES[72:]}
    np.savez(path := tmp_path / "a.npz", **arrays, y_val=LABELS[72:])
    data = load(str(path))
    np.testing.assert_array_equal(data.test.images[..., 0], IMAGES[72:])
    assert data.train.size + data.validation.size == 72


@pytest.mark.parametrize(
    "paths",
    [
        [f"{x}/{y}/case{n}.png" for x in ("train", "test") for y in "ab" for n in range(20)],
        [f"{x}/{y}/subject_{n}.jpg" for x in ("train", "test") for y in "ab" for n in range(20)],
        [f"person{y}/{n}.png" for y in (1, 2) for n in range(40)],
        [f"{y}/{y}_{n}.png" for y in ("cat", "dog") for n in range(40)],
        [f"{y}/IMG_{n}.png" for y in ("cat", "dog") for n in range(40)],
        [f"{y}/{n}.{x}" for y in ("cat", "dog") for n in range(20) for x in ("jpg", "png")],
    ],
    ids=["cases", "subjects", "classes", "class names", "a camera's names", "two suffixes"],
)
def test_ordinary_names_need_no_flag(paths, tmp_path):
    data = load(write(tmp_path, paths))
    assert (sum(x.size for x in data.splits.values()), data.groups) == (80, {})


def test_a_class_keeps_its_only_training_example(tmp_path):
    series = np.random.default_rng(0).normal(size=(54, 30))
    labels = np.arange(54) % 18
    arrays = {"x_train": series[:18], "y_train": labels[:18], "x_test": series[18:]}
    np.savez(path := tmp_path / "a.npz", **arrays, y_test=labels[18:])
    assert load(str(path), reading=Reading(input="series")).train.size == 18
