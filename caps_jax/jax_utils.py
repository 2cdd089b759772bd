"""JAX helpers that are not specific to capsules: sharding, loops and safe maxima."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

Axes = Any  # As `in_axes` of `jax.vmap`: a prefix of a pytree, with an int or None for each leaf.

MAX_UNROLLED = 4  # Longer loops compile slowly if they are unrolled.


def on_local_batch(
    function: Callable[..., Any], batch_ndim: int, batched: Any, shared: Any, out_axes: Axes = 0
) -> Any:
    """Calls `function(batched, shared)`, under `shard_map` if any array is explicitly sharded.

    The arrays in `batched` start with `batch_ndim` batch axes. In the results, the batch axes start
    at `out_axes`. Only batch axes stay sharded: all other axes are gathered on each device.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((batched, shared))]
    sharded = [x for x in shardings if any(x.spec)]
    if not sharded:
        return function(batched, shared)
    mesh, specs = sharded[0].mesh, [x.spec for x in shardings[: len(jax.tree.leaves(batched))]]
    batch = next((spec[:batch_ndim] for spec in specs if any(spec[:batch_ndim])), ())
    in_specs = PartitionSpec(*batch), PartitionSpec()
    out_specs = jax.tree.map(lambda n: PartitionSpec(*[None] * n, *batch), out_axes)
    on_mesh = functools.partial(jax.shard_map, mesh=mesh, axis_names=set(mesh.explicit_axes))
    mapped = on_mesh(function, in_specs=in_specs, out_specs=out_specs)
    in_shardings = tuple(NamedSharding(mesh, spec) for spec in in_specs)
    # Outside a jit, nothing but the arrays themselves knows the mesh's devices.
    return jax.jit(lambda *arrays: mapped(*jax.reshard(arrays, in_shardings)))(batched, shared)


def call_sharded(
    function: Callable[..., Any], in_axes: Axes, out_axes: Axes, *args: Any, platform: str = "cpu"
) -> Any:
    """Calls `function(*args)`, and tells XLA how to shard the call over automatic mesh axes.

    XLA cannot partition a custom kernel by itself. `in_axes` and `out_axes` give each array's batch
    axis. An argument with None is replicated, and a result with None is a sum over the batch. If
    JAX's default back end is not the kernel's `platform`, no partitioning is added.

    The call is not differentiable, so use it inside the rules of a `custom_vjp`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    on_platform = jax.default_backend() == {"cuda": "gpu"}.get(platform, platform)
    if not on_platform or jax.device_count() == 1 or (mesh.axis_names and not mesh.auto_axes):
        return function(*args)
    leaves, in_tree = jax.tree.flatten(args)
    function = jax.jit(function)  # custom_partitioning takes constants only inside a jit.
    results = jax.eval_shape(function, *args)
    ins, outs = _flat_axes(in_axes, args), _flat_axes(out_axes, results)
    out_shapes, out_tree = jax.tree.flatten(results)

    def flat_function(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(in_tree, leaves)))

    def partition(mesh: Any, arg_shapes: Any, _: Any) -> tuple[Any, ...]:
        names = _batch_mesh_axes(mesh, arg_shapes, ins)

        def local(*leaves: Array) -> list[Array]:
            pairs = zip(flat_function(*leaves), outs, strict=True)
            return [lax.psum(x, names) if axis is None and names else x for x, axis in pairs]

        def sharding(axis: int | None) -> NamedSharding:
            spec = () if axis is None else (*[None] * axis, names or None)
            return NamedSharding(mesh, PartitionSpec(*spec))

        return mesh, local, [*map(sharding, outs)], tuple(map(sharding, ins))

    partitioned: Any = custom_partitioning(flat_function)
    rule = f"{_rule_side('i', leaves, ins)} -> {_rule_side('o', out_shapes, outs)}"
    partitioned.def_partition(partition, sharding_rule=rule)
    return jax.tree.unflatten(out_tree, sequential_vmap(lambda *x: partitioned(*x))(*leaves))


def _flat_axes(axes: Axes, tree: Any) -> list[int | None]:
    structure: Any = jax.tree.structure(tree)
    return structure.flatten_up_to(jax.tree.broadcast(axes, tree, is_leaf=lambda x: x is None))


def _batch_mesh_axes(mesh: Any, arrays: Any, axes: list[int | None]) -> tuple[str, ...]:
    """Returns the mesh axes that shard the batch, from the first array that is sharded evenly."""
    for x, axis in zip(arrays, axes, strict=True):
        spec = getattr(x.sharding, "spec", ())
        if axis is not None and axis < len(spec) and spec[axis]:
            names = spec[axis] if isinstance(spec[axis], tuple) else (spec[axis],)
            if x.shape[axis] % math.prod(mesh.shape[name] for name in names) == 0:
                return names
    return ()


def _rule_side(prefix: str, arrays: Any, axes: list[int | None]) -> str:
    """Returns one side of a sharding rule in which the arrays share only their batch axis."""
    return ", ".join(
        " ".join("rows" if k == axis else f"{prefix}{n}_{k}" for k in range(x.ndim))
        for n, (x, axis) in enumerate(zip(arrays, axes, strict=True))
    )


def vary_like(x: Array, *others: Array) -> Array:
    """Marks `x` as varying over each `shard_map` axis that one of `others` varies over.

    A loop's initial carry needs the mark to keep its type. An input of a `custom_vjp` needs it too,
    because the mark's gradient sums a replicated weight's gradient over the devices.
    """
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def vary_alike(*trees: Any) -> tuple[Any, ...]:
    """Marks every array in the trees as varying over each axis that any of them varies over."""
    arrays = jax.tree.leaves(trees)
    return jax.tree.map(lambda x: vary_like(x, *arrays), trees)


def varying_axes(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def safe_max(x: Array, axis: int) -> Array:
    """Returns the maximum over an axis, which is kept, with a gradient that is always finite.

    The gradient of `max` looks for the input that equals the result. If XLA computes the input
    twice and rounds it differently, there is none, and the gradient is 0 / 0.
    """
    indices = lax.broadcasted_iota(int, x.shape, axis)
    return jnp.where(indices == x.argmax(axis, keepdims=True), x, 0).sum(axis, keepdims=True)


def max_pool(x: Array) -> Array:
    """Applies 2x2 max pooling to `[B, H, W, C]`. An odd last row or column is pooled by itself."""
    for axis in (1, 2):
        if x.shape[axis] % 2:
            x = jnp.concatenate([x, lax.slice_in_dim(x, -1, None, 1, axis)], axis)
        even, odd = (lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1))
        x = jnp.where(even < odd, odd, even)
    return x


def repeat(step: Callable[[Any, Any], Any], count: int, state: Any) -> Any:
    """Applies `step(t, state)` for t below `count`, in a way that compiles quickly for any count.

    A few steps are unrolled, which runs fastest. More are a loop, whose gradient computes each step
    again, or else it would save that step's votes.
    """
    unrolled = count if count <= MAX_UNROLLED else 1
    for t in range(unrolled):
        state = step(t, state)
    if unrolled == count:
        return state
    # Without jit, `jax.checkpoint` alone would keep the steps' values from the caller.
    step = step if jax.config.values["jax_disable_jit"] else jax.checkpoint(step)
    return lax.fori_loop(unrolled, count, step, state)
