"""The benchmark's PyTorch contenders do the same work as ours. It needs the `benchmark` extra."""

import pytest

from caps_jax.racing import layer, measure
from caps_jax.racing.layer import Layer
from experiments.benchmarks import network, run
from experiments.benchmarks.workloads import Network

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def error_of(case, contender):
    return measure.relative_error(case.builds[contender]()[1], case.expected)


@pytest.fixture
def setup():
    return measure.Setup(("xla",), run.find_pytorch())


@pytest.mark.parametrize(
    ("routing", "types"),
    [("dynamic", 12), ("uniform", 1), ("self_attention", 4), ("inverted_attention", 4)],
)
def test_a_compiled_layer(routing, types, setup):
    (case,) = layer.cases(Layer(5, 3, 12, types, 6, 4, 7, routing), setup, True, forward=False)
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert error_of(case, measure.TORCH) < 1e-5
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled + 1


@pytest.mark.parametrize("routing", ["dynamic", "uniform", "self_attention", "inverted_attention"])
@pytest.mark.parametrize("types", [1, 4, 12])
def test_an_eager_layer(routing, types, setup):
    (case,) = layer.cases(Layer(5, 3, 12, types, 6, 4, 7, routing), setup, True, forward=False)
    with torch.compiler.set_stance("force_eager"):
        assert error_of(case, measure.TORCH) < 1e-5


@pytest.mark.parametrize("own", [{}, {"model": "efficient"}, {"photos": True}], ids=str)
def test_a_training_step(own, setup):
    (case,) = network.cases(Network(training=True, batch_size=2, **own), setup)
    assert error_of(case, measure.TORCH_EAGER) < 1e-3
    assert own or error_of(case, measure.TORCH) < 1e-3
