"""Every C++ handler, at seeded random sizes and on each vector width. .ci/sanitize runs this.

Nothing is jitted, so each array is an allocation of its own, with guarded ends.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np

from caps_jax.kernels import cpu, direct, gaussians, native, toom_cook
from caps_jax.kernels.passes import Iteration
from tests.reference import relative_error
from tests.ways import LAYOUTS


def routing(rng):
    limits = [rng.choice([6, 40]), rng.choice([1, 5, 40]), rng.choice([2, 40]), 12, 36, 20]
    rows, positions, types, parents, in_dim, out_dim = (int(rng.integers(n)) + 1 for n in limits)
    rows = rng.choice([rows, rows, 32])
    u = jnp.asarray(rng.standard_normal((rows, positions * types, in_dim), np.float32))
    w = jnp.asarray(0.1 * rng.standard_normal((types, parents, in_dim, out_dim), np.float32))
    guide, ds = jnp.asarray(0.3 * rng.standard_normal((2, rows, parents, out_dim), np.float32))
    name = rng.choice([name for name in LAYOUTS if name != "few rows" or positions == 1])
    passes = LAYOUTS[name](u, w, bool(rng.integers(2)))
    if hasattr(passes, "logits") and rng.integers(2):
        passes = dataclasses.replace(passes, logits=u[..., :1].repeat(parents, -1))
    uniform, first = passes.first_pass()
    sums, forward = passes.route_pass(first, guide)
    dguide, backward = passes.guide_grad(first, forward, guide, ds)
    later = [Iteration(guide, ds, forward, backward)] * int(rng.integers(1, 3))
    fixed = passes.input_grads_at_fixed_couplings(first, forward, guide, ds)
    squashed, pull_back = jax.vjp(cpu.squash, sums)
    gradients = passes.input_grads(first, ds, later)
    return jax.tree.leaves((uniform, dguide, squashed, pull_back(ds), gradients, fixed))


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


def em(rng):
    rows, children, parents = (int(rng.integers(n)) + 1 for n in (40, 30, 20))
    shapes = [(children, 16, rows), (children, parents, 16), (children, 16)]
    votes = gaussians.Votes(*(jnp.float32(rng.standard_normal(shape)) for shape in shapes))
    weights = jnp.float32(rng.random((children, parents, rows)))
    centre, scales = (jnp.float32(x) for x in rng.standard_normal((2, parents, 16, rows)))

    def passes(votes, weights, centre, scales):
        kernel = gaussians.CpuGaussians(votes, None)
        return *kernel.fit(weights), kernel.distances(centre, scales)

    results, pull_back = jax.vjp(passes, votes, weights, centre, scales)
    return jax.tree.leaves((results, pull_back((centre, scales, weights))))


def main():
    library, widths = native.library(), []
    for lanes in (4, 8, 16):
        library.caps_limit_lanes(lanes)
        if library.caps_lanes() == lanes:
            widths.append(lanes)
    for case, count in [(routing, 40), (direct_convolution, 8), (convolution, 6), (em, 8)]:
        for seed in range(count):
            results = []
            for lanes in widths:
                library.caps_limit_lanes(lanes)
                results.append(jax.device_get(case(np.random.default_rng(seed))))
            for arrays in zip(*results, strict=True):
                assert all(relative_error(x, arrays[0]) < 1e-4 for x in arrays), (case, seed)
    print(f"The sanitizers found nothing, on vectors of {widths}")


def overrun():
    """The result is one value too short for each row."""
    u, w, probes = jnp.ones((20, 3, 2)), jnp.ones((3, 4, 2, 8)), jnp.ones((0, 20, 4, 8))
    shapes, options = [(1, 20, 31), (0,)], {"leaky": False, "backward": False}
    jax.block_until_ready(native.call("caps_route_sums", shapes, u, w, probes, **options))


if __name__ == "__main__":
    native.library_name = lambda: "_cpu_sanitized"
    overrun() if sys.argv[1:] == ["overrun"] else main()
