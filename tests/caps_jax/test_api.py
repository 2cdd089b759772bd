"""`fit`, `evaluate` and `predict` do from Python what the commands do."""

import signal
import sys
from types import ModuleType

import matplotlib.style
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import caps_jax
from caps_jax.serving import model as serving
from caps_jax.training.tracker import Progress, Tracker
from tests import shapes, tiny

IMAGES, LABELS = shapes.coloured(60)
NAMES = np.array(list(shapes.COLOURS))
SETTINGS = {"conv_features": 8, "primary_types": 2, "class_dim": 4, "decoder": "none"}
SETTINGS |= {"batch_size": 8, "steps": 40, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return shapes.write_folders(tmp_path_factory.mktemp("photos"), IMAGES, LABELS)


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    with matplotlib.style.context("dark_background"):
        return caps_jax.fit(photos, workdir=tmp_path_factory.mktemp("run"), **SETTINGS)


def test_the_users_style_does_not_reach_the_report(run):
    assert Image.open(run.path / "curves.png").convert("L").getpixel((0, 0)) == 255


def test_the_library_loads_nothing_of_the_runner():
    loaded = tiny.python("-c", "import sys, caps_jax; print(*sys.modules)").stdout.split()
    runner = {f"caps_jax.{x}" for x in ("api", "data", "training", "tasks", "reports", "serving")}
    runner |= {f"caps_jax.{x}" for x in ("config", "runs", "sweeps")}
    assert "caps_jax.layers" in loaded
    assert not (runner | {"experiments", "matplotlib", "tensorboardX"}) & {*loaded}
    assert not {"orbax", "tensorstore", "PIL"} & {name.partition(".")[0] for name in loaded}


def test_fit_gives_the_commands_run(finished):
    settings = tiny.SETTINGS | {"decoder_hidden": (4,), "epochs": 1, "seed": np.int64(0)}
    run = caps_jax.fit("mnist", workdir=finished, **settings)
    assert (run.path, run.result["steps"], run.model.class_names[9]) == (finished, 6, "9")
    again = caps_jax.evaluate(finished, eval_limit=20)
    assert again["test_loss"] == pytest.approx(run.result["test_loss"], 1e-5)


def test_evaluate_repeats_the_result_on_the_runs_own_data(run, photos):
    then = {name: x for name, x in run.result.items() if name.startswith("test_")}
    assert then["test_accuracy"] == 1
    then["test_loss"] = pytest.approx(then["test_loss"], rel=1e-5)
    assert caps_jax.evaluate(run.path) == then
    assert caps_jax.evaluate(run.path, photos) == then


def test_other_data_is_scored_whole_and_by_its_class_names(run):
    images, labels = shapes.coloured(30, (20, 9), seed=1)
    names = NAMES[labels[labels > 0]]
    names[:5] = names[1:6]
    scores = caps_jax.evaluate(run.path, (images[labels > 0], names))
    assert (scores["test_examples"], scores["test_accuracy"]) == (20, 0.75)
    with pytest.raises(ValueError, match="and not cat"):
        caps_jax.evaluate(run.path, (images[:2], ["cat", "green"]))


def test_training_images_among_other_data_are_left_out(run):
    scores = caps_jax.evaluate(run.path, (IMAGES, LABELS))
    assert (scores["test_examples"], scores["test_copies"]) == (15, 45)
    kept = caps_jax.evaluate(run.path, (IMAGES, LABELS), keep_copies=True)
    assert kept["test_examples"] == 60
    assert kept["test_loss_without_copies"] == pytest.approx(scores["test_loss"], rel=1e-5)


def test_predict_takes_files_folders_and_arrays(run, photos):
    large = Image.fromarray(IMAGES[1]).resize((50, 70))
    found = run.model.predict([photos / "green", photos / "café/001.png", large, IMAGES[:2] / 255])
    assert found.labels == ["green"] * 20 + ["café"] * 2 + ["blue sky", "café"]
    assert (found.paths[20], found.paths[21]) == (str(photos / "café/001.png"), "image 21")
    assert_allclose(found.lengths[-2:], run.model(IMAGES[:2]).lengths, atol=1e-5)
    assert len(run.model.predict(IMAGES[0]).labels) == 1
    assert len(run.model.predict(IMAGES[:5, ..., 0]).labels) == 5
    with pytest.raises(ValueError, match="does not exist"):
        run.model.predict("absent")


def test_predict_compiles_for_a_few_batch_sizes(run, monkeypatch):
    sizes, outputs = set(), serving._jitted_outputs
    monkeypatch.setattr(serving, "_jitted_outputs", lambda *x: sizes.add(len(x[1])) or outputs(*x))
    whole = run.model.predict(IMAGES[:40]).lengths
    for count in (1, 2, 5, 8, 9, 31):
        assert_allclose(run.model.predict(IMAGES[:count]).lengths, whole[:count], atol=1e-5)
    assert sizes == {1, 8, 32}


@pytest.mark.slow
def test_a_stop_is_an_interrupt_and_the_same_call_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = Tracker.record
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved"):
        patch.setattr(Tracker, "record", lambda *x: signal.raise_signal(2) or record(*x))
        caps_jax.fit((IMAGES, NAMES[LABELS]), **SETTINGS)
    resumed = caps_jax.fit((IMAGES, NAMES[LABELS]), **SETTINGS)
    assert list(tmp_path.glob("runs/*")) == [resumed.path]
    whole = caps_jax.fit((IMAGES, NAMES[LABELS]), workdir="whole", **SETTINGS)
    assert_array_equal(tiny.weights(resumed.path), tiny.weights(whole.path))


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        (IMAGES, {}, r"or \(images, labels\)"),
        ((IMAGES, LABELS[1:]), {}, r"but labels is \(59,\)"),
        ("mnist", {"epoch": 1}, "did you mean epochs"),
        ("mnist", {"steps": 1.5}, "steps must be of type int"),
        ("mnist", {"flip": "no"}, "flip must be of type bool"),
    ],
)
def test_bad_arguments_raise(dataset, settings, message):
    with pytest.raises(ValueError, match=message):
        caps_jax.fit(dataset, **settings)


def test_a_notebook_gets_its_bar_on_stdout(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    Progress(0, 10).close()
    said = capsys.readouterr()
    assert ("0/10" in said.out, said.err) == (True, "")
