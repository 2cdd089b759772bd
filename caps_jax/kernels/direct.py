"""The "cpu" back end's direct convolution: a contraction over overlapping windows of the input.

The result y, and the gradients of x and w, are the derivatives of one sum of products of the three.
So a single bilinear primitive gives derivatives in either mode and of any order.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from caps_jax.jax_utils import by_rows, vary_like
from caps_jax.kernels.contraction import contract, strides_of


class _Window(NamedTuple):
    """The sizes that two of the three arrays leave open."""

    image: tuple[int, ...]  # H, W
    kernel: tuple[int, ...]  # KH, KW
    stride: int


def convolve(x: Array, w: Array, stride: int) -> Array:
    """The unpadded convolution of float32 `x [B, H, W, C]` with `w [KH, KW, C, F]`."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return stock(x, w, stride)
    window = _Window(x.shape[1:3], w.shape[:2], stride)
    return _bind(vary_like(x, w), vary_like(w, x), "xwy", window)


def stock(x: Array, w: Array, stride: int, precision: Any = None) -> Array:
    """The same convolution, by XLA."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), "VALID", dimension_numbers=layout, precision=precision
    )


def _shapes(a: Any, b: Any, roles: str, window: _Window) -> dict[str, tuple[int, ...]]:
    """Of x, w and y. `roles` names `a`, `b` and the result."""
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
    """The axes are b, h, w for a place of y; r, s for a tap; and c, f for the channels."""
    given, shapes = {roles[0]: a, roles[1]: b}, _shapes(a, b, roles, window)
    sizes = dict(zip("bhwfrscf", shapes["y"] + shapes["w"], strict=True))
    x, y = strides_of("brsc", shapes["x"]), strides_of("bhwf", shapes["y"])
    x |= {"h": window.stride * x["r"], "w": window.stride * x["s"]}
    w = strides_of("rscf", shapes["w"])
    if roles[2] == "y":
        return contract([given["x"], given["w"]], sizes, [x, w, y], shapes["y"])
    if roles[2] == "w":
        return contract([given["x"], given["y"]], sizes, [x, y, w], shapes["w"])
    turned = given["w"].transpose(3, 0, 1, 2)
    strides = [y, strides_of("frsc", turned.shape), x]
    return contract([given["y"], turned], sizes, strides, shapes["x"], batch="b")


def _bind(a: Array, b: Array, roles: str, window: _Window) -> Array:
    """The kernel's program is traced now, so that JAX sees any partitioning before it lowers."""
    *in_axes, out_axis = (None if role == "w" else 0 for role in roles)
    local = functools.partial(_contract, roles=roles, window=window)
    program = jax.make_jaxpr(functools.partial(by_rows, local, tuple(in_axes), out_axis))(a, b)
    return _product.bind(a, b, roles=roles, window=window, program=program)


def _on_xla(a: Array, b: Array, *, roles: str, window: _Window) -> Array:
    given = {roles[0]: a, roles[1]: b}
    if roles[2] == "y":
        return stock(given["x"], given["w"], window.stride)

    def linear(missing: Array) -> Array:
        arrays = given | {roles[2]: missing}
        return stock(arrays["x"], arrays["w"], window.stride)

    result = jax.ShapeDtypeStruct(_shapes(a, b, roles, window)[roles[2]], a.dtype)
    return jax.linear_transpose(linear, result)(given["y"])[0]


def _lower(ctx: Any, a: Any, b: Any, *, program: Any, **params: Any) -> Any:
    """An exported program cannot call the kernel."""
    exported = ctx.module_context.lowering_parameters.for_export
    function = (
        functools.partial(_on_xla, **params)
        if exported
        else functools.partial(_run, program=program)
    )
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
    pairs = [*zip(args, axes, strict=True)]

    def one(n: Array) -> Array:
        taken = (
            x if axis is None else lax.dynamic_index_in_dim(x, n, axis, False) for x, axis in pairs
        )
        return _product.bind(*taken, **params)

    return lax.map(one, jnp.arange(next(x.shape[n] for x, n in pairs if n is not None))), 0


_product = Primitive("caps_jax_convolution")
_product.def_impl(_run)
_product.def_abstract_eval(lambda a, b, program, **_: a.update(shape=program.out_avals[0].shape))
ad.defbilinear(_product, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_product] = _batch
mlir.register_lowering(_product, _lower)
