"""Gives a convolution's kernels derivatives in either mode and of any order.

The result y and the gradients of x and w are the three partial derivatives of one trilinear form in
x, w and y. So a single bilinear primitive, which computes any one of the three from the other two,
is its own derivative. Its parameter `roles` names the operands and then the result, as in "xwy".
The form is sum(y * convolution(x, w)). So as an operand "y" is the result's gradient, and as a
result "x" or "w" is that array's gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from caps_jax.convolution.on_xla import Margins, by_lax, zero_pad
from caps_jax.jax_utils import call_sharded, vary_like


class Window(NamedTuple):
    """The sizes that cannot always be inferred from two of x, w and y."""

    image: tuple[int, ...]  # H, W
    kernel: tuple[int, ...]  # KH, KW
    stride: int
    margins: Margins

    @property
    def grid(self) -> list[int]:
        """The height and width of y."""
        axes = zip(self.image, self.margins, self.kernel, strict=True)
        return [(side + sum(margins) - taps) // self.stride + 1 for side, margins, taps in axes]

    def shapes(self, given: dict[str, Array]) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of x, w and y, given two of those arrays."""
        rows = given["x"].shape[0] if "x" in given else given["y"].shape[0]
        channels = given["x"].shape[3] if "x" in given else given["w"].shape[2]
        features = given["y"].shape[3] if "y" in given else given["w"].shape[3]
        return {
            "x": (rows, *self.image, channels),
            "w": (*self.kernel, channels, features),
            "y": (rows, *self.grid, features),
        }


# Takes two of the arrays "x", "w" and "y" by name, and returns the third.
Product = Callable[[dict[str, Array], Window], Array]


def convolve(product: Product, x: Array, w: Array, stride: int, margins: Margins) -> Array:
    """Convolves float32 `x [B, H, W, C]`, padded with zeros, with `w [KH, KW, C, F]`."""
    window = Window(x.shape[1:3], w.shape[:2], stride, tuple(margins))
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return _on_xla({"x": x, "w": w}, window)
    return _bind(vary_like(x, w), vary_like(w, x), "xwy", window, product)


def _by_role(a: Array, b: Array, *, roles: str, window: Window, product: Product) -> Array:
    return product({roles[0]: a, roles[1]: b}, window)


def _bind(a: Array, b: Array, roles: str, window: Window, product: Product) -> Array:
    """Binds the primitive. The kernel is traced now, so JAX sees its sharding before lowering."""
    *in_axes, out_axis = (None if role == "w" else 0 for role in roles)
    local = functools.partial(_by_role, roles=roles, window=window, product=product)
    program = jax.make_jaxpr(functools.partial(call_sharded, local, tuple(in_axes), out_axis))(a, b)
    return _conv_p.bind(a, b, roles=roles, window=window, product=product, program=program)


def _on_xla(given: dict[str, Array], window: Window) -> Array:
    def forward(x: Array, w: Array) -> Array:
        return by_lax(zero_pad(x, window.margins), w, window.stride)

    if "y" not in given:
        return forward(given["x"], given["w"])
    wanted = "w" if "x" in given else "x"

    def linear(missing: Array) -> Array:
        arrays = given | {wanted: missing}
        return forward(arrays["x"], arrays["w"])

    result = jax.ShapeDtypeStruct(window.shapes(given)[wanted], given["y"].dtype)
    return jax.linear_transpose(linear, result)(given["y"])[0]


def _lower(ctx: Any, a: Any, b: Any, *, roles: str, window: Window, program: Any, **_: Any) -> Any:
    """Lowers to the kernel, or to XLA's convolution for export, which cannot call the kernel."""
    if ctx.module_context.lowering_parameters.for_export:
        function = functools.partial(_by_role, roles=roles, window=window, product=_on_xla)
    else:
        function = functools.partial(_run, program=program)
    return mlir.lower_fun(function, multiple_results=False)(ctx, a, b)


def _run(a: Array, b: Array, *, program: Any, **_: Any) -> Array:
    return jaxpr_as_fun(program)(a, b)[0]


def _transpose(
    operand: int, cotangent: Array, a: Any, b: Any, *, roles: str, **params: Any
) -> Array:
    """Returns an operand's gradient, for which that operand and the result swap their roles."""
    other = 1 - operand
    swapped = roles[2] + roles[other] + roles[operand]
    return _bind(cotangent, (a, b)[other], swapped, params["window"], params["product"])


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
