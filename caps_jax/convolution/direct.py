"""The "cpu" back end's direct convolution: a contraction over overlapping windows of the input.

The result y and the gradients of x and w are the three partial derivatives of one trilinear form in
x, w and y. So a single bilinear primitive, which computes any one of the three from the other two,
gives derivatives in either mode and of any order. Its parameter `roles` names the two operands and
then the result, as in "xwy".
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from caps_jax.convolution.on_xla import by_lax
from caps_jax.jax_utils import call_sharded, vary_like
from caps_jax.kernels.contraction import contract, strides_of


class _Window(NamedTuple):
    """The sizes that cannot always be inferred from two of x, w and y."""

    image: tuple[int, ...]  # H, W
    kernel: tuple[int, ...]  # KH, KW
    stride: int


def convolve(x: Array, w: Array, stride: int) -> Array:
    """Convolves float32 `x [B, H, W, C]` with `w [KH, KW, C, F]`, without padding."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return by_lax(x, w, stride)
    window = _Window(x.shape[1:3], w.shape[:2], stride)
    return _bind(vary_like(x, w), vary_like(w, x), "xwy", window)


def _shapes(a: Any, b: Any, roles: str, window: _Window) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of x, w and y, by name."""
    given = {roles[0]: a.shape, roles[1]: b.shape}
    rows = given["x"][0] if "x" in given else given["y"][0]
    channels = given["x"][3] if "x" in given else given["w"][2]
    features = given["y"][3] if "y" in given else given["w"][3]
    grid = [(n - k) // window.stride + 1 for n, k in zip(window.image, window.kernel, strict=True)]
    return {
        "x": (rows, *window.image, channels),
        "w": (*window.kernel, channels, features),
        "y": (rows, *grid, features),
    }


def _contract(a: Array, b: Array, roles: str, window: _Window) -> Array:
    """Runs the kernel. The axes are b, h, w for an output, r, s for a tap, c, f for channels."""
    given, shapes = {roles[0]: a, roles[1]: b}, _shapes(a, b, roles, window)
    sizes = dict(zip("bhwfrscf", shapes["y"] + shapes["w"], strict=True))
    x, y = strides_of("brsc", shapes["x"]), strides_of("bhwf", shapes["y"])
    x |= {"h": window.stride * x["r"], "w": window.stride * x["s"]}
    w = strides_of("rscf", shapes["w"])
    if roles[2] == "y":
        return contract([given["x"], given["w"]], sizes, [x, w, y], shapes["y"])
    if roles[2] == "w":
        return contract([given["x"], given["y"]], sizes, [x, y, w], shapes["w"])
    transposed = given["w"].transpose(3, 0, 1, 2)
    strides = [y, strides_of("frsc", transposed.shape), x]
    return contract([given["y"], transposed], sizes, strides, shapes["x"], batch="b")


def _bind(a: Array, b: Array, roles: str, window: _Window) -> Array:
    """Binds the primitive. The kernel is traced now, so JAX sees its sharding before lowering."""
    *in_axes, out_axis = (None if role == "w" else 0 for role in roles)
    local = functools.partial(_contract, roles=roles, window=window)
    program = jax.make_jaxpr(functools.partial(call_sharded, local, tuple(in_axes), out_axis))(a, b)
    return _conv_p.bind(a, b, roles=roles, window=window, program=program)


def _on_xla(a: Array, b: Array, *, roles: str, window: _Window) -> Array:
    given = {roles[0]: a, roles[1]: b}
    if roles[2] == "y":
        return by_lax(given["x"], given["w"], window.stride)

    def linear(missing: Array) -> Array:
        arrays = given | {roles[2]: missing}
        return by_lax(arrays["x"], arrays["w"], window.stride)

    result = jax.ShapeDtypeStruct(_shapes(a, b, roles, window)[roles[2]], a.dtype)
    return jax.linear_transpose(linear, result)(given["y"])[0]


def _lower(ctx: Any, a: Any, b: Any, *, program: Any, **params: Any) -> Any:
    """Lowers to the kernel, or to XLA's convolution for export, which cannot call the kernel."""
    if ctx.module_context.lowering_parameters.for_export:
        function = functools.partial(_on_xla, **params)
    else:
        function = functools.partial(_run, program=program)
    return mlir.lower_fun(function, multiple_results=False)(ctx, a, b)


def _run(a: Array, b: Array, *, program: Any, **_: Any) -> Array:
    return jaxpr_as_fun(program)(a, b)[0]


def _transpose(
    operand: int, cotangent: Array, a: Any, b: Any, *, roles: str, window: _Window, program: Any
) -> Array:
    swapped = roles[2] + roles[1 - operand] + roles[operand]
    return _bind(cotangent, (b, a)[operand], swapped, window)


def _batch(
    args: tuple[Array, ...], axes: tuple[int | None, ...], **params: Any
) -> tuple[Array, int]:
    pairs = list(zip(args, axes, strict=True))

    def apply_at(n: Array) -> Array:
        slices = (
            x if axis is None else lax.dynamic_index_in_dim(x, n, axis, False) for x, axis in pairs
        )
        return _conv_p.bind(*slices, **params)

    return lax.map(apply_at, jnp.arange(next(x.shape[n] for x, n in pairs if n is not None))), 0


_conv_p = Primitive("caps_jax_convolution")
_conv_p.def_impl(_run)
_conv_p.def_abstract_eval(lambda a, b, program, **_: a.update(shape=program.out_avals[0].shape))
ad.defbilinear(_conv_p, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_conv_p] = _batch
mlir.register_lowering(_conv_p, _lower)
