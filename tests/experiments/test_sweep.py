import json
import os
import shutil
import signal
import threading
import time

import jax
import numpy as np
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
from caps_jax.sweeps.space import Space
from caps_jax.training.run import Run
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
    return tiny.table(workdir / "results.csv")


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
    assert lines[-1].startswith("With one seed, learning_rate=0.003 has a validation accuracy of")
    assert any("20 of 5,000 validation, 20 of 10,000 test" in line for line in lines)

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

    def held_up(tracker, step, *args, **options):
        if step == 6:
            assert others.acquire(timeout=120) and others.acquire(timeout=120)
        elif step == tracker.total_steps:
            others.release()
        after_step(tracker, step, *args, **options)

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
    steps = [x["step"] for x in tiny.metrics(same) if "sample_accuracy" not in x]
    assert steps == [x["step"] for x in tiny.metrics(finished)]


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
    assert [(x.params, x.state.name) for x in study_of(tmp_path).trials] == [
        ({"learning_rate": "0.003"}, "COMPLETE"),
        ({"learning_rate": "1e-09"}, "PRUNED"),
    ]
    error = {"reason": "a passing fault", "traceback": "..."}  # It gives way to the verdict.
    (tmp_path / rows[-1]["trial"] / "failure.json").write_text(json.dumps(error))
    assert run(tmp_path, *grids, prune=True, **flags) == rows
    assert [x["status"] for x in run(tmp_path, *grids, **flags)] == ["finished"] * 4
    log = tiny.metrics(tmp_path / rows[-1]["trial"])
    assert [x["step"] for x in log if "sample_loss" in x] == [10, 20]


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
    scores = {float(x["m_plus"]): x["validation_accuracy"] for x in rows}
    assert told == {m_plus: float(x) if x else None for m_plus, x in scores.items()}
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
        ({"range": ["seed=0:9"], "search": "tpe"}, "neither for a seed"),
        ({"grid": ["seed=0,1"], "compare": "routing"}, "needs a grid of two or more methods"),
        ({"range": ["crop=16:20"], "search": "tpe"}, "17x17"),
        ({"grid": ["seed=0"], "monitor": "f1"}, "must be one of accuracy"),
        ({"grid": ["down_weight=0,0.5"], "monitor": "loss"}, "differ in down_weight, so each"),
        ({"grid": ["model=capsnet,linear"], "monitor": "loss"}, "a loss of its own"),
        ({"grid": ["seed=0"], "confirm": 1}, "--confirm must be"),
        ({"grid": ["seed=0"], "ray": "local"}, "auto or HOST:PORT"),
        ({"grid": ["seed=0"], "distributed": True}, "once with --ray"),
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


@pytest.mark.slow
def test_a_confirmation_takes_new_seeds_and_the_test_split(
    tmp_path, capsys, sweeps_on_one_device, no_pictures
):
    grids = "learning_rate=0.01,0.003,1e-9", "seed=1000"
    ranked = [x["learning_rate"] for x in run(tmp_path, *grids, monitor="loss")]
    assert "nothing can be said of which setting is better" in capsys.readouterr().out
    rows = run(tmp_path, *grids, monitor="loss", confirm=2)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Over 2 new seeds, learning_rate=")
    new = {
        (x["learning_rate"], x["seed"]): float(x["test_loss"]) for x in rows if x["seed"] != "1000"
    }
    assert [x["confirmation"] for x in rows] == ["False"] * 3 + ["True"] * 4
    assert new.keys() == {(rate, seed) for rate in ranked[:2] for seed in ("1001", "1002")}
    best, second = ([new[rate, seed] for seed in ("1001", "1002")] for rate in ranked[:2])
    confirmed = tiny.table(tmp_path / "confirmed.csv")
    assert [x["learning_rate"] for x in confirmed] == ranked[:2]
    assert float(confirmed[1]["difference"]) == pytest.approx(np.mean(second) - np.mean(best))
    compared = tiny.table(tmp_path / "comparison.csv")
    assert (
        [*compared[0]]
        == [*confirmed[0]]
        == ["learning_rate", "runs", "mean", "difference", "low", "high"]
    )
    assert [(x["learning_rate"], x["runs"], x["low"]) for x in compared] == [
        (x, "1", "") for x in ranked
    ]
    assert run(tmp_path, *grids, monitor="loss", confirm=2) == rows


@pytest.mark.slow
def test_a_trial_that_raises_is_recorded_and_tried_again(
    tmp_path, monkeypatch, sweeps_on_one_device, no_pictures
):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="a trial failed with an"):
        patch.setattr(Run, "warm_up", lambda run: 1 / run.config.seed)
        run(tmp_path, "seed=0,1")
    finished, failed = rows_of(tmp_path)
    assert (finished["status"], failed["status"], failed["seed"]) == ("finished", "failed", "0")
    assert failed["failure"] == "ZeroDivisionError: division by zero"
    assert [x["status"] for x in run(tmp_path, "seed=0,1")] == ["finished"] * 2
    assert not [*tmp_path.glob("*/failure.json")]


@pytest.mark.slow
def test_the_files_are_written_while_it_runs_and_after_a_stop(
    tmp_path, monkeypatch, sweeps_on_one_device, no_pictures
):
    warm_up, report = Run.warm_up, tmp_path / "report.html"

    def stop_once_reported(run):
        while run.config.seed and not (tmp_path / "seen").exists():
            if report.exists() and rows_of(tmp_path)[0]["status"] == "finished":
                shutil.copy(report, tmp_path / "seen")
                os.kill(os.getpid(), signal.SIGTERM)
            assert time.monotonic() < deadline
            time.sleep(0.2)
        warm_up(run)

    monkeypatch.setattr(Run, "warm_up", stop_once_reported)
    deadline = time.monotonic() + 200
    with pytest.raises(RunError, match="stopped and saved"):
        run(tmp_path, "seed=0,1,2")
    assert "still running" in (tmp_path / "seen").read_text()
    assert "still running" not in report.read_text()
    assert {x["status"] for x in rows_of(tmp_path)} == {"finished", "unfinished"}


@pytest.mark.slow
def test_tpe_on_one_device_proposes_the_same_after_a_stop(
    tmp_path, sweeps_on_one_device, no_pictures
):
    flags = {"search": "tpe", "range": ("learning_rate=1e-4:0.1:log",), "monitor": "loss"}
    flags |= {"steps": 2, "eval_every": 2, "decoder": "none", "decoder_hidden": None}
    run(tmp_path / "stopped", draws=10, **flags)
    assert run(tmp_path / "stopped", draws=13, **flags) == run(
        tmp_path / "whole", draws=13, **flags
    )


@pytest.mark.slow
def test_damaged_trials_are_scored_again_and_a_read_only_sweep_is_shown(
    tmp_path, monkeypatch, capsys
):
    rows = run(tmp_path, "seed=0,1")
    (tmp_path / rows[0]["trial"] / "result.json").write_text("")
    with pytest.raises(RunError, match=r"result.json is damaged.*remove it"):
        run(tmp_path, "seed=0,1")
    (tmp_path / rows[0]["trial"] / "result.json").unlink()
    (tmp_path / rows[1]["trial"] / "metrics.jsonl").write_text('{"step": 1, "lo')
    assert run(tmp_path, "seed=0,1") == rows
    monkeypatch.setattr("os.access", lambda *_: False)
    (tmp_path / "report.html").unlink()
    assert run(tmp_path, "seed=0,1") == rows
    assert "read-only and was not changed\n" in capsys.readouterr().out
