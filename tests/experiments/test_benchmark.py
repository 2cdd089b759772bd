"""That the benchmark compares like with like. How fast anything is, no test says."""

import dataclasses
import itertools
import json
import os
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.stats
from PIL import Image

from caps_jax.kernels.table import implementations_of
from caps_jax.racing import layer, measure
from caps_jax.routing import fused
from caps_jax.runs.folder import RunFolder
from caps_jax.support import memory
from caps_jax.support.errors import RunError
from experiments import accelerator, benchmark
from experiments.benchmarks import device_report, network, report, sweep, workloads
from experiments.benchmarks.textbook import TEXTBOOK_ROUTINGS, textbook_routing
from tests import reference, tiny


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Compiling PyTorch takes minutes."""
    monkeypatch.setattr("experiments.benchmarks.run.find_pytorch", lambda: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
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
        forms = [*implementations_of("cpu"), *implementations_of("xla")]
        assert names == [*map(measure.label, ["cpu", "xla", *forms]), "Textbook JAX"]
        for result in race["results"]:
            seconds = result["median_ms"] / 1e3
            flops = products * 2 * (9 * 6 * 5 * 2) * (4 + 2 + 2)
            assert 0 < result["error"] < 1e-5
            assert result["min_ms"] <= result["median_ms"] <= result["max_ms"]
            assert result["examples_per_second"] == pytest.approx(9 / seconds)
            rate = 1e9 * race["matmul_gflops"]
            assert result["share_of_limit"] == pytest.approx(flops / rate / seconds)
    output = capsys.readouterr().out
    assert "PyTorch is left out" in output
    assert "Devices: 4 x cpu" in output
    assert "One device is timed" in output
    Image.open(tmp_path / "new/timings.png").verify()


@pytest.mark.parametrize("routing", TEXTBOOK_ROUTINGS)
@pytest.mark.slow
def test_a_layer_of_ones_own(routing, tmp_path):
    flags = {"layer": "12x7:3x5", "types": 2, "batch_size": 3, "routing": routing, "rounds": 1}
    path = tmp_path / "own.json"
    benchmark.main(benchmark.Settings(**flags, forms=False, forward=False, json=str(path)))
    written = json.loads(path.read_text())
    ((name, found),) = written["workloads"].items()
    sizes = [found[x] for x in ("children", "in_dim", "parents", "out_dim", "types", "routing")]
    assert (name, sizes, written["devices_timed"]) == ("layer", [12, 7, 3, 5, 2, routing], 1)
    assert [x["error"] < 1e-5 for x in found["races"][0]["results"]] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"layer": "128x768"}, "IxD:JxO"),
        ({"layer": "0x8:2x2"}, "IxD:JxO"),
        ({"layer": "10x8:2x2", "types": 3}, "must divide the 10 children"),
        ({"layer": "99999999x9999:999x99"}, "needs about"),
        ({"types": 3}, "give --layer too"),
        ({"routing": "dynamic,,uniform"}, "several between commas"),
        ({"scan": "batch_size=8"}, "two or more values"),
        ({"scan": "types=1,2"}, "children or parents"),
        ({"scan": "parents=2,3", "workload": "step"}, "is for layers"),
        ({"scan": "parents=2,3", "workload": "paper,odd"}, "takes one workload"),
        ({"scan": "children=32,40", "workload": "shared"}, "32 types must divide 40"),
        ({"scan": "batch_size=1,2", "batch_size": 4}, "give only one"),
        ({"model": "deep", "workload": "paper"}, "is for networks"),
    ],
)
def test_bad_flags(flags, message, tmp_path):
    with pytest.raises(RunError, match=message):
        benchmark.main(benchmark.Settings(**flags, json=str(tmp_path / "x.json")))


@pytest.mark.slow
def test_routings_side_by_side_over_a_scan(tmp_path):
    flags = {"layer": "6x4:3x5", "routing": "dynamic,max_min", "scan": "children=8,4", "rounds": 2}
    settings = benchmark.Settings(**flags, batch_size=3, forward=False, json=f"{tmp_path}/a.json")
    benchmark.main(settings, {"least_coupling": 0.2})
    written = json.loads((tmp_path / "a.json").read_text())
    assert [(x["children"], x["types"]) for x in written["workloads"].values()] == [(4, 4), (8, 8)]
    assert written["usable_cores"] == len(os.sched_getaffinity(0))
    assert written["processor"] in written["device"] and "jaxlib" in written["versions"]
    for found in written["workloads"].values():
        assert found["beside"][0]["options"] == {"least_coupling": 0.2}
        first, *_, last = found["races"][0]["results"]
        assert [first["name"], last["name"]] == [
            'dynamic, caps_jax "cpu"',
            'max_min, caps_jax "plain"',
        ]
        assert last["ratio"] == pytest.approx(last["median_ms"] / first["median_ms"])
    Image.open(tmp_path / "a.png").verify()


@pytest.mark.slow
def test_it_takes_the_flag_file_of_a_run(tmp_path):
    (tmp_path / "a.flags").write_text("--conv_features=4\n--primary_types=2\n--steps=600")
    flags = "--flagfile=a.flags", "--decoder=none", "--batch_size=4", "--rounds=1", "--nobaselines"
    process = tiny.python("-m", "experiments.benchmark", *flags, devices=1, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    (timed,) = json.loads((tmp_path / "runs/benchmark.json").read_text())["workloads"].values()
    assert timed["settings"] == {"conv_features": 4, "primary_types": 2, "decoder": "none"}
    with pytest.raises(RunError, match="--leaky is for networks"):
        benchmark.Settings(workload="paper").workloads({"leaky": True})


def test_a_ratios_interval_is_students_for_paired_rounds():
    times, others = [2.0, 4.4, 9.0, 1.9], [1.0, 2.0, 4.0, 1.0]
    test = scipy.stats.ttest_rel(np.log(times), np.log(others))
    assert measure.paired_ratio(times, others)[1] == pytest.approx(
        np.exp(test.confidence_interval())
    )
    assert measure.paired_ratio([3.0], others)[1] is None


def test_a_ratio_is_that_of_the_medians_though_some_rounds_stall():
    ratio, (low, high) = measure.paired_ratio([4.3] * 4 + [1000.0] * 3, [1.0] * 7)
    assert ratio == 4.3 and low <= ratio < high


def test_only_an_unsteady_time_is_called_noisy(calls):
    seconds = {"steady": itertools.cycle([1.0, 1.01]), "unsteady": itertools.cycle([1.0, 2.0])}
    builds = {
        name: lambda x=x: (measure.Contender(lambda: calls.append(next(x))), [1.0])
        for name, x in seconds.items()
    }
    case = measure.Case("forward", 1, [np.ones(1)], builds, 1e-4)
    lines = report.table(measure.race([case], measure.Setup((), None), 6)).splitlines()
    assert ["noisy" in line for line in lines] == [False, False, True, True]


@pytest.mark.parametrize("workload", ["step", "efficient_step", "photo_step"])
@pytest.mark.slow
def test_a_training_step_is_checked_and_timed(workload, tmp_path, monkeypatch):
    monkeypatch.setattr(layer, "available_back_ends", lambda _: ("cpu",))
    (race,) = run(tmp_path, workload, batch_size=2)
    (result,) = race["results"]
    assert race["host_ms"] > 0
    assert result["error"] < 1e-4
    assert result["median_ms"] > 0


@pytest.mark.slow
def test_a_step_whose_routing_returns_zeros_fails_even_on_a_tpu(monkeypatch):
    right = fused.route

    def route(*args, implementation, **options):
        return (implementation == "xla") * right(*args, implementation=implementation, **options)

    monkeypatch.setattr(fused, "route", route)
    monkeypatch.setattr(measure.Setup, "tolerance", measure.tolerance("tpu", "float32", "default"))
    (case,) = network.cases(workloads.Network(True, batch_size=2), measure.Setup(("cpu",), None))
    ((_, results),) = [build() for build in case.builds.values()]
    assert measure.relative_error(results[:1], case.expected[:1]) < case.tolerance  # the loss alone
    assert measure.relative_error(results, case.expected) > case.tolerance


def test_the_limit_counts_the_cheapest_form():
    flops = {
        name: workloads.WORKLOADS[name].least_flops(False) for name in ("paper", "sequence768")
    }
    assert flops["paper"] == 2 * 128 * 1152 * 10 * 16 * (8 + 4)
    assert flops["sequence768"] == 2 * 32 * 8 * 768 * (5 * 32 + 4 * 128)
    uniform = workloads.Layer(types=32, routing="uniform")
    assert uniform.least_flops(True) == 3 * 2 * 128 * 32 * 10 * 8 * 16


def test_the_random_layers_keep_to_their_ranges():
    layers = list(workloads.select("random").values())
    assert len(set(layers)) == 30
    ranges = {"batch_size": 512, "children": 4096, "in_dim": 1024, "parents": 100}
    for name, most in ranges.items():
        assert most / 2 < max(getattr(x, name) for x in layers) <= most
    assert {x.routing_iters for x in layers} == {1, 2, 3, 4, 5}


def test_the_textbook_baseline_is_the_papers_routing():
    rng, odd = np.random.default_rng(0), workloads.WORKLOADS["odd"]
    u, w, dv = (rng.standard_normal(s, np.float32) for s in odd.shapes)
    results = layer.with_gradients(textbook_routing(odd))(u, w, dv)
    for got, expected in zip(results, reference.routing(u, w, 0 * dv[0], dv, 3), strict=False):
        assert reference.relative_error(got, expected) < 1e-5


@pytest.fixture
def calls(monkeypatch):
    """The seconds that each call is to take. Only these move the clock."""
    calls = []
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: sum(calls)))
    return calls


def test_contenders_take_turns(calls):
    measure.time_in_turns([measure.Contender(lambda t=t: calls.append(t)) for t in (1, 2)], 2)
    assert calls == [1, 2, 1, 2, 1, 2]


def test_only_our_own_slow_contenders_drop_out(calls):
    entrants = [(1.0, True), (3.0, True), (5.0, True), (5.0, False)]
    contenders = [
        measure.Contender(lambda t=t: calls.append(t), may_drop_out=ours) for t, ours in entrants
    ]
    assert measure.time_in_turns(contenders, 2) == [[1, 1], [3, 3], [5], [5, 5]]


def spoil(monkeypatch, change):
    """Every implementation but the float64 reference becomes `change(route, u, w)`."""
    right = layer.routing_fn

    def spoilt(sizes, name):
        route = right(sizes, name)
        return route if name == "plain" else lambda u, w: change(route, u, w)

    monkeypatch.setattr(layer, "routing_fn", spoilt)


def bfloat16_inputs(route, u, w):
    return route(*(jax.lax.reduce_precision(x, 8, 7) for x in (u, w)))


def tf32_inputs(route, u, w):
    return route(*(jax.lax.reduce_precision(x, 8, 10) for x in (u, w)))


def a_child_dropped(route, u, w):
    return route(u.at[:, -1].set(0), w)


@pytest.mark.parametrize(
    ("platform", "children", "change", "passes"),
    [
        ("gpu", 1152, tf32_inputs, True),
        ("gpu", 1152, bfloat16_inputs, False),
        ("tpu", 1152, bfloat16_inputs, True),
        ("tpu", 1152, a_child_dropped, False),
        ("tpu", 36_864, a_child_dropped, False),
    ],
)
@pytest.mark.slow
def test_an_accelerators_tolerance(platform, children, change, passes, monkeypatch):
    spoil(monkeypatch, change)
    monkeypatch.setattr(
        measure.Setup, "tolerance", measure.tolerance(platform, "float32", "default")
    )
    setup, sizes = measure.Setup(("cpu",), None), workloads.Layer(4, children=children, types=32)
    (case,) = layer.cases(sizes, setup, baselines=False, forward=False)
    race = measure.race([dataclasses.replace(case, least_flops=None)], setup, 1)
    assert (race.results[0].failure is None) == passes
    assert passes or "differs from float64" in race.results[0].failure


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_contender_that_disagrees_is_not_timed(factor, tmp_path, monkeypatch):
    spoil(monkeypatch, lambda route, u, w: factor * route(u, w))
    monkeypatch.setattr(layer, "available_back_ends", lambda _: ("cpu",))
    with pytest.raises(RunError, match='not timed: caps_jax "cpu"'):
        run(tmp_path, "odd", baselines=False, forms=False)
    races = json.loads((tmp_path / "new/timings.json").read_text())["workloads"]["odd"]["races"]
    assert [[result["median_ms"] for result in race["results"]] for race in races] == [[None]] * 2


def test_a_failed_check_on_an_accelerator_does_not_stop_the_others(tmp_path, monkeypatch):
    checks = {"first": lambda: 1 / 0, "second": lambda: device_report.Finding(False, "yes", "fast")}
    monkeypatch.setattr(device_report, "checks", lambda _: checks)
    with pytest.raises(RunError, match=r"^failed: first$"):
        accelerator.main(accelerator.Settings(workdir=str(tmp_path)))
    text = (tmp_path / "report.md").read_text()
    assert re.search(r"first +FAILED: ZeroDivisionError.*\nsecond +yes +fast", text)
    assert f"jax {jax.__version__}" in text and "Devices: 4 x cpu" in text
    accelerator.main(accelerator.Settings(workdir=str(tmp_path), minutes=1e-12))
    assert (tmp_path / "report.md").read_text().count("not checked") == 2


@pytest.mark.slow
def test_an_accelerators_report_tells_right_from_wrong(monkeypatch):
    check = device_report.checks(None)["odd, highest"]
    assert re.fullmatch(r'"cpu" \S+ ms, "xla" \S+x, Textbook JAX \S+x', check().speed)
    spoil(monkeypatch, a_child_dropped)
    assert check().has_failed


def test_pytorch_is_left_room_on_a_gpu_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    memory.share_gpu()
    assert os.environ == {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_CLIENT_MEM_FRACTION": "0.5",
    }
    chosen = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}
    monkeypatch.setattr(os, "environ", chosen.copy())
    memory.share_gpu()
    assert os.environ == chosen


@pytest.mark.slow
def test_the_hosts_cost_in_a_sweep_covers_every_step_and_save(monkeypatch):
    save, saves = RunFolder.save, []
    monkeypatch.setattr(RunFolder, "save", lambda *x: saves.append(x[1].step) or save(*x))
    monkeypatch.setattr(sweep, "STEPS", 40)
    small = {"conv_features": 4, "primary_types": 2, "decoder": "none"}
    cost = sweep.measure(workloads.Network(training=True, settings=tuple(small.items())))
    assert saves == [0] * 8 + [40] * 8 + [0] * 8 + [4] * 8
    assert cost["steps_per_call"] == 40
    assert min(cost["saves_ms"], cost["host_ms"], cost["one_step_a_call_ms"]) > 0
