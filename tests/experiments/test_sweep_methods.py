"""Sweeps over a user's own code: comparing methods, sharing steps, and editing the code."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.runs.directories import RunDir
from caps_jax.support.errors import RunError
from caps_jax.sweeps.trials import TrialPlanner
from experiments import sweep, train
from tests import shapes, tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sweeps_on_one_device")]

MINE = """
import math
import sys

import jax.numpy as jnp

import caps_jax

TWO = jnp.array(2.0)


def routing(votes, iters, eps=0.1):
    return caps_jax.squash(TWO * votes.sum(1) / (1 + eps))


def branching(votes, iters, eps=0.1, gain=1.0):
    return caps_jax.squash(gain * votes.sum(1) * math.exp(-eps))


def loss(output, targets, weight=1.0):
    return weight * +caps_jax.margin_loss(output.lengths, targets)


def leaving(output, targets, leave=False):
    if leave and len(targets) > 2:
        sys.exit(0)
    return loss(output, targets)
"""
# Dies after as many renames as the first argument says.
KILLED = """
import itertools, runpy, signal, sys

last, count = int(sys.argv.pop(1)), itertools.count(1)

def die(event, arguments):
    if event == "os.rename" and "killed" in str(arguments[1]) and next(count) > last:
        signal.raise_signal(signal.SIGKILL)

sys.addaudithook(die)
runpy.run_module("experiments.sweep", run_name="__main__")
"""
DATA = shapes.coloured(90, (8, 8))
SETTINGS = tiny.SETTINGS | {"decoder": "none", "vote_scale": 1.0, "eval_limit": 90}
FLAGS = SETTINGS | {"dataset": "data.npz", "workdir": "sweep"}
METHODS = {"grid": ("routing=dynamic,mine:routing", "eps=0.03,0.3", "seed=0,1"), "confirm": 2}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    np.savez(tmp_path / "data.npz", images=DATA[0], labels=DATA[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("mine", None)


def table(name, folder="sweep"):
    return tiny.table(Path(folder, name))


def test_methods_are_confirmed_against_the_baseline_though_the_sweep_is_killed_three_times(capsys):
    sweep.main(FLAGS | METHODS | {"compare": "routing"})
    said = capsys.readouterr().out
    assert "routing=dynamic eps" not in said
    assert said.splitlines()[-1].startswith("Over 2 new seeds, the baseline routing=dynamic has")
    trials = [x for x in table("results.csv") if x["routing"] == "mine:routing"]
    means = {
        eps: np.mean([float(x["validation_accuracy"]) for x in trials[:4] if x["eps"] == eps])
        for eps in ("0.03", "0.3")
    }
    for name in ("comparison.csv", "confirmed.csv"):
        baseline, mine = table(name)
        assert (baseline["routing"], baseline["eps"], mine["runs"]) == ("dynamic", "", "2")
        assert means[mine["eps"]] == max(means.values())
        assert float(mine["difference"]) == pytest.approx(
            float(mine["mean"]) - float(baseline["mean"])
        )
    assert len([*Path("sweep").glob("*/report.html")]) == 2

    flags = [f"--{k}={x}" for k, x in (FLAGS | {"workdir": "killed"}).items()]
    flags += [*(f"--grid={x}" for x in METHODS["grid"]), "--confirm=2", "--compare=routing"]
    for renames in (17, 31, 43):
        process = tiny.python("-c", KILLED, renames, *flags, devices=1)
        assert process.returncode == -signal.SIGKILL, process.stderr
    assert tiny.python("-m", "experiments.sweep", *flags, devices=1).returncode == 0
    for name in ("results.csv", "comparison.csv", "confirmed.csv"):
        assert table(name, "killed") == table(name)


def test_a_method_is_never_compared_with_itself():
    with pytest.raises(RunError, match="--eps has no effect"):
        sweep.main(FLAGS | METHODS | {"compare": "eps"})
    twice = {"grid": ("dataset=data.npz,./data.npz", "seed=0,1"), "compare": "dataset"}
    with pytest.raises(RunError, match=r"\./data.npz gives the same runs as an earlier value"):
        sweep.main(SETTINGS | {"workdir": "sweep"} | twice)


def test_a_trial_has_only_what_a_sweep_needs_until_its_own_command_completes_it():
    sweep.main(FLAGS | {"grid": ("seed=0,1",)})
    (trial,) = (x for x in Path("sweep").glob("data-*") if not (x / "report.html").exists())
    assert {x.name for x in trial.iterdir()} - {".lock"} == {
        *("config.json", "origin.json", "split.csv", "fingerprints.npz", "checkpoints"),
        *("metrics.jsonl", "tensorboard", "result.json", "jackknife.json"),
    }
    assert [x.name for x in (trial / "checkpoints").iterdir()] == ["6"]
    before = json.loads((trial / "result.json").read_text())
    train.main({"workdir": str(trial)})
    after = json.loads((trial / "result.json").read_text())
    assert before.items() < after.items()
    assert (trial / "report.html").exists() and (trial / "predictions.csv").exists()


@pytest.mark.parametrize(
    ("flags", "option", "programs"),
    [
        ({"routing": "mine:routing"}, "eps", 1),
        ({"loss": "mine:loss"}, "weight", 1),
        ({"routing": "mine:branching"}, "gain", 1),
        ({"routing": "mine:branching"}, "eps", 2),
    ],
)
def test_a_float_option_shares_a_step_if_the_code_allows(flags, option, programs):
    fixed = SETTINGS | flags | {"dataset": "data.npz"}
    trials = TrialPlanner(fixed, RunDir(Path("sweep"))).plan([{option: x} for x in (0.5, 3.0)])
    assert len({id(trial.run.program) for trial in trials}) == programs
    sweep.main(FLAGS | flags | {"grid": (f"{option}=0.5,3",)})
    losses = {float(x[option]): float(x["test_loss"]) for x in table("results.csv")}
    alone = caps_jax.fit(**fixed | {option: 3.0})
    assert losses[0.5] != pytest.approx(losses[3], rel=1e-3)
    assert losses[3] == pytest.approx(alone.result["test_loss"], rel=1e-4)


def test_after_an_edit_the_sweep_gives_what_a_new_folder_gives(capsys):
    flags = FLAGS | {"loss": "mine:loss", "grid": ("learning_rate=0.05,1e-9",), "steps": 20}
    Path("mine.py").write_text(MINE.replace("* +caps", "* -caps"))
    sweep.main(flags | {"prune": True})
    Path("mine.py").write_text(MINE)
    del sys.modules["mine"]
    capsys.readouterr()
    sweep.main(flags | {"prune": True})
    assert "mine.py has changed since 2 of the folder's trials ran" in capsys.readouterr().out
    sweep.main(flags | {"prune": True, "workdir": "new"})
    for name in ("results.csv", "comparison.csv"):
        assert table(name) == table(name, "new")


def test_a_search_goes_on_with_the_code_that_it_loaded():
    def save_the_file(*_):
        Path("mine.py").write_text(MINE.replace("TWO *", "-TWO *"))

    options = {"ranges": {"eps": "0.1:1"}, "search": "tpe", "draws": 3, "routing": "mine:routing"}
    found = caps_jax.sweep(**FLAGS, **options, callback=save_the_file)
    assert [row["runs"] for row in found.comparison] == [1, 1, 1]


def test_a_loss_that_exits_fails_its_trial():
    with pytest.raises(RunError, match=r"a trial failed with an error.*SystemExit"):
        sweep.main(FLAGS | {"loss": "mine:leaving", "grid": ("leave=false,true",)})
    assert [x["status"] for x in table("results.csv")] == ["finished", "failed"]


def test_jax_is_set_up_before_a_users_file_starts_it():
    script = """
