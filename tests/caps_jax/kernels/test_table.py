import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caps_jax import dynamic_routing
from caps_jax.kernels import table
from caps_jax.kernels.gpu import launch
from caps_jax.kernels.layout import BackEnd, Problem, Sizes
from caps_jax.racing.layer import with_gradients
from experiments.benchmarks.workloads import WORKLOADS
from tests import reference
from tests.ways import LAYOUTS


@pytest.fixture(autouse=True)
def with_nvrtc(monkeypatch):
    monkeypatch.setattr(launch, "_load_nvrtc", lambda: None)


def chosen(sizes, platform, implementation=None, iters=3, has_logits=False):
    sizes = WORKLOADS[sizes].sizes if isinstance(sizes, str) else sizes
    return table.choose(implementation, Problem(sizes, iters, has_logits), platform, "float32")


@pytest.mark.parametrize(
    ("sizes", "on_cpu", "on_tpu"),
    [
        ("paper", "cpu:cached", "xla:stored"),
        (Sizes(1024, 1, 18_432, 10, 8, 16), "cpu:streamed", "xla:streamed"),
        ("batch1", "cpu:stored", "xla:stored"),
        ("shared", "cpu:projected", "xla:projected"),
        ("sequence768", "cpu:projected", "xla:stored"),
        (Sizes(128, 1, 64, 10, 512, 16), "cpu:stored", "xla:stored"),
    ],
    ids=str,
)
def test_the_choice(sizes, on_cpu, on_tpu):
    assert [chosen(sizes, x).name for x in ("cpu", "tpu")] == [on_cpu, on_tpu]


def test_a_gpu_takes_its_kernel_where_that_was_measured_to_be_faster():
    for name in ("paper", "batch1280", "parents", "conv", "shared", "photo", "batch16"):
        assert chosen(name, "cuda").back_end.name == "gpu", name
    for name in ("batch1", "sequence32", "sequence64", "sequence256", "sequence768"):
        assert chosen(name, "cuda").back_end.name == "xla", name
    assert chosen(Sizes(128, 1, 1152, 10, 128, 16), "cuda").back_end.name == "xla"
    assert chosen(Sizes(128, 1, 1152, 1000, 8, 16), "cuda").back_end.name == "xla"


@pytest.mark.parametrize(("gib", "form"), [(12, "streamed"), (59, "stored")])
def test_an_accelerator_streams_only_what_would_not_fit(gib, form, monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": gib * 2**30})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert chosen(Sizes(512, 1, 18_432, 10, 8, 16), "tpu").form == form


def test_many_iterations_take_a_layout_whose_loop_stays_rolled():
    sequences = Sizes(32, 128, 1, 10, 256, 16)
    assert chosen(sequences, "cpu", iters=5) is LAYOUTS["wide"]
    assert chosen(sequences, "cpu", iters=100) in (LAYOUTS["streamed"], LAYOUTS["narrow"])
    assert chosen("paper", "cuda", iters=100).back_end.name == "xla"


def scratch_bytes(sizes, implementation, iters=3, has_logits=False):
    """Compiles a gradient, and runs nothing."""
    rows, _, types, parents, in_dim, out_dim = sizes
    shapes = [(rows, sizes.children, in_dim), (types, parents, in_dim, out_dim)]
    shapes += [(rows, sizes.children, parents)] * has_logits

    def loss(u, w, logits=None):
        return dynamic_routing(u, w, iters, logits=logits, implementation=implementation).sum()

    gradient = jax.jit(jax.grad(loss, range(len(shapes))))
    lowered = gradient.lower(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_initial_logits_count_in_the_choice():
    sizes = Sizes(128, 9, 128, 10, 8, 16)
    layout = chosen(sizes, "cpu", has_logits=True)
    assert chosen(sizes, "cpu") is LAYOUTS["narrow"]
    assert layout.make_passes is LAYOUTS["cached"].make_passes
    held = scratch_bytes(sizes, None, has_logits=True)
    assert held == pytest.approx(layout.bytes(Problem(sizes, 3, True)), rel=0.35)


@pytest.mark.parametrize(
    "layout", [x for x in table.LAYOUTS if x.back_end.platform == "cpu"], ids=lambda x: x.name
)
def test_a_layouts_bytes_are_what_its_compiled_gradient_holds(layout, monkeypatch):
    monkeypatch.setattr(table, "LAYOUTS", [layout])
    problems = [
        Problem(sizes, 3, has_logits)
        for sizes in (Sizes(256, 64, 32, 32, 8, 16), Sizes(256, 1, 2048, 32, 2, 16))
        for has_logits in (False, True)
    ]
    problem = next(x for x in problems if not layout.refusal(x))
    held = scratch_bytes(problem.sizes, layout.name, 3, problem.has_logits)
    slack = 4 * problem.sizes.couplings  # It covers copies of the inputs, and blocks.
    assert layout.bytes(problem) / 2 <= held <= 1.25 * layout.bytes(problem) + slack


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(["cpu", "xla"]),
    st.sampled_from([1, 32, 2048]),
    st.integers(64, 1024),
    st.integers(30, 100),
    st.integers(2, 5),
)
def test_whatever_is_chosen_on_a_cpu_holds_at_most_two_gib(back_end, types, rows, parents, iters):
    """The votes alone would take up to 12 GiB."""
    sizes = Sizes(rows, 2048 // types, types, parents, 8, 16)
    assert scratch_bytes(sizes, back_end, iters) <= 2**31


def test_a_new_back_end_is_one_row(monkeypatch):
    made = []

    def make_passes(inputs):
        made.append(inputs.sizes)
        return LAYOUTS["cached"].make_passes(inputs)

    row = dataclasses.replace(
        LAYOUTS["cached"], back_end=BackEnd("new", "cpu", precedence=-1), make_passes=make_passes
    )
    monkeypatch.setattr(table, "LAYOUTS", [*table.LAYOUTS, row])
    rng = np.random.default_rng(0)
    u, w, dv = (rng.standard_normal(x, np.float32) for x in [(2, 6, 3), (3, 4, 3, 5), (2, 4, 5)])
    results = with_gradients(dynamic_routing)(u, w, dv)
    expected = reference.routing(u, w, 0 * dv[0], dv, 3)
    assert max(map(reference.relative_error, results, expected)) < 1e-5
    assert made
