"""The plan for a TPU, whose registers hold 8 x 128 values: 8 parents for 128 examples."""

from jax.experimental.pallas import tpu

from caps_jax.kernels.forms import Sizes, round_up
from caps_jax.kernels.pallas.launch import Plan, Work, even_block

_SUBLANES, _LANES = 8, 128
_VALUES_IN_BLOCK = 2**18  # 1 MiB each of u, w, du and dw, twice over, in a v4's 16 MiB of VMEM


def plan(sizes: Sizes) -> Plan:
    """Returns the plan. The grid runs in order, and loads the next block into VMEM meanwhile."""
    in_dim, tile = round_up(sizes.in_dim, _SUBLANES), round_up(sizes.parents, _SUBLANES)
    children = _VALUES_IN_BLOCK // (in_dim * _LANES)
    matrices = _VALUES_IN_BLOCK // (in_dim * round_up(sizes.out_dim * tile, _LANES))
    positions = even_block(sizes.positions, children)
    block = Work(1, positions, even_block(sizes.types, min(matrices, children // positions)))
    # A v4's two cores share out the first axis of the grid.
    options = tpu.CompilerParams(dimension_semantics=(tpu.PARALLEL, tpu.ARBITRARY, tpu.ARBITRARY))
    return Plan(
        lanes=_LANES,
        in_dim=in_dim,
        out_dim=sizes.out_dim,
        tile=tile,
        sums_block=block,
        gradients_block=block,
        sequential=True,
        sums_options=options,
        gradients_options=options,
    )
