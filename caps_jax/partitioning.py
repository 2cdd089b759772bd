"""Keeps each example's work on its own device, under a `jit` whose batch is sharded."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from caps_jax import reverse_mode

Axes = Any  # As `in_axes` of `jax.vmap`: a prefix of a pytree, with an int or None for each leaf.


def on_local_batch(
    function: Callable[..., Any], batch_ndim: int, batched: Any, shared: Any, out_axes: Axes = 0
) -> Any:
    """`function(batched, shared)`, under `shard_map` if the arrays have explicit shardings.

    The arrays of `batched` start with the batch axes, and those of the result have them from
    `out_axes` on. Every other axis is made whole on each device.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((batched, shared))]
    sharded = [x for x in shardings if any(x.spec)]
    if not sharded:
        return function(batched, shared)
    mesh, specs = sharded[0].mesh, [x.spec for x in shardings[: len(jax.tree.leaves(batched))]]
    batch = next((spec[:batch_ndim] for spec in specs if any(spec[:batch_ndim])), ())
    in_specs = PartitionSpec(*batch), PartitionSpec()
    out_specs = jax.tree.map(lambda n: PartitionSpec(*[None] * n, *batch), out_axes)
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
    )
    places = tuple(NamedSharding(mesh, spec) for spec in in_specs)
    # Outside a jit, nothing but the arrays themselves knows the mesh's devices.
    return jax.jit(lambda *arrays: mapped(*jax.reshard(arrays, places)))(batched, shared)


def by_rows(
    function: Callable[..., Any], in_axes: Axes, out_axes: Axes, *args: Any, platform: str = "cpu"
) -> Any:
    """`function(*args)` for a kernel, which XLA cannot split over automatic mesh axes by itself.

    The axes say where each array has its rows. A result with None is a sum over the rows. It has
    no derivative, so it belongs inside the rules of a `custom_vjp`. `platform` is the kernel's:
    a program for other devices is left without any trace of this.
    """
    args, mesh = reverse_mode.operands(args), jax.sharding.get_abstract_mesh()
    here = jax.default_backend() == {"cuda": "gpu"}.get(platform, platform)
    if not here or jax.device_count() == 1 or (mesh.axis_names and not mesh.auto_axes):
        return function(*args)
    leaves, in_tree = jax.tree.flatten(args)
    function = jax.jit(function)  # custom_partitioning takes constants only inside a jit.
    results = jax.eval_shape(function, *args)
    ins, outs = _flat_axes(in_axes, args), _flat_axes(out_axes, results)
    out_shapes, out_tree = jax.tree.flatten(results)

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(in_tree, leaves)))

    def partition(mesh: Any, arg_shapes: Any, _: Any) -> tuple[Any, ...]:
        names = _row_axis_names(mesh, arg_shapes, ins)

        def local(*leaves: Array) -> list[Array]:
            pairs = zip(flat(*leaves), outs, strict=True)
            return [lax.psum(x, names) if axis is None and names else x for x, axis in pairs]

        def sharding(axis: int | None) -> NamedSharding:
            spec = () if axis is None else (*[None] * axis, names or None)
            return NamedSharding(mesh, PartitionSpec(*spec))

        return mesh, local, [*map(sharding, outs)], tuple(map(sharding, ins))

    partitioned: Any = custom_partitioning(flat)
    rule = f"{_factors('i', leaves, ins)} -> {_factors('o', out_shapes, outs)}"
    partitioned.def_partition(partition, sharding_rule=rule)
    return jax.tree.unflatten(out_tree, sequential_vmap(lambda *x: partitioned(*x))(*leaves))


def _flat_axes(axes: Axes, tree: Any) -> list[int | None]:
    def spread(axis: int | None, subtree: Any) -> None:
        flat.extend([axis] * len(jax.tree.leaves(subtree)))

    flat: list[int | None] = []
    jax.tree.map(spread, axes, tree, is_leaf=lambda x: x is None)
    return flat


def _row_axis_names(mesh: Any, arrays: Any, axes: list[int | None]) -> tuple[str, ...]:
    """The mesh axes that split the rows of the first array that has them split evenly."""
    for x, axis in zip(arrays, axes, strict=True):
        spec = getattr(x.sharding, "spec", ())
        if axis is not None and axis < len(spec) and spec[axis]:
            names = spec[axis] if isinstance(spec[axis], tuple) else (spec[axis],)
            if x.shape[axis] % math.prod(mesh.shape[name] for name in names) == 0:
                return names
    return ()


def _factors(prefix: str, arrays: Any, axes: list[int | None]) -> str:
    """One side of a sharding rule, in which the arrays have nothing in common but their rows."""
    return ", ".join(
        " ".join("rows" if k == axis else f"{prefix}{n}_{k}" for k in range(x.ndim))
        for n, (x, axis) in enumerate(zip(arrays, axes, strict=True))
    )
