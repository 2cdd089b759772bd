"""The whole job on a folder of images: train, report, predict, start again, export."""

import csv
import dataclasses
import errno
import html
import io
import json
import os
import re
import shutil
import struct
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import caps_jax
from caps_jax.support.errors import RunError
from caps_jax.training import program
from caps_jax.training.planning import plan_run
from experiments import export, predict, train
from tests import shapes, tiny

NAMES = ("<img src=x onerror=alert(1)>", "=1+1", 'café, "$x^$"')
IMAGES, LABELS = shapes.coloured(60)
SMALL = {"conv_features": 8, "primary_types": 2, "class_dim": 4, "decoder_hidden": "8"}
SHORT = {"batch_size": 8, "steps": 40, "learning_rate": 0.02}

# Any import of the two packages fails, so the file must run by itself.
STANDALONE = """
import json, os, sys
import numpy as np
sys.modules["caps_jax"] = sys.modules["experiments"] = None
path, images = sys.argv[1], np.load(sys.argv[2])
if path.endswith(".onnx"):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    call = lambda x: onnxruntime.InferenceSession(path).run(["lengths"], {"images": x})
else:
    import jax
    call = jax.export.deserialize(bytearray(open(path, "rb").read())).call
print(json.dumps([*call(images[:1])[0].tolist(), *call(images[1:])[0].tolist()]))
"""


def fit(dataset, workdir, **flags):
    train.main({"dataset": str(dataset), "workdir": str(workdir)} | SMALL | SHORT | flags)
    return workdir


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return shapes.write_folders(tmp_path_factory.mktemp("photos"), IMAGES, LABELS, NAMES)


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return fit(photos, tmp_path_factory.mktemp("run"), crop=10, standardize=True)


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def test_it_learns_the_colours_and_saves_its_split(run, photos):
    assert json.loads((run / "result.json").read_text())["test_accuracy"] == 1
    header, *rows = rows_of((run / "split.csv").read_text("utf-8-sig"))
    assert header == ["split", "example", "label"]
    assert sorted(label for split, _, label in rows if split == "test") == sorted(
        ["'=1+1", NAMES[0], NAMES[2]] * 3
    )
    assert all((photos / example.removeprefix("'")).exists() for _, example, _ in rows)


def test_the_split_does_not_move_with_the_seed(photos):
    shapes.assert_same_data(
        *(plan_run({"dataset": str(photos), "seed": n}).dataset for n in (0, 1))
    )


def test_a_run_on_changed_data_is_refused(run, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / photos.name)
    fit(moved, run, crop=10, standardize=True)
    Image.fromarray(IMAGES[0]).save(moved / NAMES[1] / "001.png")
    with pytest.raises(RunError, match="the images, labels or splits differ"):
        fit(moved, run, crop=10, standardize=True)


