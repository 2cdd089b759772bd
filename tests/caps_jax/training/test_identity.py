"""Which run a command means, and what it says of one that it only recalls."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caps_jax.runs.description import unused_settings
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from experiments import train
from tests import shapes, tiny

IMAGES, LABELS = shapes.coloured(120, (8, 8))
FLAGS = tiny.SETTINGS | {"decoder": "none", "steps": 2, "eval_limit": None}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run on photos/, from within that folder."""
    root = shapes.write_folders(tmp_path_factory.mktemp("x") / "photos", IMAGES, LABELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        train.main(FLAGS | {"dataset": "."})
    return root


@pytest.fixture
def run(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "photos"))
    return next(Path("runs").iterdir())


@pytest.mark.parametrize(
    "idle", [{}, {"conv_gain": 5.0, "decoder_hidden": "3"}, {"spread_end": 0.5}]
)
def test_the_same_run_is_recalled_and_says_so(idle, run, capsys):
    train.main(FLAGS | {"dataset": "."} | idle)
    said = capsys.readouterr().out
    assert list(Path("runs").iterdir()) == [run]
    assert "Recalling a finished run, from caps_jax " in said
    assert "not the code that runs now" not in said
    assert all(f"--{flag}" in said for flag in idle)


def test_a_result_of_other_code_is_named(run, capsys):
    result = json.loads((run / "result.json").read_text())
    result["versions"]["jax"] = "0.1.2"
    (run / "result.json").write_text(json.dumps(result))
    train.main(FLAGS | {"dataset": "."})
    assert "jax 0.1.2" in (said := capsys.readouterr().out)
    assert "not the code that runs now" in said


def test_the_data_may_be_renamed(run, tmp_path, capsys):
    renamed = str(shutil.copytree(".", tmp_path / "other name"))
    for flags in ({}, {"workdir": str(run)}):
        train.main(FLAGS | {"dataset": renamed} | flags)
        assert "Recalling" in capsys.readouterr().out


@pytest.mark.slow
def test_the_weights_of_init_from_are_part_of_a_run(run):
    flags = FLAGS | {"dataset": ".", "init_from": str(run)}
    train.main(flags | {"workdir": "second"})
    before = plan_run(flags).config.workdir
    shutil.rmtree(run)
    train.main(FLAGS | {"dataset": ".", "workdir": str(run), "learning_rate": 0.1})
    assert plan_run(flags).config.workdir != before
    with pytest.raises(RunError, match="the weights that it starts from differ"):
        train.main(flags | {"workdir": "second"})


@pytest.mark.parametrize("known_by", ["pixels", "name"])
def test_images_keep_their_split_under_init_from(known_by, run):
    before = plan_run({"dataset": "."}).dataset
    images, _ = shapes.coloured(20, (8, 8), seed=1)
    shapes.write_folders(Path(), images[:1], [0], ["blue sky/0 new"])
    shapes.write_folders(Path(), images, [0] * 20, ["new class"])
    if known_by == "pixels":
        Path("green/002.png").rename("green/renamed.png")
    size = {"image_size": 6} if known_by == "name" else {}
    after = plan_run({"dataset": ".", "init_from": str(run)} | size).dataset
    for split, names in before.names.items():
        assert {*names} - {"green/002.png"} <= {*after.names[split]}
    assert 2 <= sum(name.startswith("new class") for name in after.names["test"]) <= 4


def test_test_images_that_had_trained_are_refused(run, tmp_path):
    data = plan_run({"dataset": "."}).dataset
    arrays = {"x_train": IMAGES + 1, "y_train": LABELS, "x_test": data.train.images[:9]}
    np.savez(tmp_path / "a.npz", y_test=data.train.labels[:9], **arrays)
    flags = {"dataset": str(tmp_path / "a.npz"), "init_from": str(run)}
    assert plan_run(flags | {"keep_copies": True}).dataset.copied("test").all()
    with pytest.raises(RunError, match="9 of the 9 test images, or their groups, have trained"):
        plan_run(flags)


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({"stem": "downsampling", "decoder": "none"}, {"conv_gain": 9.0, "decoder_hidden": "7"}),
        ({"decoder": "none", "max_shift": 0}, {"reconstruction_weight": 1.0, "fill": "edge"}),
        ({"loss": "cross_entropy", "routing_iters": 1}, {"m_plus": 0.5, "stop_gradient": True}),
    ],
)
@pytest.mark.slow
def test_settings_that_are_called_idle_change_nothing(settings, idle, tmp_path):
    assert idle.keys() <= unused_settings(tiny.plan(**settings).description)
    tiny.train(tmp_path / "a", steps=2, **settings)
    tiny.train(tmp_path / "b", steps=2, **settings | idle)
    assert_array_equal(tiny.weights(tmp_path / "a"), tiny.weights(tmp_path / "b"))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("name", ["fingerprints.npz", "split.csv", "result.json", "config.json"])
def test_a_damaged_file_is_refused_by_name_and_never_counts_as_absent(name, run):
    cut(run / name)
    for flags in ({"workdir": str(run)}, {"init_from": str(run), "workdir": "next"}):
        with pytest.raises(RunError, match=f"{name} is damaged"):
            train.main(FLAGS | {"dataset": "."} | flags)


@pytest.mark.parametrize("name", ["fingerprints.npz", "split.csv", "predictions.csv"])
def test_the_same_command_writes_a_missing_file_again(name, run):
    before = tiny.contents(run)
    (run / name).unlink()
    if name != "predictions.csv":
        with pytest.raises(RunError, match=f"lacks its {name}: .*--workdir={run}"):
            plan_run({"dataset": ".", "init_from": str(run)})
    train.main({"workdir": str(run)})
    assert tiny.contents(run) == before


def test_another_runs_result_is_refused_and_one_without_a_test_loss_is_scored_again(run, finished):
    result = json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(
        json.dumps(json.loads((finished / "result.json").read_text()) | {"steps": 2})
    )
    with pytest.raises(RunError, match=r"result.json is another run's"):
        train.main({"workdir": str(run)})
    (run / "result.json").write_text(json.dumps({"steps": 2}))
    train.main({"workdir": str(run)})
    assert json.loads((run / "result.json").read_text()) == result
