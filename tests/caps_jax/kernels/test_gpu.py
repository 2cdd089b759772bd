"""What is particular to the "gpu" back end. The contract suite also runs its source, emulated."""

import functools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caps_jax
from caps_jax.kernels import table
from caps_jax.kernels.gpu import launch, layouts, passes
from caps_jax.kernels.layout import Sizes
from caps_jax.racing.layer import Layer, random_inputs, with_gradients
from caps_jax.training.hosts import choose_back_end
from tests import reference
from tests.reference import relative_error

route = functools.partial(caps_jax.dynamic_routing, implementation="gpu")


@pytest.mark.parametrize(
    "layer",
    [
        Layer(19, 3, 42, 21, 11, 5, 12),
        pytest.param(Layer(3, 2, 20, 20, 192, 3, 40), marks=pytest.mark.slow),  # the widest child
        pytest.param(Layer(70, 2, 9, 1, 4, 45, 3), marks=pytest.mark.slow),  # parents in rounds
    ],
    ids=str,
)
def test_tf32_products_are_near_float64_and_unbiased(layer, interpreted):
    u, w, dv = random_inputs(layer, "float32")
    run = with_gradients(functools.partial(route, iters=layer.passes, precision="high"))
    expected = reference.routing(u, w, 0 * dv[0], dv, layer.passes)
    for got, right in zip(jax.jit(run)(u, w, dv), expected, strict=False):
        assert 1e-5 < relative_error(got, right) < 2e-3
        assert np.vdot(got, right) / np.vdot(right, right) == pytest.approx(1, abs=4e-4)


@pytest.mark.parametrize("scale", [0, 1e-15, 0.3, 1, 1e15, 3e37, np.nan])
def test_the_kernels_squash_is_the_librarys(scale, interpreted):
    s, dv = np.random.default_rng(0).standard_normal((2, 23, 3, 19), np.float32)

    def run(squash):
        v, pull_back = jax.vjp(squash, np.float32(scale) * s)
        return v, *pull_back(dv)

    for got, right in zip(run(layouts.BACK_END.squash), run(caps_jax.squash), strict=True):
        atol = max(1e-37, 1e-6 * np.abs(np.nan_to_num(right)).max())
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=atol)


def test_the_papers_layer_has_the_plan_that_was_timed():
    assert passes.Plan.of(Layer().sizes)[-4:] == (2, 36, 10, 128)  # tiles, chunk, warps and span


@given(*(st.integers(1, most) for most in (5000, 40, 500, 300, 192, 300)))
def test_every_plan_is_within_a_gpus_limits(rows, positions, types, parents, in_dim, out_dim):
    plan = passes.Plan.of(Sizes(rows, positions, types, parents, in_dim, out_dim))
    assert plan.chunk > 0 and plan.chunk % 4 == 0
    assert 4 * 16 * plan.tiles * plan.chunk * plan.in_dim <= 48 * 1024
    assert 32 * plan.warps <= 1024
    assert plan.rows % (16 * plan.tiles) == 0 and plan.span % 16 == 0


@pytest.fixture
def with_nvrtc(monkeypatch):
    monkeypatch.setattr(launch, "_load_nvrtc", lambda: None)
    monkeypatch.setattr(launch, "to_ptx", lambda source: "// PTX")


def lowered_for_a_gpu(function):
    inputs = [jax.ShapeDtypeStruct(shape, "float32") for shape in Layer().shapes]
    traced = jax.jit(with_gradients(function)).trace(*inputs)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_default_lowers_to_the_kernel_on_a_gpu(with_nvrtc):
    text = lowered_for_a_gpu(caps_jax.dynamic_routing)
    assert all(f'"{name}"' in text for name in ("route_pass", "children_grad", "weights_grad"))
    assert launch.XLA_TARGET in text
    assert "dot_general" not in text


def test_nothing_is_compiled_for_a_program_that_runs_on_a_cpu(with_nvrtc, monkeypatch):
    monkeypatch.setattr(launch, "to_ptx", None)
    u, w, _ = random_inputs(Layer(batch_size=32), "float32")
    assert np.isfinite(caps_jax.dynamic_routing(u, w)).all()
    with pytest.raises(ValueError, match='"gpu" runs only on the cuda'):
        monkeypatch.setattr(launch, "to_ptx", lambda source: "// PTX")
        route(u, w)


def test_children_past_the_limit_are_refused(with_nvrtc):
    with pytest.raises(ValueError, match="may have 192 numbers, and has 193"):
        route(jnp.ones((2, 3, 193)), jnp.ones((3, 2, 193, 4)))


def pretend_gpu(monkeypatch, capability):
    about = {"device_kind": "Card", "compute_capability": capability, "memory_stats": dict}
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda: [SimpleNamespace(**about)])


@pytest.mark.parametrize(
    ("capability", "name"), [("7.5", "xla"), ("gfx90a", "xla"), ("8.0", "gpu"), ("10.0", "gpu")]
)
def test_an_older_gpu_gets_xla_and_the_reason(capability, name, with_nvrtc, monkeypatch):
    pretend_gpu(monkeypatch, capability)
    chosen, line = choose_back_end(None, "float32")
    assert chosen == name
    assert (f"a Card has {capability}" in line) == (name == "xla")


def test_without_nvrtc_the_default_is_xla_and_says_why_once(monkeypatch, caplog):
    pretend_gpu(monkeypatch, "9.0")
    monkeypatch.setitem(sys.modules, "cuda", None)
    monkeypatch.setattr(launch, "_load_nvrtc", launch._load_nvrtc.__wrapped__)
    assert 'install the "cuda" extra' in choose_back_end(None, "float32")[1]
    for _ in range(2):
        chosen = table.choose_by_platform(None, Layer().problem, "float32")
        assert chosen.keys() == {"cpu", "default"}
    assert caplog.text.count("NVRTC") == 1
    with pytest.raises(ValueError, match="NVRTC, is missing"):
        route(jnp.ones((2, 3, 4)), jnp.ones((3, 2, 4, 4)))


@pytest.mark.parametrize(
    ("setting", "given", "is_exact"),
    [
        (None, None, False),
        (None, "high", False),
        ("highest", None, True),
        ("F32_F32_F32", None, True),
        (None, (jax.lax.Precision.HIGHEST,) * 2, True),
    ],
)
def test_the_gradient_has_the_precision_of_the_call(
    setting, given, is_exact, monkeypatch, with_nvrtc
):
    sources = []
    monkeypatch.setattr(launch, "to_ptx", lambda source: sources.append(source) or "// PTX")

    def function(u, w):
        with jax.default_matmul_precision(setting):
            return route(u, w, precision=given)

    lowered_for_a_gpu(function)
    assert {"EXACT 1" in x for x in sources if "EXACT" in x} == {is_exact}