def test_the_report_is_whole_and_names_stay_text(run):
    page = (run / "report.html").read_text("utf-8")
    assert re.findall("<h2>(.*?)</h2>", page) == [
        *("Errors", "Confusion matrix", "ROC and precision-recall curves", "The run", "Curves"),
        *("Reconstructions", "Perturbations", "Routing"),
    ]
    assert all(f"<th>{html.escape(name)}</th>" in page for name in NAMES)
    assert "<img src=x" not in page
    for name in ("roc", "precision_recall", "curves"):
        assert (run / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Image.open(run / f"{name}.png").width > 600
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert re.findall(r'<td style="[^"]*">(\d*)</td>', page) == ["3", "", "", ""] * 2 + ["3"]


def test_tensorboard_has_the_log(run):
    (path,) = (run / "tensorboard").iterdir()
    data, logged = path.read_bytes(), {}
    while data:  # A record is its length, a checksum, the event, and another checksum.
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged |= {(event.step, x.tag): x.simple_value for x in event.summary.value}
    lines = tiny.metrics(run)
    expected = {(x["step"], name): x[name] for x in lines for name in x.keys() - {"step"}}
    assert (40, "coupling_entropy") in logged
    assert logged == pytest.approx(expected)


def test_predictions_match_the_library(run, photos, tmp_path, capsys):
    large = np.asarray(Image.fromarray(IMAGES[2]).resize((50, 70)))
    Image.fromarray(large).save(tmp_path / "large.png")
    np.savez(tmp_path / "arrays.npz", images=large[None] / 255)
    (tmp_path / "broken.jpg").write_bytes(b"")
    paths = [photos / NAMES[1], *(tmp_path / x for x in ("broken.jpg", "large.png", "arrays.npz"))]
    flags = {"workdir": str(run), "poses": str(tmp_path / "poses.npz"), "batch_size": 16}
    with pytest.raises(RunError, match=r"broken\.jpg is not an image"):
        predict.main(predict.Settings(paths=tuple(map(str, paths)), **flags))
    header, *rows = rows_of(capsys.readouterr().out)
    assert header == ["path", "label", NAMES[0], "'=1+1", NAMES[2]]
    assert [row[1] for row in rows] == ["'=1+1"] * 20 + [NAMES[2]] * 2
    model = caps_jax.load(run)
    expected = model(np.stack([*IMAGES[1::3], *[model.prepare(large)] * 2]))
    assert_allclose(np.float32([row[2:] for row in rows]), expected.lengths, atol=1e-5)
    with np.load(tmp_path / "poses.npz") as saved:
        assert saved["paths"].tolist() == [row[0] for row in rows]
        assert_allclose(saved["poses"], expected.capsules, atol=1e-5)


@pytest.mark.slow
def test_the_predict_command_prints_only_csv(run, photos):
    file = photos / NAMES[2] / "002.png"
    process = tiny.python("-m", "experiments.predict", f"--workdir={run}", file, devices=1)
    assert process.returncode == 0, process.stderr
    assert [row[:2] for row in rows_of(process.stdout)] == [
        ["path", "label"],
        [str(file), NAMES[2]],
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workdir": None}, "give --workdir"),
        ({"workdir": "."}, "not a run folder"),
        ({"routing_iters": 10**9}, "at most 1,000"),
        ({"paths": ()}, "at least one"),
        ({"paths": ("absent",)}, "does not exist"),
        ({"paths": (".",)}, "holds no images"),
        ({"poses": "a.npz"}, "would overwrite"),
    ],
)
def test_predict_refuses_before_it_prints(flags, message, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", images=IMAGES)
    with pytest.raises(RunError, match=message):
        predict.main(predict.Settings(**{"workdir": str(run), "paths": ("a.npz",)} | flags))
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_a_new_run_takes_the_weights_of_the_classes_that_it_knows(run, tmp_path, capsys):
    images, labels = shapes.coloured(30, (20, 20), seed=1)
    several = np.eye(3, dtype=bool)[labels][:, :2] | (labels == 2)[:, None]
    np.savez(tmp_path / "new.npz", images=images, labels=several, class_names=[NAMES[2], "new"])
    flags = {"init_from": str(run), "steps": 1, "learning_rate": 1e-12, "batch_size": 8}
    train.main({"dataset": str(tmp_path / "new.npz"), "workdir": str(tmp_path / "run")} | flags)
    assert "knows 1 of the 2 classes\n" in capsys.readouterr().out
    old, new = caps_jax.load(run), caps_jax.load(tmp_path / "run")
    assert (new.image_shape, new.multi_label) == (old.image_shape, True)
    assert new.network.scaling != old.network.scaling  # Each is that of its own training split.
    new.network.scaling = nnx.static(old.network.scaling)
    assert_allclose(
        *(m.network.primary_capsules(m.preprocess(IMAGES)) for m in (old, new)), 0, 1e-6
    )
    assert_array_equal(new.network.classes.kernel[:, 0], old.network.classes.kernel[:, 2])
    rows = [model.network.decoder.layers[0].kernel[...] for model in (new, old)]
    assert_array_equal(rows[0][:4], rows[1][8:])
    assert "falsely found" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize("suffix", [".jax", pytest.param(".onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stem", [pytest.param("paper", marks=pytest.mark.slow), "downsampling"])
def test_an_export_runs_by_itself_at_any_batch_size(stem, suffix, request, tmp_path):
    if suffix == ".onnx":
        pytest.importorskip("jax2onnx")
    workdir = request.getfixturevalue("finished" if stem == "paper" else "run")
    images = tiny.mnist().test.images[:8] if stem == "paper" else IMAGES[:8]
    path, model = tmp_path / f"model{suffix}", caps_jax.load(workdir)
    export.main(export.Settings(workdir=str(workdir), output=str(path)))
    np.save(tmp_path / "images.npy", np.float32(images / 255))
    process = tiny.python("-c", STANDALONE, path, tmp_path / "images.npy", devices=1)
    assert process.returncode == 0, process.stderr
    assert_allclose(json.loads(process.stdout), model(images).lengths, rtol=1e-3, atol=1e-6)
    about = json.loads(path.with_name(f"{path.name}.json").read_text())
    assert about["class_names"] == list(model.class_names)
    assert "BICUBIC" in about["resize"]


@pytest.mark.slow
def test_an_export_is_in_full_float32_and_a_failed_one_keeps_the_last(run, tmp_path, monkeypatch):
    settings = export.Settings(workdir=str(run), output=str(tmp_path / "model.jax"))
    export.main(settings)
    before = tiny.contents(tmp_path)
    text = jax.export.deserialize(bytearray(before[Path("model.jax")])).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert [x for x in products if "HIGHEST" not in x] == []

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*model\.jax"):
        export.main(dataclasses.replace(settings, routing_iters=1))
    assert tiny.contents(tmp_path) == before


@pytest.mark.slow
def test_scans_with_odd_names_keep_their_range_to_predict_and_export(tmp_path, capsys):
    scans, names = np.uint16(IMAGES[..., 0] + 20 * LABELS[:, None, None]) * 8, ("a\r", "猫", "\x1b")
    root = shapes.write_folders(tmp_path / "scans [1]", scans, LABELS, names)
    run = fit(root, tmp_path / "project [v2]/run")
    assert caps_jax.load(run).pixel_range == (scans.min(), scans.max())
    assert "<th>猫</th>" in (run / "report.html").read_text("utf-8")
    assert (run / "reconstructions.png").exists()
    assert "\x1b" not in capsys.readouterr().out
    predict.main(predict.Settings(workdir=str(run), paths=(str(root / names[0]),)))
    assert [row[1] for row in rows_of(capsys.readouterr().out)[1:]] == [r"a\r"] * 20
    export.main(export.Settings(workdir=str(run), output=str(tmp_path / "model")))
    assert json.loads((tmp_path / "model.json").read_text())["pixel_range"][1] == scans.max()


def test_the_children_stay_bounded_and_too_large_a_step_is_refused(tmp_path, monkeypatch):
    images, labels = shapes.coloured(12, (300, 400))
    np.savez(tmp_path / "large.npz", images=images, labels=labels)
    flags = {"dataset": str(tmp_path / "large.npz"), "workdir": str(tmp_path / "run")}
    plan = plan_run(flags | {"image_size": 400})
    network = program.Program(plan.config, plan.dataset).summary()[-2]
    assert "300x400x3 -> downsampling stem -> 5x7x16 primary capsules" in network
    monkeypatch.setattr(program, "room_for_step", lambda _: 2**28)
    with pytest.raises(RunError, match="a step needs at least"):
        train.main(flags | {"image_size": 400, "stem": "paper"})
    assert not (tmp_path / "run").exists()
