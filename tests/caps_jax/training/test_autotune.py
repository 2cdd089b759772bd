"""The race really runs here. A candidate's time is given, since no test may depend on a clock."""

import json

import jax
import pytest
from flax import nnx

import caps_jax
from caps_jax import DeepCaps
from caps_jax.kernels import table
from caps_jax.racing import layer, measure
from caps_jax.support.errors import RunError
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training import autotune
from caps_jax.training.program import Program
from tests import tiny
from tests.reference import relative_error

CANDIDATES = ["cpu:streamed", "cpu:stored", "cpu:projected"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def rig(monkeypatch, seconds, **faults):
    """`seconds` are those of the candidates that get as far as being timed."""
    right = layer.routing_fn

    def routing_fn(sizes, name):
        route = right(sizes, name)
        fault = faults.get(name.partition(":")[2])
        return (lambda u, w: fault(route, u, w)) if fault else route

    def race(contenders, rounds):
        return [[t] * rounds for _, t in zip(contenders, seconds, strict=True)]

    monkeypatch.setattr(layer, "routing_fn", routing_fn)
    monkeypatch.setattr(measure, "time_in_turns", race)
    monkeypatch.setattr(layer, "available_forms", lambda *_: CANDIDATES)


def tune(**settings):
    config = tiny.config(**{"autotune": True} | settings)
    model = nnx.eval_shape(lambda: tiny.network(config))
    choices = autotune.tune(model, config, 8, config.steps)
    assert choices.keys() <= {("classes",)}
    return [*choices.values()]


def broken(route, u, w):
    raise RuntimeError("no such instruction")


def wrong_gradient(route, u, w):
    return route(u, 1.01 * w - jax.lax.stop_gradient(0.01 * w))


def test_broken_and_wrong_candidates_are_dropped(monkeypatch):
    rig(monkeypatch, [9.0], streamed=broken, stored=wrong_gradient)
    (choice,) = tune()
    assert choice.implementation == "cpu:projected"
    assert '"cpu:streamed" was dropped: RuntimeError: no such instruction' in choice.outcome
    assert '"cpu:stored" was dropped: differs from float64 by 1.0e-02' in choice.outcome


def test_with_no_right_candidate_nothing_is_trained(monkeypatch):
    rig(monkeypatch, [], streamed=broken, stored=broken, projected=broken)
    with pytest.raises(RunError, match="no implementation of dynamic routing 72x4 -> 10x4"):
        tune()


@pytest.mark.slow
def test_the_fastest_wins_and_is_remembered(monkeypatch, tmp_path):
    rig(monkeypatch, [3.0, 1.0, 2.0])
    assert tune()[0].implementation == "cpu:stored"
    rig(monkeypatch, [1.0, 3.0, 2.0])
    (again,) = tune()
    assert again.implementation == "cpu:stored"
    assert "remembered in" in again.outcome
    (record,) = (tmp_path / "cache").rglob("*.json")
    record.write_text("[1")
    assert tune()[0].implementation == "cpu:streamed"
    rig(monkeypatch, [3.0, 2.0, 1.0])
    monkeypatch.setattr(autotune.importlib.metadata, "version", lambda _: "99")
    assert tune()[0].implementation == "cpu:projected"


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_stops_nothing(monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file")
    rig(monkeypatch, [1.0])
    (choice,) = tune(implementation="cpu:stored")
    assert choice.implementation == "cpu:stored"
    assert "not remembered" in choice.outcome


def test_only_a_long_run_on_a_tpu_races_unasked(monkeypatch):
    monkeypatch.setattr(autotune, "_choose", lambda *_: autotune.Choice("xla", ""))
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        assert not tune(autotune=None, steps=10**6)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert tune(autotune=None, steps=10**6)
    assert not tune(autotune=None, steps=1000)
    assert not tune(autotune=None, steps=10**6, implementation="cpu")
    assert not tune(autotune=False, steps=10**6)


def test_without_a_cpu_to_check_on_the_default_stays(monkeypatch):
    devices = jax.local_devices()

    def local_devices(backend=None):
        if backend:
            raise RuntimeError("Unknown backend cpu")
        return devices

    monkeypatch.setattr(jax, "local_devices", local_devices)
    (choice,) = tune()
    assert (choice.implementation, choice.outcome[:7]) == ("xla", "No race")


def test_each_layer_races_at_its_own_sizes(monkeypatch):
    rig(monkeypatch, [1.0])
    cases, raced = layer.cases, []
    monkeypatch.setattr(layer, "cases", lambda x, *y, **z: raced.append(x) or cases(x, *y, **z))
    model = nnx.eval_shape(lambda: DeepCaps((28, 28, 1), 10, leaky=True, rngs=nnx.Rngs(0)))
    autotune.tune(model, tiny.config(autotune=True, implementation="cpu:stored"), 5, 1)
    found = [(x.sizes, x.leaky) for x in raced]
    assert found == [((5 * 2 * 2, 1, 72, 8, 8, 8), True), ((5, 1, 160, 10, 8, 32), True)]


@pytest.mark.slow
def test_the_winner_is_what_the_step_runs(monkeypatch):
    rig(monkeypatch, [2.0, 3.0, 1.0])
    program = Program(tiny.config(autotune=True), tiny.mnist())
    program.compile(program.devices)
    arguments = (
        program.shapes,
        Hyperparameters.of(program.config),
        tiny.mnist().train.take(slice(8)),
    )
    step = program.steps_on(program.devices).compile(*arguments)
    assert "caps_projected_input_grads" in step.as_text()


@pytest.mark.slow
def test_a_run_races_every_form_and_says_what_it_chose(tmp_path, capsys, finished):
    result = tiny.train(tmp_path / "run", autotune=True)
    (line,) = [x for x in capsys.readouterr().out.splitlines() if x.startswith("Chose")]
    assert line.startswith(f'Chose "{result["implementation"]}:')
    assert line.count('"cpu:') + line.count('"xla:') == 8
    assert "dropped" not in line
    expected = json.loads((finished / "result.json").read_text())["test_loss"]
    assert result["test_loss"] == pytest.approx(expected, rel=1e-4)
    assert (tmp_path / "run/config.json").read_text() == (finished / "config.json").read_text()


@pytest.fixture
def on_emulated_gpu(interpreted, monkeypatch):
    """The emulated kernel is the default."""
    without_cpp = [x for x in table.LAYOUTS if x.back_end.precedence >= 2]
    monkeypatch.setattr(table, "LAYOUTS", without_cpp)


def prepared(**settings):
    program, lines = Program(tiny.config(**settings), tiny.mnist()), []
    program.prepare(lambda *said: lines.extend(said))
    return program, "\n".join(lines)


@pytest.mark.slow
def test_a_gpus_kernel_is_checked_once_and_each_layer_then_chooses(on_emulated_gpu, capsys):
    large, _ = prepared(primary_types=32, primary_dim=8, class_dim=16, batch_size=512)
    small, _ = prepared()
    assert (large.implementation, small.implementation) == ("gpu", "xla")
    assert capsys.readouterr().err.count('Checking "gpu" against "xla"') == 1


@pytest.mark.parametrize(
    ("fault", "words"), [(broken, "no such instruction"), (wrong_gradient, "differs")]
)
def test_a_kernel_that_fails_its_check_is_not_trained_on(
    fault, words, on_emulated_gpu, monkeypatch
):
    right = layer.routing_fn

    def routing_fn(sizes, name):
        route = right(sizes, "xla")
        return (lambda u, w: fault(route, u, w)) if name == "gpu" else route

    monkeypatch.setattr(layer, "routing_fn", routing_fn)
    program, said = prepared()
    assert words in said
    model = program.learner.model(program.shapes, Hyperparameters.of(program.config))
    assert model.classes.implementation == program.implementation == "xla"
    assert caps_jax.load("builtin:mnist").network.classes.implementation == "xla"
    with pytest.raises(RunError, match="give --implementation=xla"):
        prepared(implementation="gpu")


@pytest.mark.slow
def test_a_run_on_the_emulated_gpu_is_the_run_on_a_cpu(interpreted, finished, tmp_path):
    result = tiny.train(tmp_path / "run", implementation="gpu", steps_per_call=3)
    assert result["implementation"] == "gpu"
    assert relative_error(tiny.weights(tmp_path / "run"), tiny.weights(finished)) < 1e-3


@pytest.mark.slow
def test_a_named_kernel_that_refuses_a_layer_says_so_in_one_line(on_emulated_gpu):
    with pytest.raises(RunError, match="a child may have 192 numbers"):
        prepared(implementation="gpu", primary_dim=200)
