"""The plan for an NVIDIA GPU, through Pallas's Triton back end. BUILD_NOTES.md says why Triton."""

import importlib
import math

import jax

from caps_jax.kernels.forms import Sizes
from caps_jax.kernels.pallas.plan import Plan, Work, even_block

_TRITON = "jax.experimental.pallas.triton"
_LEAST_CAPABILITY = 8  # Ampere
_SMALLEST_PRODUCT = 16  # Of each side. Every size must also be a power of two.
_VOTES_IN_TILE = 256  # for each example: 32 registers a thread, with 16 examples and 4 warps
_WEIGHTS_IN_TILE = 8192  # They pass through shared memory.
_PROGRAMS = 512  # About four for each multiprocessor of an H100.


def missing() -> str | None:
    try:
        importlib.import_module(_TRITON)
    except ImportError:
        return 'this JAX has no Triton back end for Pallas: use "xla", or install jax 0.12.1'
    if jax.default_backend() == "gpu":
        device = jax.local_devices()[0]
        major = device.compute_capability.partition(".")[0]  # An AMD GPU has a name there.
        if not major.isdecimal() or int(major) < _LEAST_CAPABILITY:
            return (
                f"Triton needs an NVIDIA GPU of compute capability {_LEAST_CAPABILITY}.0 or more, "
                f'and a {device.device_kind} has {device.compute_capability}: use "xla"'
            )
    return None


def refusal(sizes: Sizes) -> str | None:
    """Why the kernel cannot take these sizes, or None if it can."""
    padded = (max(_SMALLEST_PRODUCT, _power_of_two(n)) for n in (sizes.in_dim, sizes.out_dim))
    if math.prod(padded) <= _WEIGHTS_IN_TILE:
        return None
    return (
        f"matrices of {sizes.in_dim}x{sizes.out_dim} pad to over {_WEIGHTS_IN_TILE:,} values, "
        'which is its limit; use "xla"'
    )


def plan(sizes: Sizes) -> Plan:
    """Programs run in any order, so each loops over its own share of the work."""
    if reason := refusal(sizes):
        raise ValueError(f'implementation "gpu" cannot run: {reason}')
    in_dim = max(_SMALLEST_PRODUCT, _power_of_two(sizes.in_dim))
    out_dim, lanes = _power_of_two(sizes.out_dim), _SMALLEST_PRODUCT
    widest = min(_VOTES_IN_TILE, _WEIGHTS_IN_TILE // in_dim)
    width = max(min(_power_of_two(sizes.parents) * out_dim, widest), out_dim, _SMALLEST_PRODUCT)
    row_blocks = math.ceil(sizes.rows / lanes)

    children = math.ceil(sizes.positions * sizes.types * row_blocks / _PROGRAMS)
    positions = even_block(sizes.positions, children)
    sums_block = Work(1, positions, even_block(sizes.types, children // positions))
    # A program keeps one type's dw in registers, over as many of its uses as it can.
    rows = even_block(row_blocks, children // positions)

    options = importlib.import_module(_TRITON).CompilerParams
    return Plan(
        lanes=lanes,
        in_dim=in_dim,
        out_dim=out_dim,
        tile=width // out_dim,
        sums_block=sums_block,
        gradients_block=Work(rows, positions, 1),
        sequential=False,
        sums_options=options(num_warps=4, num_stages=1),
        gradients_options=options(num_warps=8, num_stages=1),
    )


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
