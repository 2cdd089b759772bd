"""Each layout behind the C++'s forms, at sizes that the choice by cost would never give it."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caps_jax
from caps_jax.kernels import table
from caps_jax.kernels.contraction import einsum
from caps_jax.kernels.cpu import layouts as cpu
from tests import reference, tiny
from tests.reference import relative_error
from tests.ways import LAYOUTS

# Rows, positions, types, parents, D and O. They reach the parts, the spans and every ragged end.
SIZES = [
    (19, 21, 3, 7, 5, 3),
    *(
        pytest.param(x, marks=pytest.mark.slow)
        for x in [(1, 700, 1, 6, 50, 2), (2, 1, 37, 3, 200, 33), (40, 5, 2, 40, 17, 16), (1,) * 6]
    ),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_matches_float64(layout, sizes, each_vector_width, monkeypatch):
    rows, positions, types, parents, in_dim, out_dim = sizes
    children, rng = types if layout == "few rows" else positions * types, np.random.default_rng(0)
    u = rng.standard_normal((rows, children, in_dim), np.float32) / in_dim**0.5
    w = rng.standard_normal((types, parents, in_dim, out_dim), np.float32)
    w *= 0.5 * parents / (children * out_dim) ** 0.5
    bias, dv = np.zeros(w.shape[1::2], np.float32), rng.standard_normal((rows, parents, out_dim))
    iters, leaky = 1 + rows % 3, bool(rows % 2)

    made = []

    def make_passes(inputs):
        made.append(layout)
        return LAYOUTS[layout].make_passes(inputs)

    only = dataclasses.replace(cpu.STREAMED, make_passes=make_passes)
    monkeypatch.setattr(table, "LAYOUTS", [only])

    def route(u, w):
        return caps_jax.dynamic_routing(u, w, iters, leaky=leaky, implementation="cpu:streamed")

    @jax.jit
    def run(u, w):
        v, pull_back = jax.vjp(route, u, w)
        return v, *pull_back(jnp.float32(dv))

    expected = reference.routing(u, w, bias, dv, iters, leaky)[:3]
    for _ in each_vector_width():
        assert max(map(relative_error, run(u, w), expected)) < 1e-5
    assert made


@settings(max_examples=25)
@given(st.data())
def test_a_contraction_is_an_einsum(data):
    groups = [x[: data.draw(st.integers(0, 2))] for x in ("ab", "cd", "ef", "gh")]
    batch, rows, columns, depth = groups
    left, right, out = (
        "".join(data.draw(st.permutations(x)))
        for x in (batch + rows + depth, batch + depth + columns, batch + rows + columns)
    )
    sizes = {x: data.draw(st.sampled_from([1, 2, 3, 5])) for x in "abceg"}
    sizes |= {x: data.draw(st.sampled_from([0, 7, 16, 33, 130, 200])) for x in "dfh"}
    sizes |= dict.fromkeys("abceg", 2) if sizes["d"] * sizes["f"] * sizes["h"] > 10**5 else {}
    rng, terms = np.random.default_rng(0), data.draw(st.integers(1, 2))
    shapes = [[sizes[x] for x in letters] for letters in (left, right)] * terms
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    subscripts = f"{left},{right}->{out}"
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    expected = sum(np.einsum(subscripts, a.astype(float), b, optimize=True) for a, b in pairs)
    assert relative_error(jax.jit(functools.partial(einsum, subscripts))(*arrays), expected) < 1e-5


@pytest.mark.parametrize("scale", [0, 1e-15, 0.3, 1, 1e15, 3e37, np.nan])
def test_the_kernels_squash_is_the_librarys(scale, each_vector_width):
    s, dv = np.random.default_rng(0).standard_normal((2, 7, 3, 19), np.float32)

    def run(squash):
        v, pull_back = jax.vjp(squash, np.float32(scale) * s)
        return v, *pull_back(dv)

    expected = run(caps_jax.squash)
    for _ in each_vector_width():
        for got, right in zip(run(cpu.BACK_END.squash), expected, strict=True):
            atol = max(1e-37, 1e-6 * np.abs(np.nan_to_num(right)).max())
            np.testing.assert_allclose(got, right, rtol=1e-5, atol=atol)


# The growth of the peak resident memory, in KiB, while a compiled gradient runs.
_PEAK = """
import re, sys
from pathlib import Path
import jax, jax.numpy as jnp
import caps_jax

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

u, w = jnp.ones((1024, 1152, 8)), jnp.ones((1152, 10, 8, 16))
route = lambda w, u: caps_jax.dynamic_routing(u, w, implementation=sys.argv[1]).sum()
compiled = jax.jit(jax.grad(route)).lower(w, u).compile()
Path("/proc/self/clear_refs").write_text("5")
before = peak()
compiled(w, u).block_until_ready()
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("form", "is_small"), [("streamed", True), ("stored", False)])
@pytest.mark.slow
def test_the_kernels_own_buffers_are_far_smaller_than_the_votes(form, is_small):
    """XLA's count of scratch memory does not see what the C++ allocates."""
    process = tiny.python("-c", _PEAK, f"cpu:{form}", devices=1)
    assert process.returncode == 0, process.stderr
    assert (1024 * int(process.stdout) < 4 * 1024 * 1152 * 160 / 8) == is_small
