import csv
import json
import shlex
import signal
import threading

import jax
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from optuna.storages.journal import JournalFileBackend, JournalStorage

import caps_jax
from caps_jax.reports.registry import REPORTS
from caps_jax.runs.folder import read_result
from caps_jax.support.errors import RunError
from caps_jax.sweeps import results
from caps_jax.sweeps.space import Space
from caps_jax.training.tracker import Tracker
from experiments import sweep
from tests import tiny

# Dies in the middle of the seventh checkpoint.
KILLED = """
import itertools, runpy, signal
from caps_jax.runs import checkpoints

save, count = checkpoints.save, itertools.count(1)

def dying(run, name, *args, **trees):
    if next(count) == 7:
        (run / "checkpoints" / f"{name}.orbax-checkpoint-tmp").mkdir(parents=True)
        signal.raise_signal(signal.SIGKILL)
    save(run, name, *args, **trees)

checkpoints.save = dying
runpy.run_module("experiments.sweep", run_name="__main__")
"""

pytestmark = pytest.mark.usefixtures("two_devices")


@pytest.fixture
def two_devices(monkeypatch):
    """Each device compiles for itself, which takes most of these tests' time."""
    devices = jax.local_devices()[:2]
    monkeypatch.setattr(jax, "local_devices", lambda **_: devices)


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setitem(REPORTS, "classification", lambda *_: None)


def run(workdir, *grid, **flags):
    given = tiny.SETTINGS | {"workdir": str(workdir), "grid": grid} | flags
    sweep.main({name: x for name, x in given.items() if x is not None})
    return rows_of(workdir)


