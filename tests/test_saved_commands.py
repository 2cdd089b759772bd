"""The commands of each release find their runs, and resume them to the end that it reached.

saved_runs/1/commands.json has each command's flags, its folder, and what release 0.1 computed. The
runs in saved_runs/1/runs were stopped by SIGTERM halfway, but for one finished run and for the
large `cnn` and `efficient`, which are at step 0 with weights that repeat and so take little room.
saved_runs/1/0.2 has the networks that release 0.2 added: finished runs less their last checkpoint,
result and pictures, with the data's path made relative.
"""

import csv
import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.models import kinds, saved
from caps_jax.support.settings import setting
from caps_jax.training import identity, planning, recipes
from caps_jax.training.config import FIELDS, Config
from experiments import sweep, train
from experiments.studies import transforming_autoencoder
from tests import saved_data, tiny

SAVED = Path(__file__).parent / "saved_runs/1"
COMMANDS = json.loads((SAVED / "commands.json").read_text())
RUNS = COMMANDS["runs"]
LATER = json.loads((SAVED / "0.2/commands.json").read_text())


def cases(quick, names=RUNS):
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in names]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The folder in which the release was run. That had one device, and the tests have four."""
    saved_data.write(tmp_path)
    shutil.copytree(SAVED / "runs", tmp_path / "runs")
    shutil.copytree(SAVED / "0.2/runs", tmp_path / "runs", dirs_exist_ok=True)
    shutil.copytree(SAVED / "runs/brackets", tmp_path / RUNS["brackets"]["folder"])
    shutil.copytree(SAVED / "0.2/dino", tmp_path / "dino")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("parts", None)


def test_every_kind_of_network_has_a_saved_run():
    models = {saved.read_description(x.parent).model for x in SAVED.rglob("runs/*/config.json")}
    assert models >= kinds.NETWORKS.keys()


@pytest.mark.parametrize("name", [x for x in cases({"scans"}) if "outputs" in RUNS[x.values[0]]])
def test_a_run_gives_the_outputs_that_it_gave_then(name, project, recwarn):
    model = caps_jax.load(RUNS[name]["folder"])
    image = model.prepare(f"{name}/a/00.png" if Path(name).is_dir() else saved_data.GREY[0])
    output = model.network(model.preprocess(image))
    found = output.poses if name == "transforming_autoencoder" else output.capsules
    assert_allclose(np.ravel(found), RUNS[name]["outputs"], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", cases({"linear"}, LATER))
def test_a_later_run_gives_the_logits_that_it_gave_then(name, project):
    model = caps_jax.load(LATER[name]["folder"], trust_code=True)
    logits = nnx.jit(lambda model, x: model(x).logits)(model, model.prepare(saved_data.GREY[0]))
    assert_allclose(np.ravel(logits)[:24], LATER[name]["logits"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", cases({"brackets"}, RUNS | LATER))
def test_its_command_finds_it_and_reaches_the_same_end(name, project):
    before, then = set(Path("runs").iterdir()), (RUNS | LATER)[name]
    (transforming_autoencoder if name == "transforming_autoencoder" else train).main(then["flags"])
    assert set(Path("runs").iterdir()) == before
    loss = saved.read_result(Path(then["folder"]))["test_loss"]
    assert loss == pytest.approx(then["test_loss"], rel=2e-3)


@pytest.mark.slow
def test_a_sweep_is_resumed(project, capsys):
    sweep.main(COMMANDS["sweep"]["flags"])
    assert "Trials: 3, of which 1 are left" in capsys.readouterr().out
    now = Path("runs/sweep/results.csv").read_text("utf-8-sig").splitlines()
    tables = map(csv.DictReader, (now, COMMANDS["sweep"]["results"]))
    for ours, theirs in zip(
        *(sorted(x, key=lambda row: row["trial"]) for x in tables), strict=True
    ):
        assert (ours["trial"], ours["status"]) == (theirs["trial"], theirs["status"])
        losses = (float(x["validation_loss"] or 0) for x in (ours, theirs))
        assert next(losses) == pytest.approx(next(losses), rel=2e-3)


@pytest.mark.slow
def test_a_search_is_resumed(project, capsys, sweeps_on_one_device):
    then = json.loads((SAVED / "0.2/sweep.json").read_text())
    sweep.main(then["flags"])
    assert "Trials: 4, of which 2 are left" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_is_scored_again_and_trained_further(project):
    then = RUNS["brackets"]
    train.main(then["flags"])
    result, source = saved.read_result(Path(then["folder"])), then["flags"]["dataset"]
    assert caps_jax.evaluate(then["folder"], source)["test_loss"] == pytest.approx(
        result["test_loss"]
    )
    with pytest.warns(UserWarning, match="keeps no record of its training images"):
        caps_jax.evaluate(
            then["folder"],
            (saved_data.GREY[:2], saved.read_description(Path(then["folder"])).class_names[:2]),
        )
    more = caps_jax.fit(source, continue_from=then["folder"], steps=result["steps"] + 1)
    assert more.result["steps"] == result["steps"] + 1


@pytest.mark.parametrize("command", COMMANDS["unchanged"], ids=lambda x: x["folder"])
def test_a_new_run_gets_the_folder_that_the_release_gave_it(command, tmp_path, monkeypatch):
    saved_data.write(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert planning.resolve(command["flags"])[0].workdir == command["folder"]


@pytest.mark.parametrize("command", COMMANDS["read_otherwise_today"], ids=lambda x: x["folder"])
def test_a_run_keeps_how_its_data_was_read(command, project):
    then = saved.read_description(Path(command["folder"]))
    for flags in (command["flags"], command["flags"] | {"workdir": command["folder"]}):
        config, data = planning.resolve(flags)
        assert (config.workdir, config.describe(data)) == (command["folder"], then)
        assert "give a new --workdir" in data.notes[-1]
    config, data = planning.resolve(command["flags"] | {"workdir": "new"})
    assert identity.differences(then, config.describe(data))


def test_a_new_setting_orphans_no_run(monkeypatch):
    class Newer(caps_jax.CapsNet):
        def __init__(self, image_shape, num_classes, *, sharpness=1.0, **options):
            super().__init__(image_shape, num_classes, **options)

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NewerConfig(Config):
        smoothing: float = setting(0.5, "", part="training")

    before = recipes.with_defaults({}, tiny.mnist()).describe(tiny.mnist())
    monkeypatch.setitem(kinds.NETWORKS, "capsnet", Newer)
    monkeypatch.setitem(FIELDS, "smoothing", dataclasses.fields(NewerConfig)[-1])
    assert NewerConfig().describe(tiny.mnist()) == before
    changed = NewerConfig.of({"sharpness": 2.0, "smoothing": 0.0}).describe(tiny.mnist())
    assert identity.differences(before, changed) == [
        "sharpness is unset, not 2.0",
        "smoothing is unset, not 0.0",
    ]