import os, runpy, jax
from jax._src import xla_bridge

def initialize(*_, **__):
    os._exit(7 + xla_bridge.backends_are_initialized())

jax.distributed.initialize = initialize
runpy.run_module("experiments.mnist", run_name="__main__")
"""
    cluster = "--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=0"
    process = tiny.python("-c", script, "--routing=mine:routing", *cluster)
    assert process.returncode == 7, process.stderr


def test_from_python_a_grid_holds_code_and_a_callback_gets_each_trials_log():
    class Sharper(caps_jax.RoutingRule):
        def next_guide(self, guide, sums):
            return guide + 4 * caps_jax.squash(sums)

    routings = ["dynamic", Sharper, lambda v, n: caps_jax.squash(v.sum(1)), lambda v, n: v.mean(1)]
    lines = []
    found = caps_jax.sweep(
        DATA,
        grid={"routing": routings, "seed": range(2)},
        compare="routing",
        callback=lambda trial, step, metrics: lines.append((trial, step, metrics)),
        **SETTINGS,
    )
    assert found.path == Path("runs/sweep").resolve()
    assert found.conclusion.startswith("Over 2 seeds, the baseline routing=dynamic")
    rows = table("comparison.csv", found.path)
    assert len({row["routing"] for row in rows}) == 4
    assert [[*row] for row in rows] == [[*row] for row in found.comparison]
    assert_allclose([x["mean"] for x in found.comparison], [float(x["mean"]) for x in rows])
    for row in table("results.csv", found.path):
        trial = {"routing": row["routing"], "seed": int(row["seed"])}
        logged = [{"step": step} | x for settings, step, x in lines if settings == trial]
        assert logged == tiny.metrics(found.path / row["trial"])


def test_nothing_is_claimed_on_noise():
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (400, 8, 8), np.uint8), np.arange(400) % 2
    grid = {"image_size": [4, 8], "seed": range(4)}
    found = caps_jax.sweep(noise, grid=grid, confirm=2, **SETTINGS | {"steps": 40})
    assert found.comparison[1]["low"] < 0 < found.comparison[1]["high"]
    assert found.conclusion.endswith(("cannot be told apart.", "groups to compare them."))
