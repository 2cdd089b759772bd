"""JAX helpers that know nothing of capsules: sharding, derivatives and safe maxima."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

Axes = Any  # As `in_axes` of `jax.vmap`: a prefix of a pytree, with an int or None for each leaf.
Function = Callable[[Any, Array], tuple[Array, Any]]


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
    args, mesh = mark_kernel_operands(args), jax.sharding.get_abstract_mesh()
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


def vary_like(x: Array, *others: Array) -> Array:
    """Marks `x` as differing between devices wherever one of the others does. It costs nothing.

    A loop's carry needs this to keep its type. So does an input of a `custom_vjp`: the mark's own
    gradient is the sum over devices that a replicated weight must get.
    """
    missing = frozenset().union(*map(_axes, others)) - _axes(x)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _axes(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def recomputed(function: Function) -> Function:
    """`function(state, x)`, whose gradient keeps only the arguments. It has no forward mode."""

    def backward(saved: tuple[Any, Array], cotangents: tuple[Array, Any]) -> Any:
        state, x = saved
        # XLA keeps a product with 0. So it sees another input, which is not known before now.
        late = x + (0 * cotangents[0]).sum().astype(x.dtype)
        return jax.vjp(function, state, late)[1](cotangents)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return wrapped


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "caps_jax's kernels give only first-order reverse-mode gradients: for jvp, jacfwd, hessian "
        'or a gradient of a gradient, pass implementation="xla"'
    )


def _identity(name: str, jvp: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"caps_jax_{name}")
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(lambda x: x)
    mlir.register_lowering(primitive, lambda _, x: [x])
    batching.defvectorized(primitive)
    ad.defjvp(primitive, jvp)
    return primitive


# Reverse mode transposes a tangent, and forward mode computes it.
_tangent = Primitive("caps_jax_tangent")
_tangent.def_abstract_eval(lambda x: x)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = _refuse
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])

_input = _identity("input", lambda tangent, _: _tangent.bind(tangent))
_operand = _identity("operand", _refuse)


def mark_custom_vjp_inputs(tree: Any) -> Any:
    """Marks the arguments of a `custom_vjp`, which has no forward mode."""
    return jax.tree.map(_input.bind, tree)


def mark_kernel_operands(tree: Any) -> Any:
    """Marks the arguments of a kernel within its rules, which have no derivative."""
    return jax.tree.map(_operand.bind, tree)


def safe_max(x: Array, axis: int) -> Array:
    """Returns the maximum over an axis, which is kept, with a gradient that is always finite.

    The gradient of `max` looks for the input that equals the result. If XLA computes the input
    twice and rounds it differently, there is none, and the gradient is 0 / 0.
    """
    places = lax.broadcasted_iota(int, x.shape, axis)
    return jnp.where(places == x.argmax(axis, keepdims=True), x, 0).sum(axis, keepdims=True)


def max_pool(x: Array) -> Array:
    """2x2, of `[B, H, W, C]`. An odd side keeps its last row or column."""
    for axis in (1, 2):
        if x.shape[axis] % 2:
            x = jnp.concatenate([x, lax.slice_in_dim(x, -1, None, 1, axis)], axis)
        even, odd = (lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1))
        x = jnp.where(even < odd, odd, even)
    return x
