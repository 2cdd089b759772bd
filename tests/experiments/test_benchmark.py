"""That the benchmark compares like with like. How fast anything is, no test says."""

import json

import numpy as np
import pytest

from experiments import benchmark
from experiments.benchmarks import timing, workloads
from experiments.errors import RunError


def test_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "find_pytorch", lambda: None)  # Compiling it takes minutes.
    benchmark.main(benchmark.Settings(batch_size=2, rounds=1, json=str(tmp_path / "t.json")))
    report = json.loads((tmp_path / "t.json").read_text())["workloads"]
    assert {name: [t["name"] for t in timings] for name, timings in report.items()} == {
        "routing": ['caps_jax "cpu"', 'caps_jax "xla"', "Textbook JAX"],
        "step": ['caps_jax "cpu"'],
    }
    assert "PyTorch is left out" in capsys.readouterr().out


def test_contenders_take_turns():
    calls = []
    timing.race([timing.Contender(name, lambda name=name: calls.append(name)) for name in "ab"], 2)
    assert "".join(calls) == "ababab"


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_a_contender_that_disagrees_is_not_timed(wrong):
    contenders = [timing.Contender(name, print) for name in "ab"]
    with pytest.raises(RunError, match="b differs from a"):
        workloads.check_agreement(contenders, [[1.0], [wrong]])
