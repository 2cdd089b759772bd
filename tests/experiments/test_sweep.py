import csv
import json
import re
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from caps_jax.support.errors import RunError
from caps_jax.sweeps import results
from caps_jax.sweeps.space import Space
from experiments import sweep
from tests import tiny

# Dies when two of the second group's eight checkpoints of step 3 are saved.
KILLED = """
import itertools, runpy, signal
from caps_jax.training.run import Run

save, count = Run.save, itertools.count()
Run.save = lambda run: save(run) if next(count) < 18 else signal.raise_signal(signal.SIGKILL)
runpy.run_module("experiments.sweep", run_name="__main__")
"""


def run(workdir, *grid, **flags):
    sweep.main(tiny.SETTINGS | {"workdir": str(workdir), "grid": grid} | flags)
    with (workdir / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_trials_match_lone_runs_beside_one_that_diverges(finished, tmp_path, capsys):
    first, failed = run(tmp_path, "learning_rate=3e-3,1e30")
    assert capsys.readouterr().out.startswith("Trials: 2, of which 2 are left")
    assert (first["status"], failed["status"]) == ("finished", "failed")
    assert "not finite" in failed["failure"]
    assert_allclose(tiny.weights(tmp_path / first["trial"]), tiny.weights(finished), atol=1e-4)
    alone = json.loads((finished / "result.json").read_text())
    assert float(first["test_loss"]) == pytest.approx(alone["test_loss"], rel=1e-4)
    assert "not finite" in (tmp_path / "report.html").read_text()

    before = [tiny.contents(tmp_path / row["trial"]) for row in (first, failed)]
    rows = run(tmp_path, "learning_rate=3e-3,1e30", "seed=0,1")
    assert capsys.readouterr().out.startswith("Trials: 4, of which 2 are left")
    assert [tiny.contents(tmp_path / row["trial"]) for row in (first, failed)] == before
    assert rows[0]["test_loss"] == first["test_loss"] != rows[1]["test_loss"]
    recalled = tiny.train(tmp_path / rows[1]["trial"], seed=1)
    assert recalled["test_loss"] == float(rows[1]["test_loss"])


@pytest.mark.slow
def test_16_trials_compile_two_steps_and_survive_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    grids = ["routing_iters=1,3", "learning_rate=0.003,0.01", "m_plus=0.8,0.9", "seed=0,1"]
    flags = [*tiny.FLAGS, "--decoder=none", *(f"--grid={grid}" for grid in grids)]
    whole = tiny.python("-m", "experiments.sweep", *flags, "--workdir=a", devices=8, cwd=tmp_path)
    assert whole.returncode == 0, whole.stderr
    # Of all programs, only the training step takes a batch of 8 images for each of the 8 devices.
    assert len(re.findall(r"Compiling .*uint8\[8,8,28,28,1\]", whole.stderr)) == 2
    killed = tiny.python("-c", KILLED, *flags, "--workdir=b", devices=8, cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    resumed = tiny.python("-m", "experiments.sweep", *flags, "--workdir=b", devices=8, cwd=tmp_path)
    assert resumed.stdout.startswith("Trials: 16, of which 8 are left"), resumed.stderr
    assert resumed.stdout.splitlines()[-10:-1] == whole.stdout.splitlines()[-10:-1]
    tables = [(tmp_path / name / "results.csv").read_bytes() for name in "ab"]
    assert tables[0] == tables[1]
    assert len(tables[0].splitlines()) == 17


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
        scores = (
            {"validation_accuracy": accuracy, "test_accuracy": 1 - accuracy} if accuracy else {}
        )
        return results.Outcome("", {"routing_iters": iters, "seed": seed}, None, scores, [])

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
    assert capsys.readouterr().out.endswith("read-only and was not changed\n")
