"""That the benchmark compares like with like. How fast anything is, no test says."""

import json

import numpy as np
import pytest
from PIL import Image

from experiments import accelerator, benchmark
from experiments.benchmarks import entries, layer, timing, workloads
from experiments.benchmarks.textbook import textbook_routing
from experiments.errors import RunError
from tests import reference


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Compiling PyTorch takes minutes."""
    monkeypatch.setattr(entries, "find_pytorch", lambda: None)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setitem(workloads.WORKLOADS, "odd", workloads.Layer(9, 3, 6, 3, 4, 5, 2))


def run(folder, workload, **flags):
    path = folder / "new/timings.json"
    benchmark.main(benchmark.Settings(workload=workload, rounds=2, json=str(path), **flags))
    return json.loads(path.read_text())["workloads"][workload]["races"]


@pytest.mark.slow
def test_a_layers_report(tmp_path, capsys):
    races = run(tmp_path, "odd")
    assert [race["mode"] for race in races] == ["forward", "with gradients"]
    for race, products in zip(races, (1, 3), strict=True):
        names = [result["name"] for result in race["results"]]
        assert names == ['caps_jax "cpu"', 'caps_jax "xla"', "Textbook JAX"]
        for result in race["results"]:
            seconds = result["median_ms"] / 1e3
            flops = products * 2 * (9 * 6 * 5 * 2) * (4 + 3 + 2)
            assert 0 < result["error"] < 1e-5
            assert result["min_ms"] <= result["median_ms"] <= result["max_ms"]
            assert result["examples_per_second"] == pytest.approx(9 / seconds)
            rate = 1e9 * race["matmul_gflops"]
            assert result["share_of_limit"] == pytest.approx(flops / rate / seconds)
    assert "PyTorch is left out" in capsys.readouterr().out
    Image.open(tmp_path / "new/timings.png").verify()


@pytest.mark.slow
def test_the_training_step_is_checked_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "implementations_here", lambda _: ("cpu",))
    (race,) = run(tmp_path, "step", batch_size=2)
    (result,) = race["results"]
    assert race["host_ms"] > 0
    assert result["error"] < 1e-4
    assert result["median_ms"] > 0


def test_the_limit_at_the_papers_sizes():
    assert workloads.WORKLOADS["paper"].least_flops(gradients=True) == pytest.approx(1.84e9, 1e-3)


def test_the_textbook_baseline_is_the_papers_routing():
    rng = np.random.default_rng(0)
    u, w, dv = (rng.standard_normal(s, np.float32) for s in workloads.WORKLOADS["odd"].shapes)
    results = layer.with_gradients(lambda u, w: textbook_routing(u, w, 3))(u, w, dv)
    for got, expected in zip(results, reference.routing(u, w, 0 * dv[0], dv, 3), strict=False):
        assert reference.relative_error(got, expected) < 1e-5


def test_contenders_take_turns():
    calls = []
    timing.race([timing.Contender(lambda name=name: calls.append(name)) for name in "ab"], 2)
    assert "".join(calls) == "ababab"


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_contender_that_disagrees_is_not_timed(factor, tmp_path, monkeypatch):
    right = layer.dynamic_routing
    monkeypatch.setattr(layer, "dynamic_routing", lambda *a, **k: factor * right(*a, **k))
    monkeypatch.setattr(entries, "implementations_here", lambda _: ("cpu",))
    with pytest.raises(RunError, match='not timed: caps_jax "cpu"'):
        run(tmp_path, "odd", baselines=False)
    races = json.loads((tmp_path / "new/timings.json").read_text())["workloads"]["odd"]["races"]
    assert [[result["median_ms"] for result in race["results"]] for race in races] == [[None]] * 2


def test_a_failed_stage_on_an_accelerator_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    configs = []
    monkeypatch.setattr(benchmark, "main", lambda settings: 1 / (settings.dtype == "float32"))
    monkeypatch.setattr(accelerator, "train", lambda config, _: configs.append(config))
    with pytest.raises(RunError, match=r"^failed: bfloat16$"):
        accelerator.main(accelerator.Settings(workdir=str(tmp_path)))
    assert [config.implementation for config in configs] == ["cpu"]
    assert capsys.readouterr().out.count("passed") == 3