def rows_of(workdir):
    with (workdir / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def study_of(workdir):
    storage = JournalStorage(JournalFileBackend(str(workdir / "optuna.log")))
    return optuna.load_study(study_name=None, storage=storage)


def test_trials_match_lone_runs_beside_one_that_diverges(finished, tmp_path, capsys):
    first, failed = run(tmp_path, "learning_rate=1e30,3e-3")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Trials: 2, of which 2 are left to run"
    assert (first["status"], failed["status"]) == ("finished", "failed")
    assert "not finite" in failed["failure"]
    assert_allclose(tiny.weights(tmp_path / first["trial"]), tiny.weights(finished), atol=1e-4)
    alone = json.loads((finished / "result.json").read_text())
    assert float(first["test_loss"]) == pytest.approx(alone["test_loss"], rel=1e-4)
    assert "not finite" in (tmp_path / "report.html").read_text()
    assert lines[-5].endswith(first["trial"])
    winner = {*tiny.FLAGS, "--dataset=mnist", "--learning_rate=0.003"}
    assert {*shlex.split(lines[-1])} == {"python", "-m", "experiments.train", *winner}

    before = [tiny.contents(tmp_path / row["trial"]) for row in (first, failed)]
    rows = run(tmp_path, "seed=0,1")
    assert capsys.readouterr().out.startswith("Trials: 2, of which 1 are left")
    assert [tiny.contents(tmp_path / row["trial"]) for row in (first, failed)] == before
    assert sorted((x["seed"], x["learning_rate"], x["status"]) for x in rows) == [
        ("0", "0.003", "finished"),
        ("0", "1e+30", "failed"),
        ("1", "0.003", "finished"),
    ]
    assert float(rows[0]["validation_accuracy"]) >= float(rows[1]["validation_accuracy"])
    (other,) = (x for x in rows if x["seed"] == "1")
    recalled = tiny.train(tmp_path / other["trial"], seed=1)
    assert recalled["test_loss"] == float(other["test_loss"]) != float(first["test_loss"])


@pytest.mark.slow
def test_a_free_device_takes_the_next_trial_while_another_is_held_up(
    tmp_path, monkeypatch, no_pictures
):
    """The long trial cannot end until both of the others have taken their last steps."""
    after_step, others = Tracker.after_step, threading.Semaphore(0)

    def held_up(tracker, step, *args):
        if step == 6:
            assert others.acquire(timeout=120) and others.acquire(timeout=120)
        elif step == tracker.total_steps:
            others.release()
        after_step(tracker, step, *args)

    monkeypatch.setattr(Tracker, "after_step", held_up)
    rows = run(tmp_path, "steps=2,3,6", steps=None)
    assert sorted((x["steps_taken"], x["status"]) for x in rows) == [(x, "finished") for x in "236"]


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_kill(finished, tmp_path):
    flags = [*tiny.FLAGS, "--grid=routing_iters=1,3", "--grid=seed=0,1", f"--workdir={tmp_path}"]
    assert tiny.python("-c", KILLED, *flags, devices=2).returncode == -signal.SIGKILL
    rows = run(tmp_path, "routing_iters=1,3", "seed=0,1")
    assert [x["status"] for x in rows] == ["finished"] * 4
    (same,) = (tmp_path / x["trial"] for x in rows if x["routing_iters"] + x["seed"] == "30")
    assert_allclose(tiny.weights(same), tiny.weights(finished), atol=1e-4)
    assert [x["step"] for x in tiny.metrics(same)] == [x["step"] for x in tiny.metrics(finished)]


@pytest.mark.slow
def test_a_grid_over_evaluation_settings_scores_the_same_weights(tmp_path, no_pictures):
    run(tmp_path, "eval_limit=20,30", eval_limit=None)
    rows = run(tmp_path, "eval_routing_iters=1")
    assert (len(rows), len({x["test_loss"] for x in rows})) == (3, 3)
    (once,) = (tmp_path / x["trial"] for x in rows if x["eval_routing_iters"])
    other = next(tmp_path / x["trial"] for x in rows if not x["eval_routing_iters"])
    again = caps_jax.evaluate(other, routing_iters=1, eval_limit=20)
    assert read_result(once)["test_loss"] == pytest.approx(again["test_loss"], rel=1e-6)


@pytest.mark.slow
def test_a_setting_that_is_behind_is_pruned_with_all_its_seeds(
    tmp_path, sweeps_on_one_device, no_pictures
):
    grids, flags = ("learning_rate=0.003,1e-9", "seed=0,1"), {"steps": 20, "monitor": "loss"}
    flags |= {"checkpoint_every": None}
    rows = run(tmp_path, *grids, prune=True, **flags)
    assert [
        (x["learning_rate"], x["status"], x["steps_taken"], bool(x["test_loss"])) for x in rows
    ] == [
        *[("0.003", "finished", "20", True)] * 2,
        ("1e-09", "pruned", "3", False),
        ("1e-09", "pruned", "", False),
    ]
    assert [x.state.name for x in study_of(tmp_path).trials] == ["COMPLETE", "PRUNED"]
    assert run(tmp_path, *grids, prune=True, **flags) == rows
    assert [x["status"] for x in run(tmp_path, *grids, **flags)] == ["finished"] * 4


@pytest.mark.slow
def test_tpe_goes_on_from_its_study_and_learns_of_divergence(tmp_path, capsys, no_pictures):
    flags = {"search": "tpe", "range": ("m_plus=0.7:1",), "checkpoint_every": None}
    first = run(tmp_path, "learning_rate=0.003,1e30", draws=3, **flags)
    with (tmp_path / "optuna.log").open("a") as log:
        log.write('{"op_code": 4, "work')
    capsys.readouterr()
    rows = run(tmp_path, "learning_rate=0.003,1e30", draws=5, **flags)
    assert capsys.readouterr().out.startswith("Trials: 5, of which 2 are left")
    assert len({x["m_plus"] for x in rows}) == 5
    assert all(row in rows for row in first)
    told = {x.user_attrs["setting"]["m_plus"]: x.value for x in study_of(tmp_path).trials}
    assert told == {float(x["m_plus"]): float(x["validation_accuracy"] or "-inf") for x in rows}
    assert {x["status"] for x in rows} == {"finished", "failed"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "give a --grid"),
        ({"grid": ["learnig_rate=1"]}, "did you mean learning_rate"),
        ({"grid": ["implementation=xla"]}, "no setting that a result depends on"),
        ({"grid": ["routing_iters=3,0"]}, "--routing_iters must be above 0"),
        ({"grid": ["routing_iters=1.5"]}, "of type int"),
        ({"grid": ["seed=1,,2"]}, "lacks a value"),
        ({"grid": ["seed=1", "seed=2"]}, "set twice"),
        ({"grid": ["steps=1"]}, "set twice"),
        ({"grid": ["crop=20,16"]}, "17x17"),
        ({"grid": ["validation_size=0"]}, "ranks by validation"),
        ({"range": ["m_plus=0.5:1.01"]}, "--m_plus must be"),
        ({"range": ["learning_rate=0:1:log"]}, "above 0"),
        ({"range": ["stem=a:b"]}, "of a number"),
        ({"range": ["seed=0:9"], "draws": 10**9}, "the limit"),
        ({"range": ["seed=0:9"], "search": "tpe"}, "does not search for a seed"),
        ({"range": ["crop=16:20"], "search": "tpe"}, "17x17"),
        ({"grid": ["seed=0"], "monitor": "f1"}, "must be one of accuracy"),
        ({"grid": ["seed=0"], "workdir": "hdfs://host/sweep"}, "gs://BUCKET"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(flags, message, tmp_path):
    with pytest.raises(RunError, match=message):
        sweep.main(tiny.SETTINGS | {"workdir": str(tmp_path / "sweep")} | flags)
    assert not list(tmp_path.iterdir())


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(RunError, match="holds no sweep"):
        run(tmp_path, "seed=0")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_grids_take_every_type():
    space = Space(grid=("leaky=true, False", 'decoder_hidden="4,8", 2, 2'))
    points = [tuple(point.values()) for point in space.trials({})]
    assert points == [(True, "4,8"), (True, "2"), (False, "4,8"), (False, "2")]


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(1, 20))
def test_draws_stay_in_range_and_more_of_them_keep_the_first(seed, draws):
    ranges = ("learning_rate=1e-5:1e-1:log", "routing_iters=1:3")
    few, many = (Space(range=ranges, draws=n, draw_seed=seed).trials({}) for n in (draws, 200))
    assert many[: len(few)] == few
    assert {point["routing_iters"] for point in many} == {1, 2, 3}
    rates = sorted(point["learning_rate"] for point in many)
    assert 1e-5 <= rates[0] < 2e-4 < rates[len(rates) // 2] < 5e-3 < rates[-1] <= 0.1


def test_the_ranking_is_by_validation_and_failed_seeds_do_not_flatter():
    def outcome(iters, seed, accuracy):
        scores = {"validation_accuracy": accuracy, "validation_loss": 1, "test_accuracy": -iters}
        ending = ("finished", scores) if accuracy else ("failed", {})
        return results.Outcome("", {"routing_iters": iters, "seed": seed}, *ending, [])

    trials = [(1, 0, 0.5), (1, 1, 0.7), (2, 0, 0.99), (2, 1, None), (3, 0, 0.8), (3, 1, 0.8)]
    assert results.table(results.ranking([outcome(*trial) for trial in trials])) == [
        ["routing_iters", "validation accuracy", "spread", "seeds", "failed"],
        ["3", "80.00%", "0.00%", "2", "0"],
        ["1", "60.00%", "14.14%", "2", "0"],
        ["2", "99.00%", "-", "1", "1"],
    ]


@pytest.mark.slow
def test_damaged_trials_are_scored_again_and_a_read_only_sweep_is_shown(
    tmp_path, monkeypatch, capsys
):
    rows = run(tmp_path, "seed=0,1")
    (tmp_path / rows[0]["trial"] / "result.json").write_text("")
    (tmp_path / rows[1]["trial"] / "metrics.jsonl").write_text('{"step": 1, "lo')
    assert run(tmp_path, "seed=0,1") == rows
    monkeypatch.setattr("os.access", lambda *_: False)
    (tmp_path / "report.html").unlink()
    assert run(tmp_path, "seed=0,1") == rows
    assert "read-only and was not changed\n" in capsys.readouterr().out
