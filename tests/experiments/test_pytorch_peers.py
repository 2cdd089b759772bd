"""The benchmark's PyTorch contenders do the same work as ours. It needs the `benchmark` extra."""

import pytest

from experiments.benchmarks import checks, entries, layer, network
from experiments.benchmarks.workloads import Layer, Network

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def error_of(heat, contender):
    return checks.relative_error(heat.builds[contender]()[1], heat.expected)


@pytest.fixture
def setup(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return entries.Setup(("xla",), entries.find_pytorch())


@pytest.mark.parametrize("routing", ["dynamic", "uniform", "self_attention", "inverted_attention"])
@pytest.mark.parametrize("types", [1, 4, 12])
def test_a_layer(routing, types, setup):
    (heat,) = layer.heats(Layer(5, 3, 12, types, 6, 4, 7, routing), setup, True, forward=False)
    assert error_of(heat, entries.TORCH) < 1e-5


@pytest.mark.parametrize("own", [{}, {"model": "efficient"}, {"photos": True}], ids=str)
def test_a_training_step(own, setup):
    (heat,) = network.heats(Network(training=True, batch_size=2, **own), setup)
    assert error_of(heat, entries.TORCH_EAGER) < 1e-3
