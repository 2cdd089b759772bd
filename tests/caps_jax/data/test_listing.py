"""--dataset=FILE.csv, as spreadsheets save it."""

import pytest
from PIL import Image

from caps_jax.data.load import load, load_whole
from caps_jax.data.settings import Reading
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, LABELS = shapes.coloured(36)
NAMES = list(shapes.COLOURS)
ROWS = [f"{NAMES[y]}/{n:03}.png,{NAMES[y]},p{n // 3}" for n, y in enumerate(LABELS)]
CLEAN = "\n".join(["path,label,group", *ROWS, ""])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shapes.write_folders(tmp_path_factory.mktemp("listed"), IMAGES, LABELS)


def read(folder, text, loader=load, **reading):
    (folder / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return loader(str(folder / "list.csv"), reading=Reading(**reading))


def whole(path, reading):
    return load_whole(path, 16, reading)


def test_without_groups_it_is_the_folders_data(folder):
    assert read(folder, CLEAN, groups=False).digest == load(str(folder)).digest


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("path,label,group", '"Path",LABEL, Group,,'),
        "Tiles, all sites; 2024\n,,\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace(".png", ".PNG").replace(",p1\n", ",P1\n", 1),
        "\n".join(["path,label,group", *(x.split("/")[1].replace(".png", "") for x in ROWS[::-1])]),
        CLEAN.replace("é", "e\u0301"),
        CLEAN + CLEAN,
        CLEAN.replace(" ", "\xa0", 3),
        CLEAN.replace(",p", ",0").replace(",07\n", ",7.0\n", 1),
    ],
    ids=range(14),
)
def test_a_file_as_it_is_saved_gives_the_same_data(text, folder):
    ours, clean = read(folder, text), read(folder, CLEAN)
    assert (ours.digest, ours.class_names) == (clean.digest, tuple(NAMES))
    assert ours.digest != read(folder, CLEAN, groups=False).digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("cp1252"), 'save it as "CSV UTF-8"'),
        (CLEAN.encode("utf-16"), 'save it as "CSV UTF-8"'),
        ("", "no header with path and label, but nothing"),
        (CLEAN.replace("path,", "file,"), "but file, label, group: name the columns"),
        (CLEAN.replace("group", "label"), "2 columns named label"),
        ("path,label\n", "no rows"),
        (CLEAN.replace("001.png", "x.png"), r"not found in line 3 \(café/x.png\)"),
        (CLEAN.replace(",café,p0", ",,p0"), "no label in line 3"),
        (CLEAN.replace(",café,p0", ",#N/A,p0"), "that it is missing, in line 3"),
        (
            CLEAN.replace(",café,p0", ",Café,p0"),
            "two spellings of a class, 'café' and 'Café', in line 3",
        ),
        (CLEAN.replace(",café,p0", ",café;green,p0"), "--label_separator=';'"),
        (CLEAN.replace(",café,p0", ",café,green,p0"), "more cells than headings in line 3"),
        (CLEAN.replace(",café,p0", ",café,"), "no group in line 3"),
        (CLEAN + "café/001.png,green,p0", "an image again, .* in line 38"),
        (CLEAN.replace("group", "split"), r"an unknown split in line 2 \(p0\)"),
        (
            CLEAN.replace("group", "group,split")
            .replace("\n", ",train\n")
            .replace("p0,train", "p0,test", 1)
            .replace("split,train", "split"),
            r"stand in both the test and train splits \(p0\)",
        ),
    ],
    ids=range(16),
)
def test_an_ambiguous_file_is_refused_by_its_cause(text, message, folder):
    with pytest.raises(RunError, match=message):
        read(folder, text)


def test_a_name_that_fits_an_image_and_its_mask_is_refused(tmp_path):
    shapes.write_folders(tmp_path, IMAGES, LABELS)
    Image.fromarray(IMAGES[0]).save(tmp_path / "café/001.jpg")
    with pytest.raises(RunError, match=r"café/001\.jpg or café/001\.png"):
        read(tmp_path, CLEAN.replace(".png", ""))
    assert read(tmp_path, CLEAN.replace(".png", ""), exclude=("*.jpg",)).train.size == 27


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("path,label\n000,a|b\n001,b\n002,", {}),
        (
            "id;tags\n000;b a\n001;b\n002;",
            {"path_column": "id", "label_column": "tags", "label_separator": " "},
        ),
        ("path,a,b\n000,1,TRUE\n001,0.0,1\n002,0,0", {"label_column": "a,b"}),
    ],
)
def test_several_labels(text, flags, folder):
    data = read(folder, text, whole, **flags)
    found = dict(zip(data.names["train"], data.train.labels.tolist(), strict=True))
    assert found == {"blue sky/000.png": [1, 1], "café/001.png": [0, 1], "green/002.png": [0, 0]}


def test_given_splits_are_kept_and_an_unlabelled_test_is_left_out(folder):
    text = "path,label,split\n000,1.0,Train\n001,2,train\n003,1,VAL\n004,,test"
    data = read(folder, text, whole)
    assert (data.class_names, [x.size for x in data.splits.values()]) == (("1", "2"), [2, 1, 0])
    assert "the 1 test rows" in data.notes[0]


@pytest.mark.parametrize("spelling", ["green.", "ｇｒｅｅｎ", "green\u200b", "'green'", "Green"])  # noqa: RUF001
def test_another_spelling_is_no_new_class(spelling, folder):
    with pytest.raises(RunError, match=r"two spellings of a class, .* in line 4"):
        read(folder, CLEAN.replace(",green,p0", f",{spelling},p0"))


@pytest.mark.parametrize(
    "cell", [*(f"café{x}green" for x in ("#", "+", "/", " & ", " and ")), "café#x"]
)
def test_joined_labels_are_no_new_class(cell, folder):
    text = CLEAN.replace(",café,p0", f",{cell},p0")
    with pytest.raises(RunError, match="may be several labels in line 3") as refusal:
        read(folder, text)
    separator = str(refusal.value).split("--label_separator='")[1].split("'")[0]
    assert read(folder, text, whole, label_separator=separator).multi_label


@pytest.mark.parametrize("delimiter", [",", "\t", "   "])
@pytest.mark.parametrize("header", ["", "file,kind,who\n"])
def test_columns_by_number(delimiter, header, folder):
    rows = (f"{n:03}.png,{y / 3},p{n // 3}\n" for n, y in enumerate(LABELS))
    text = (header + "".join(rows)).replace(",", delimiter)
    with pytest.raises(RunError, match="--path_column=1 --label_column=2"):
        read(folder, text)
    data = read(folder, text, path_column="1", label_column="2", group_column="3")
    assert data.digest == read(folder, CLEAN).digest


def test_amounts_are_no_classes(folder):
    text = "path,label\n" + "".join(f"{n:03}.png,{n / 7:.2f}\n" for n in range(36))
    with pytest.raises(RunError, match="regression is not taken"):
        read(folder, text)
