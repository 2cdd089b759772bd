"""A sweep keeps the defaults that it began with, and hands them to no other command."""

import dataclasses

import pytest

from caps_jax.config.recipes import MODELS
from caps_jax.runs.directories import RunDir
from caps_jax.runs.matching import saved_runs
from caps_jax.sweeps.trials import TrialPlanner
from experiments import sweep
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sweeps_on_one_device")]

FIXED = tiny.SETTINGS | {"steps": 2, "decoder": "none"}
OLD_RATE, NEW_RATE = 0.003, 0.02


def run(folder, *grid):
    sweep.main(FIXED | {"workdir": str(folder), "grid": grid})


def change_the_default_rate(monkeypatch):
    for name, recipe in MODELS.items():
        defaults = recipe.defaults | {"learning_rate": NEW_RATE}
        monkeypatch.setitem(MODELS, name, dataclasses.replace(recipe, defaults=defaults))


def planned(folder, fixed, *points):
    return [trial.run.config for trial in TrialPlanner(fixed, RunDir(folder)).plan([*points])]


def test_a_widened_sweep_gives_its_new_trials_the_old_default(tmp_path, monkeypatch, capsys):
    run(tmp_path, "seed=0")
    change_the_default_rate(monkeypatch)
    capsys.readouterr()
    run(tmp_path, "seed=0,1")
    assert capsys.readouterr().out.startswith("Trials: 2, of which 1 are left")
    trained = [x.description.training for x in saved_runs(tmp_path)]
    assert sorted((x["seed"], x["learning_rate"]) for x in trained) == [
        (0, OLD_RATE),
        (1, OLD_RATE),
    ]


def test_a_command_with_other_fixed_flags_inherits_nothing(tmp_path, monkeypatch):
    run(tmp_path, "seed=0")
    change_the_default_rate(monkeypatch)
    assert planned(tmp_path, FIXED, {"seed": 1})[0].learning_rate == OLD_RATE
    fewer = {name: x for name, x in FIXED.items() if name != "class_dim"}
    for fixed in (FIXED | {"steps": 3}, FIXED | {"leaky": False}, fewer):
        (config,) = planned(tmp_path, fixed, {"seed": 1})
        assert config.learning_rate == NEW_RATE
        assert [config] == planned(tmp_path / "new", fixed, {"seed": 1})


def test_another_model_in_a_grid_inherits_nothing(tmp_path, monkeypatch):
    run(tmp_path, "model=capsnet")
    change_the_default_rate(monkeypatch)
    old, new = planned(tmp_path, FIXED, {"model": "capsnet"}, {"model": "linear"})
    assert (old.learning_rate, old.loss) == (OLD_RATE, "margin")
    assert (new.learning_rate, new.loss) == (NEW_RATE, "cross_entropy")
    assert [new] == planned(tmp_path / "new", FIXED, {"model": "linear"})
