"""No group stands in two splits, and folds are stratified."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import InMemory
from caps_jax.data.splits.holding_out import apportion
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, LABELS = shapes.coloured(120, (4, 4))
GROUPS = np.arange(120) // 12 * 3 + LABELS  # of four images each


def assert_apart(dataset):
    known = [{*GROUPS[dataset.names[split]]} for split in dataset.splits]
    assert all(known)
    assert all(not a & b for a, b in itertools.combinations(known, 2))


@given(st.integers(0, 2**32 - 1), st.integers(2, 5), st.booleans())
def test_parts_have_whole_groups_and_their_share_of_each_class(seed, count, mixed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(150), rng.integers(1, 7, 150))
    labels = rng.choice(3, len(groups), p=[0.7, 0.2, 0.1])
    labels = labels if mixed else labels[groups]
    shares = rng.dirichlet([9] * count)
    parts = apportion(labels, groups.astype(str), shares)
    assert len({*zip(groups, parts, strict=True)}) == 150
    for label in np.unique(labels):
        found = np.bincount(parts[labels == label], minlength=count)
        assert np.abs(found - shares * found.sum()).max() <= 12
        assert found.all() or len({*groups[labels == label]}) < count or mixed


def test_a_group_with_a_known_image_keeps_its_part():
    pinned = np.where(GROUPS < 9, 1, -1)
    pinned[0] = 0
    parts = apportion(LABELS, GROUPS, [0.8, 0.2], pinned)
    assert (parts == ((GROUPS > 0) & (GROUPS < 9)))[GROUPS % 3 > 0].all()
    assert not parts[GROUPS == 0].any()


def test_groups_from_an_array(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=IMAGES, y=LABELS, groups=GROUPS)
    assert_apart(data := load(str(path)))
    assert load(InMemory.of(IMAGES, LABELS, [f"p{x}" for x in GROUPS])).digest == data.digest
    ungrouped = Reading(groups=False)
    assert load(str(path), reading=ungrouped).digest == load(InMemory.of(IMAGES, LABELS)).digest
    np.savez(path, x=IMAGES, y=LABELS, groups=[1, 2])
    assert not load(str(path), reading=ungrouped).groups
    with pytest.raises(RunError, match="too few groups \\(0, 1, 2\\)"):
        load(InMemory.of(IMAGES, LABELS, LABELS))
    with pytest.raises(RunError, match="a group for each of 120 images"):
        load(InMemory.of(IMAGES, LABELS, GROUPS[1:]))


def test_groups_from_the_folders_inside_a_class(tmp_path):
    for n, image in enumerate(IMAGES):
        path = tmp_path / str(LABELS[n]) / f"images/p{GROUPS[n]}/day{n % 2}/{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    data = load(str(tmp_path), reading=Reading(layout="literal"))
    assert "groups, such as p0" in data.notes[0]
    known = [{name.split("/")[2] for name in names} for names in data.names.values()]
    assert sum(map(len, known)) == len({*GROUPS})


@pytest.mark.parametrize("groups", [[], [GROUPS]], ids=["images", "groups"])
def test_folds_share_the_lone_runs_test_and_validate_all_the_rest_once(groups):
    source = InMemory.of(IMAGES, LABELS, *groups)
    lone, folds = load(source), [load(source, reading=Reading(folds=4, fold=n)) for n in range(4)]
    validated = np.concatenate([x.names["validation"] for x in folds])
    assert sorted([*validated, *lone.names["test"]]) == [*range(120)]
    for fold in folds:
        assert sorted(np.concatenate([*fold.names.values()])) == [*range(120)]
        assert np.ptp(np.bincount(fold.validation.labels)) <= 4
        assert (fold.validation.images == IMAGES[fold.names["validation"]]).all()
        if groups:
            assert_apart(fold)


def test_a_given_validation_split_joins_the_folds(tmp_path):
    arrays = {"x": IMAGES[:90], "y": LABELS[:90], "x_val": IMAGES[90:106], "y_val": LABELS[90:106]}
    np.savez(path := tmp_path / "a.npz", **arrays, x_test=IMAGES[106:], y_test=LABELS[106:])
    fold = load(str(path), reading=Reading(folds=2, fold=1))
    assert (fold.test.images == IMAGES[106:]).all()
    assert (fold.train.size, fold.validation.size) == (53, 53)
    assert (fold.validation.images == IMAGES[fold.names["validation"]]).all()
