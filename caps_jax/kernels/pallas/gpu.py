"""The plan for an NVIDIA GPU, through Pallas's Triton back end. BUILD_NOTES.md says why Triton."""

import importlib
import math

import jax
from jax.experimental.pallas import next_power_of_2

from caps_jax.kernels.forms import Sizes
from caps_jax.kernels.pallas.launch import Plan, Work, even_block

_TRITON = "jax.experimental.pallas.triton"
_MIN_CAPABILITY = 8  # Ampere
_MIN_DOT_SIZE = 16  # Each side of a matrix product must be a power of two of at least this.
_VOTES_IN_TILE = 256  # for each example: 32 registers a thread, with 16 examples and 4 warps
_WEIGHTS_IN_TILE = 8192  # A tile's weights must fit in shared memory.
_PROGRAMS = 512  # About four for each multiprocessor of an H100.


def load_error() -> str | None:
    """Returns why this machine cannot use the kernel and how to fix that, or None if it can."""
    try:
        importlib.import_module(_TRITON)
    except ImportError:
        return 'this JAX has no Triton back end for Pallas: use "xla", or install jax 0.12.1'
    if jax.default_backend() == "gpu":
        device = jax.local_devices()[0]
        major = device.compute_capability.partition(".")[0]  # An AMD GPU gives a name instead.
        if not major.isdecimal() or int(major) < _MIN_CAPABILITY:
            return (
                f"Triton needs an NVIDIA GPU of compute capability {_MIN_CAPABILITY}.0 or more, "
                f'and a {device.device_kind} has {device.compute_capability}: use "xla"'
            )
    return None


def size_error(sizes: Sizes) -> str | None:
    """Returns why the kernel cannot take these sizes, or None if it can."""
    padded = (max(_MIN_DOT_SIZE, next_power_of_2(n)) for n in (sizes.in_dim, sizes.out_dim))
    if math.prod(padded) <= _WEIGHTS_IN_TILE:
        return None
    return (
        f"matrices of {sizes.in_dim}x{sizes.out_dim} pad to over {_WEIGHTS_IN_TILE:,} values, "
        'the limit of the kernel: use "xla"'
    )


def plan(sizes: Sizes) -> Plan:
    """Returns the plan. Triton's programs run in any order, so each writes its own result."""
    if reason := size_error(sizes):
        raise ValueError(f'implementation "gpu" cannot run: {reason}')
    in_dim = max(_MIN_DOT_SIZE, next_power_of_2(sizes.in_dim))
    out_dim, lanes = next_power_of_2(sizes.out_dim), _MIN_DOT_SIZE
    widest = min(_VOTES_IN_TILE, _WEIGHTS_IN_TILE // in_dim)
    width = max(min(next_power_of_2(sizes.parents) * out_dim, widest), out_dim, _MIN_DOT_SIZE)
    row_blocks = math.ceil(sizes.rows / lanes)

    children = math.ceil(sizes.positions * sizes.types * row_blocks / _PROGRAMS)
    positions = even_block(sizes.positions, children)
    sums_block = Work(1, positions, even_block(sizes.types, children // positions))
    # A program accumulates one type's dw in registers, over as many children as possible.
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
