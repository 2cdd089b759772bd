"""Every C++ handler and CUDA kernel, at seeded random sizes. .ci/sanitize runs this.

Nothing is jitted, so each array is an allocation of its own, with guarded ends.
"""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from caps_jax.convolution import direct, toom_cook, winograd
from caps_jax.kernels import gaussians, native
from caps_jax.kernels.gpu import launch
from caps_jax.kernels.layout import Inputs, Problem
from caps_jax.kernels.passes import Iteration
from tests import emulator
from tests.reference import relative_error
from tests.ways import EMULATED_GPU, LAYOUTS


def routing(rng, layout=None):
    limits = [rng.choice([6, 40]), rng.choice([1, 5, 40]), rng.choice([2, 40]), 12, 36, 20]
    rows, positions, types, parents, in_dim, out_dim = (int(rng.integers(n)) + 1 for n in limits)
    rows = rng.choice([rows, rows, 32])
    u = jnp.asarray(rng.standard_normal((rows, positions * types, in_dim), np.float32))
    w = jnp.asarray(0.1 * rng.standard_normal((types, parents, in_dim, out_dim), np.float32))
    guide, ds = jnp.asarray(0.3 * rng.standard_normal((2, rows, parents, out_dim), np.float32))
    inputs = Inputs(u, w, u[..., :1].repeat(parents, -1) if rng.integers(2) else None)
    problem = Problem(inputs.sizes, 3, has_logits=inputs.logits is not None)
    drawn = rng.choice([x for x in LAYOUTS.values() if not x.refusal(problem)])
    layout = layout or drawn
    passes = layout.make_passes(inputs._replace(leaky=bool(rng.integers(2))))
    uniform = passes.first_pass()
    sums, forward = passes.route_pass(guide)
    dguide, backward = passes.guide_grad(forward, guide, ds)
    later = [Iteration(guide, ds, forward, backward)] * int(rng.integers(1, 3))
    fixed = passes.grads_at_fixed_couplings(forward, guide, ds)
    squashed, pull_back = jax.vjp(layout.back_end.squash, sums)
    gradients = passes.input_grads(ds, later)
    halves = ()
    if layout.halves_cost:
        dots = passes.agreement(guide)
        halves = dots, passes.weighted_sum(dots), passes.from_pairs([dots, dots], [guide, ds])
    return jax.tree.leaves((uniform, dguide, squashed, pull_back(ds), gradients, fixed, halves))


def direct_convolution(rng):
    stride, kernel = int(rng.integers(1, 4)), rng.integers(1, 4, 2)
    channels, features = rng.integers(1, rng.choice([5, 80]), 2)
    x = rng.standard_normal((rng.integers(1, 4), *kernel + rng.integers(0, 20, 2), channels))
    w = rng.standard_normal((*kernel, channels, features))
    y, pull_back = jax.vjp(lambda x, w: direct.convolve(x, w, stride), *map(jnp.float32, (x, w)))
    return y, *pull_back(y)


def convolution(rng):
    stride = int(rng.integers(1, 4))
    kernel = rng.integers(1, 5 * stride + 1, 2)
    channels, features = rng.integers(1, 130, 2)
    x = rng.standard_normal((rng.integers(1, 4), *kernel + rng.integers(0, 16, 2), channels))
    w = rng.standard_normal((*kernel, channels, features))
    y, pull_back = jax.vjp(lambda x, w: toom_cook.convolve(x, w, stride), *map(jnp.float32, (x, w)))
    return y, *pull_back(y)


def winograd_convolution(rng):
    channels, features = rng.integers(1, rng.choice([20, 80]), 2)
    margins = [tuple(x) for x in rng.integers(0, 3, (2, 2)).tolist()]
    x = rng.standard_normal((rng.integers(1, 4), *rng.integers(3, 16, 2), channels))
    w = rng.standard_normal((3, 3, channels, features))
    y, pull_back = jax.vjp(lambda x, w: winograd.convolve(x, w, margins), *map(jnp.float32, (x, w)))
    return y, *pull_back(y)


def em(rng):
    rows, children, parents = (int(rng.integers(n)) + 1 for n in (40, 30, 20))
    shapes = [(children, 16, rows), (children, parents, 16), (children, 16)]
    votes = gaussians.Votes(*(jnp.float32(rng.standard_normal(shape)) for shape in shapes))
    weights = jnp.float32(rng.random((children, parents, rows)))
    centre, scales = (jnp.float32(x) for x in rng.standard_normal((2, parents, 16, rows)))

    def passes(votes, weights, centre, scales):
        moments = gaussians.on_cpu(gaussians.StoredGaussians.fit, votes, weights)
        distances = gaussians.on_cpu(gaussians.StoredGaussians.distances, votes, centre, scales)
        return *moments, distances

    results, pull_back = jax.vjp(passes, votes, weights, centre, scales)
    return jax.tree.leaves((results, pull_back((centre, scales, weights))))


def main():
    library, widths = native.library(), []
    for lanes in (4, 8, 16):
        library.caps_limit_lanes(lanes)
        if library.caps_lanes() == lanes:
            widths.append(lanes)
    counts = {routing: 40, direct_convolution: 8, convolution: 6, winograd_convolution: 6, em: 8}
    for case, count in counts.items():
        for seed in range(count):
            results = []
            for lanes in widths:
                library.caps_limit_lanes(lanes)
                results.append(jax.device_get(case(np.random.default_rng(seed))))
            for arrays in zip(*results, strict=True):
                assert all(relative_error(x, arrays[0]) < 1e-4 for x in arrays), (case, seed)
    for seed in range(6):
        on_gpu, on_cpu = (
            routing(np.random.default_rng(seed), x) for x in (EMULATED_GPU, LAYOUTS["cached"])
        )
        assert max(map(relative_error, on_gpu, on_cpu)) < 1e-4, seed
    print(f"The sanitizers found nothing, on vectors of {widths} and on the emulated GPU")


def overrun():
    """The result is one value too short for each row."""
    u, w, probes = jnp.ones((20, 3, 2)), jnp.ones((3, 4, 2, 8)), jnp.ones((0, 20, 4, 8))
    shapes, options = [(1, 20, 31), (0,)], {"leaky": False, "backward": False}
    jax.block_until_ready(native.call("caps_route_sums", shapes, u, w, probes, **options))


def gpu_overrun():
    """The kernel is told of one capsule more than there are."""
    constants = ("CAPSULES", 65), ("SIZE", 16), ("GRADIENT", 0)
    kernel = launch.Kernel("squash.cu", "squash", (2, 1), 2, constants)
    jax.block_until_ready(launch.launch(kernel, [(64, 16)], jnp.ones((64, 16))))


if __name__ == "__main__":
    folder, function = sys.argv[1:]
    native.library_name = lambda: "_cpu_sanitized"
    flags = "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    os.environ.pop("LD_PRELOAD")  # It is not for g++.
    emulator.install(pytest.MonkeyPatch(), folder, flags)
    {"main": main, "overrun": overrun, "gpu_overrun": gpu_overrun}[function]()
