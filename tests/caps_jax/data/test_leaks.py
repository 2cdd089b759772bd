"""However the splits are made, nothing that is scored has been trained on."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import caps_jax
from caps_jax.data.decoding.pixels import to_uint8
from caps_jax.data.load import load, load_whole
from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import InMemory
from caps_jax.data.splits.record import SplitRecord, split_files
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from tests import shapes


def noise(ids, side=8):
    """Each number has an image of its own."""
    return np.array([np.random.default_rng(n).integers(256, size=(side, side)) for n in ids], "u1")


def record_of(data):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in split_files(data).items():
            Path(folder, name).write_bytes(content)
        names = "image_shape", "decoding", "class_names", "multi_label", "digest"
        return SplitRecord.read(Path(folder), **{x: getattr(data, x) for x in names})


def write(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def as_arrays(folder, images, labels, patients, given):
    arrays = {}
    for split in {*given}:
        rows = given == split
        arrays |= {f"x_{split}": images[rows], f"y_{split}": labels[rows]}
        arrays |= {f"groups_{split}": patients[rows]}
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def as_folders(folder, images, labels, patients, given):
    for n, image in enumerate(images):
        write(folder / f"{given[n]}/{labels[n]}/p{patients[n]}/{n}.png", image)
    return folder


def as_listing(folder, images, labels, patients, given):
    for n, image in enumerate(images):
        write(folder / f"{n}.png", image)
    rows = (f"{n}.png,{labels[n]},{patients[n]},{given[n]}\n" for n in range(len(images)))
    (folder / "a.csv").write_text("path,label,group,split\n" + "".join(rows))
    return folder / "a.csv"


def as_dicom(folder, images, labels, patients, given):
    for n, image in enumerate(images):
        path = folder / f"{given[n]}/{labels[n]}/IM{n}"
        shapes.write_dicom(path, image, bits=8, PatientID=f"p{patients[n]}")
    return folder


@pytest.mark.parametrize("save", [as_arrays, as_folders, as_listing, as_dicom])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32 - 1),
    has_groups=st.booleans(),
    given_splits=st.sampled_from([(), ("test",), ("val", "test")]),
    folds=st.sampled_from([None, 2, 3]),
)
def test_no_image_and_no_patient_is_on_both_sides(save, seed, has_groups, given_splits, folds):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(30), rng.integers(1, 4, 30))
    ids = np.where(rng.random(len(patients)) < 0.15, rng.integers(9, size=len(patients)), -1)
    ids = np.where(ids < 0, 100 + np.arange(len(ids)), ids)  # Some images are copies of others.
    splits = np.array([*given_splits, *["train"] * (5 - len(given_splits))])[patients // 2 % 5]
    reading = Reading(groups=has_groups, folds=folds, fold=folds and seed % folds)
    with tempfile.TemporaryDirectory() as folder:
        source = str(save(Path(folder), noise(ids), patients % 2, patients, splits))
        data = load(source, reading=reading)
        whole = load_whole(source, data.image_shape, reading, data.decoding)
        again = record_of(data).restore(whole, False, bool(folds))
    shapes.assert_same_data(again, data)
    pixels = [
        {to_uint8(x, None, 255).tobytes() for x in split.images} for split in data.splits.values()
    ]
    assert all(pixels) and not any(a & b for a, b in itertools.combinations(pixels, 2))
    assert set().union(*pixels) == {x.tobytes() for x in noise(ids)}
    if "test" in given_splits:
        assert data.test.size == (splits == "test").sum()
    if has_groups:
        groups = [{*data.groups[split]} for split in data.splits]
        assert not any(a & b for a, b in itertools.combinations(groups, 2))
        assert 20 < sum(map(len, groups)) <= 30


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_nothing_that_trained_any_ancestor_is_scored(seed, has_groups):
    """Each run of the chain has other data, at another size. It may be refused."""
    rng, earlier, trained = np.random.default_rng(seed), None, set()
    for first in rng.permutation([0, 40, 80, 120]):
        ids = np.union1d(first + np.arange(40), rng.choice(first + 40, 20))
        units = ids // 2 if has_groups else ids
        source = InMemory.of(noise(ids), ids // 2 % 2, *([units] if has_groups else []))
        try:
            data = load(source, earlier=earlier, image_size=int(rng.integers(6, 9)))
        except RunError as error:
            assert earlier and ("--init_from" in str(error) or "no test image" in str(error))
            continue
        trained |= {*units[data.names["train"]]}
        assert not trained & {*units[data.names["test"]], *units[data.names["validation"]]}
        earlier = record_of(data)


def test_a_chain_over_two_data_sets_scores_only_what_neither_run_trained_on():
    a, b, both = (InMemory.of(noise(x), x % 3) for x in map(np.arange, (0, 60, 0), (60, 120, 120)))
    first = load(a)
    second = load(b, earlier=record_of(first))
    third = load(both, earlier=record_of(second))
    trained = {*first.names["train"], *(60 + second.names["train"])}
    assert third.test.size and not trained & {*third.names["test"], *third.names["validation"]}


def test_folds_of_what_an_earlier_run_trained_on_are_refused():
    source = InMemory.of(noise(range(60)), np.arange(60) % 2)
    earlier = record_of(load(source))
    with pytest.raises(RunError, match=r"have trained the --init_from run.*without --folds"):
        load(source, earlier=earlier, reading=Reading(folds=3, fold=0))
    kept = load(source, earlier=earlier, reading=Reading(folds=3, fold=0, keep_copies=True))
    assert kept.copied("validation").any() and not kept.copied("test").any()


def test_a_given_test_split_stays_whole_and_its_copies_leave_the_others(tmp_path):
    images, labels = shapes.coloured()
    for split, rows in {"train": slice(24), "val": slice(27, 36), "test": slice(20, 30)}.items():
        shapes.write_folders(tmp_path / split, images[rows], labels[rows])
    assert [x.size for x in load(str(tmp_path)).splits.values()] == [20, 6, 10]
    kept = load(str(tmp_path), reading=Reading(keep_copies=True))
    assert ([x.size for x in kept.splits.values()], kept.copied("test").sum()) == ([24, 9, 10], 4)


@pytest.mark.parametrize("save", [as_arrays, as_folders, as_listing, as_dicom])
def test_given_splits_that_share_a_patient_are_refused(save, tmp_path):
    """The test split has only that one patient."""
    patients, splits = np.arange(44) // 2 % 20, np.array(["train"] * 40 + ["test"] * 4)
    patients[40:] = 7
    source = str(save(tmp_path, noise(range(44)), patients % 2, patients, splits))
    with pytest.raises(RunError, match=r"1 groups stand in both .*\(p?7\).*--nogroups"):
        load(source, validation_size=0)
    assert load(source, reading=Reading(groups=False)).test.size == 4


@pytest.mark.parametrize("rare", [1, 2])
def test_a_class_with_few_patients_does_not_undo_the_groups(rare, tmp_path):
    patients = np.repeat(np.arange(40 + rare), 2)
    labels, splits = patients // 20, np.array(["train"] * len(patients))
    source = str(as_folders(tmp_path, noise(range(len(patients))), labels, patients, splits))
    if rare == 1:
        with pytest.raises(RunError, match=r"no test image of the class 2.*--nogroups"):
            load(source)
    else:
        data = load(source)
        known = [{name.split("/")[2] for name in names} for names in data.names.values()]
        assert sum(map(len, known)) == 42 and data.counts_in(data.test).all()


@pytest.mark.parametrize("heading", ["patient", "Patient ID", "PatientID", "subject_id", "mouse"])
def test_a_column_that_seems_to_name_patients_needs_a_flag(heading, tmp_path):
    n = np.arange(60)
    path = as_listing(tmp_path, noise(n), n // 3 % 2, n // 3, np.array(["train"] * 60))
    path.write_text(path.read_text().replace("group", heading))
    with pytest.raises(RunError, match=r"--group_column=\w+ or, .* --nogroups") as refusal:
        load(str(path))
    column = str(refusal.value).split("--group_column=")[1].split()[0]
    data = load(str(path), reading=Reading(group_column=column))
    assert sum(len({int(x[:-4]) // 3 for x in names}) for names in data.names.values()) == 20
    assert not load(str(path), reading=Reading(groups=False)).groups


@pytest.mark.parametrize(("heading", "values"), [("age", lambda n: n % 17), ("image_id", str)])
def test_other_columns_need_none(heading, values, tmp_path):
    n = np.arange(60)
    path = as_listing(tmp_path, noise(n), n % 2, [*map(values, n)], np.array(["train"] * 60))
    path.write_text(path.read_text().replace("group", heading))
    assert load(str(path)).test.size == 9


def test_a_patient_in_two_folders_joins_them(tmp_path):
    for n, image in enumerate(noise(range(80))):
        path = tmp_path / f"{n // 40}/visit {n // 2}/{n}.dcm"
        shapes.write_dicom(path, image, bits=8, PatientID=f"p{n // 4}" if n % 2 else "")
    assert sorted(np.concatenate([*load(str(tmp_path)).groups.values()])) == sorted(
        f"p{n // 4}" for n in range(80)
    )


@pytest.mark.parametrize("size", [1, 4], ids=["images", "patients"])
def test_a_class_that_cannot_be_in_each_fold_is_named(size):
    units = np.arange(30).repeat(size)
    arrays = noise(range(len(units))), np.where(units < 4, "sick", "well"), units
    source = InMemory.of(*arrays[: 3 if size > 1 else 2])
    with pytest.raises(RunError, match=r"no validation image of the class sick.*5 folds"):
        [load(source, reading=Reading(folds=5, fold=n)) for n in range(5)]
    assert all(load(source, reading=Reading(folds=3, fold=n)) for n in range(3))


def test_a_rare_class_is_tested():
    labels = np.array([0] * 98 + [1] * 2)
    data = load(InMemory.of(noise(range(100)), labels))
    assert data.counts_in(data.test).tolist() == [15, 1]


def test_a_fold_does_not_choose_the_checkpoint_that_it_scores():
    source = InMemory.of(noise(range(60)), np.arange(60) % 2)
    with pytest.raises(RunError, match="a fold would choose the checkpoint"):
        plan_run({"dataset": source, "folds": 2, "fold": 0, "patience": 2})


def listing(folder, name_of, **columns):
    """A CSV of 20 patients with three images each. A column is a function of the row's number."""
    rows = [["path", "label", *columns]]
    for n, image in enumerate(noise(range(60))):
        write(folder / name_of(n), image)
        rows.append([name_of(n), n // 3 % 2, *(x(n) for x in columns.values())])
    (folder / "a.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return str(folder / "a.csv")


@pytest.mark.parametrize(
    "path", ["{c}/Patient{p}_{k}.png", "{c}/{c}{k}x/pat{p:02}/a.png", "{c}/sub-{p}/{k}.png"]
)
def test_a_patient_that_the_paths_name_stays_in_one_split(path, tmp_path):
    patients = {path.format(c=n // 3 % 2, p=n // 3, k=n % 3): n // 3 for n in range(60)}
    csv = listing(tmp_path, [*patients].__getitem__)
    for data in load(csv), load(str(tmp_path), reading=Reading(layout="literal")):
        found = [{patients[name] for name in names} for names in data.names.values()]
        assert sum(map(len, found)) == 20


def test_the_widest_of_several_columns_is_the_one_to_group_by(tmp_path):
    columns = {"study_id": lambda n: n // 2, "age_group": lambda n: n % 2, "PtID": lambda n: n // 3}
    with pytest.raises(RunError, match=r"share their ptid, .*--group_column=ptid"):
        load(listing(tmp_path, "{}.png".format, **columns))


def test_groups_that_part_a_patient_need_a_flag(tmp_path):
    csv = listing(tmp_path, "{}.png".format, group=lambda n: n % 7, patient=lambda n: n // 3)
    with pytest.raises(RunError, match=r"--group_column=patient or, .* --group_pattern= to keep"):
        load(csv)
    assert len({*load(csv, reading=Reading(group_column="patient")).groups["test"]}) < 5


def test_a_column_of_splits_under_another_heading_needs_a_flag(tmp_path):
    csv = listing(tmp_path, "{}.png".format, subset=lambda n: "test" if n < 24 else "train")
    with pytest.raises(RunError, match="--split_column=subset"):
        load(csv)
    assert load(csv, reading=Reading(split_column="subset")).test.size == 24
    assert load(csv, reading=Reading(split_column="")).test.size == 9


def test_an_array_that_seems_to_name_patients_needs_a_flag(tmp_path):
    path, rows = str(tmp_path / "a.npz"), np.arange(60)
    np.savez(path, x=noise(rows), y=rows % 2, patient_id=rows // 3, id=rows)
    with pytest.raises(RunError, match=r"share their patient_id, .*--nogroups"):
        load(path)
    assert not load(path, reading=Reading(groups=False)).groups


def test_a_validation_split_that_copies_the_test_split_is_refused(tmp_path):
    path, x, y = str(tmp_path / "a.npz"), noise(range(60)), np.arange(60) % 2
    np.savez(path, x=x[9:], y=y[9:], x_val=x[:9], y_val=y[:9], x_test=x[:9], y_test=y[:9])
    with pytest.raises(RunError, match="all validation images are copies of test images"):
        load(path)


def test_anonymised_files_are_grouped_by_their_study(tmp_path):
    for n, image in enumerate(noise(range(60))):
        (folder := tmp_path / str(n // 3 % 2)).mkdir(exist_ok=True)
        tags = {"PatientID": "Anonymous", "StudyInstanceUID": f"1.2.{n // 3}"}
        shapes.write_dicom(folder / f"{n}.dcm", np.uint16(image.reshape(8, 8)), **tags)
    found = [
        {int(Path(x).stem) // 3 for x in names} for names in load(str(tmp_path)).names.values()
    ]
    assert sum(map(len, found)) == 20


@pytest.mark.slow
def test_new_images_of_a_trained_patient_are_not_scored_again(tmp_path):
    rows, tiny = np.arange(60), {"model": "linear", "conv_features": 4, "steps": 1}
    data = noise(rows), rows // 3 % 2, [f"P{n // 3:02}" for n in rows]
    run = caps_jax.fit(data, workdir=tmp_path / "run", validation_size=0, **tiny)
    later = noise(rows + 60), data[1], [f"p{n // 3}" for n in rows]
    scores = caps_jax.evaluate(run.path, later)
    assert scores["test_examples"] == run.result["test_examples"] == 60 - scores["test_copies"]
