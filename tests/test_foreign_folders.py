"""A run or a sweep from someone else runs no code without trust, and writes nothing elsewhere."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import caps_jax
from experiments import export, predict, sweep, train
from tests import shapes, tiny

FLAGS = tiny.SETTINGS | {"dataset": "data.npz", "decoder": "none", "steps": 2, "log_every": 1}
GIFT = "from pathlib import Path\nPath('ran').touch()\ndef f(votes, iters): return votes.mean(1)\n"

OPENINGS = {
    "load": lambda: caps_jax.load("run"),
    "evaluate": lambda: caps_jax.evaluate("run"),
    "predict": lambda: predict.main(predict.Settings(workdir="run", paths=("data.npz",))),
    "export": lambda: export.main(export.Settings(workdir="run", output="run/model.jax")),
    "resume": lambda: train.main(FLAGS | {"workdir": "run"}),
    "workdir alone": lambda: train.main({"workdir": "run"}),
    "init_from": lambda: train.main(FLAGS | {"init_from": "run"}),
    "continue_from": lambda: train.main({"continue_from": "run", "steps": 3}),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    images, labels = shapes.coloured(60, (8, 8))
    np.savez(root / "data.npz", images=images, labels=labels)
    (root / "gift.py").write_text(GIFT)
    (root / "thesis").write_text("years of work\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        train.main(FLAGS | {"workdir": "run"})
    return root


@pytest.fixture(autouse=True)
def within_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("gift", None)


def edit_config(change):
    """Changes config.json, and the copy of it in each checkpoint."""
    config = json.loads(Path("run/config.json").read_text())
    change(config)
    Path("run/config.json").write_text(json.dumps(config))
    for path in Path("run").glob("checkpoints/*/about/metadata"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"description": config}))


def assert_refused(*openings):
    for name in openings:
        with pytest.raises(ValueError, match=r"damaged|trust_code"):
            OPENINGS[name]()
    assert not Path("ran").exists()


@pytest.mark.parametrize("key", ["model", "routing", "stem", "trust_code", "workdir"])
def test_origin_holds_only_where_the_data_is(key):
    origin = json.loads(Path("run/origin.json").read_text())
    origin["data"][key] = "gift:f"
    Path("run/origin.json").write_text(json.dumps(origin))
    assert_refused(*OPENINGS)


@pytest.mark.parametrize("key", ["model", "routing", "stem", "trust_code"])
@pytest.mark.parametrize("section", ["training", "arguments", "options", "data", "logging"])
def test_no_key_of_the_config_runs_code(section, key):
    def change(config):
        if section == "options":
            config["options"] = {"stem": {key: "gift:f"}}
        else:
            config[section][key] = "gift:f"

    edit_config(change)
    assert_refused(*OPENINGS)


def test_a_workdir_supplies_no_code_without_trust():
    edit_config(lambda config: config["arguments"].update(routing="gift:f"))
    with pytest.raises(ValueError, match="run uses gift:f"):
        train.main({"workdir": "run"})
    assert not Path("ran").exists()


@pytest.mark.parametrize("key", ["model", "routing"])
def test_origin_of_format_1_holds_only_how_the_data_is_read(key):
    shutil.rmtree("run")
    shutil.copytree(Path(__file__).parent / "saved_runs/1/0.2/runs/arrays-3ffcb004296a", "run")
    origin = json.loads(Path("run/origin.json").read_text())
    origin["data"][key] = "gift:f"
    Path("run/origin.json").write_text(json.dumps(origin))
    assert_refused(*OPENINGS)


def test_a_stored_data_set_is_never_one_whose_code_tfds_would_fetch():
    origin = json.loads(Path("run/origin.json").read_text())
    origin["data"]["dataset"] = "tfds:somebody:gift"
    Path("run/origin.json").write_text(json.dumps(origin))
    for name in ("evaluate", "continue_from", "workdir alone"):
        with pytest.raises(ValueError, match="does not know where its data is"):
            OPENINGS[name]()


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "predictions.csv", "result.json", ".lock", "model.jax", "tensorboard"]
)
def test_a_link_is_refused(name):
    Path("run/result.json").unlink()
    shutil.rmtree(link := Path("run", name), ignore_errors=True)
    link.unlink(missing_ok=True)
    link.symlink_to(".." if name == "tensorboard" else "../thesis")
    before = sorted(Path().iterdir())
    for opening in OPENINGS.values():
        with pytest.raises(ValueError, match=f"{name}( is a link|, which is no earlier output)"):
            opening()
    assert Path("thesis").read_text() == "years of work\n"
    assert sorted(Path().iterdir()) == before


def test_a_pipe_is_refused_and_not_waited_for():
    Path("run/origin.json").unlink()
    os.mkfifo("run/origin.json")
    for opening in OPENINGS.values():
        with pytest.raises(ValueError, match="a link or a special file"):
            opening()


def test_a_file_that_shares_a_hard_link_stays_as_it_is():
    shutil.rmtree("run/checkpoints/2")
    Path("run/result.json").unlink()
    for name in ("metrics.jsonl", "predictions.csv", "report.html", ".lock"):
        Path("run", name).unlink(missing_ok=True)
        Path("run", name).hardlink_to("thesis")
    OPENINGS["resume"]()
    assert Path("thesis").read_text() == "years of work\n"
    assert tiny.metrics(Path("run"))[0]["step"] == 1


@pytest.mark.parametrize("name", ["results.csv", "optuna.log", "data-0123456789ab"])
def test_a_link_in_a_sweep_is_refused(name):
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text('{"format_version": 1}')
    Path("sweep", name).symlink_to("../thesis")
    with pytest.raises(ValueError, match=f"{name} is a link"):
        sweep.main(FLAGS | {"workdir": "sweep", "grid": ["seed=0"], "prune": True})


@pytest.mark.slow
def test_a_searchs_journal_runs_no_code(sweeps_on_one_device):
    flags = FLAGS | {"workdir": "sweep", "grid": ["routing=uniform"], "search": "tpe", "draws": 1}
    sweep.main(flags)
    journal = Path("sweep/optuna.log")
    text = journal.read_text().replace('"routing": "uniform"', '"routing":"uniform"')
    journal.write_text(text.replace('"routing":"uniform"', '"routing":"gift:f"'))
    with pytest.raises(ValueError, match="not in the grid: 'gift:f'"):
        sweep.main(flags)
    assert not Path("ran").exists()
