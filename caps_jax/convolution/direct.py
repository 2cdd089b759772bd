"""The "cpu" back end's direct convolution: a contraction over overlapping windows of the input."""

from jax import Array

from caps_jax.convolution import trilinear
from caps_jax.convolution.on_xla import NO_MARGINS
from caps_jax.kernels.contraction import contract, strides_of


def convolve(x: Array, w: Array, stride: int) -> Array:
    """Convolves float32 `x [B, H, W, C]` with `w [KH, KW, C, F]`, without padding."""
    return trilinear.convolve(_product, x, w, stride, NO_MARGINS)


def _product(given: dict[str, Array], window: trilinear.Window) -> Array:
    """The axes are b, h, w for an output, r, s for a tap, and c, f for the channels."""
    shapes = window.shapes(given)
    sizes = dict(zip("bhwfrscf", shapes["y"] + shapes["w"], strict=True))
    x, y = strides_of("brsc", shapes["x"]), strides_of("bhwf", shapes["y"])
    x |= {"h": window.stride * x["r"], "w": window.stride * x["s"]}
    w = strides_of("rscf", shapes["w"])
    if "y" not in given:
        return contract([given["x"], given["w"]], sizes, [x, w, y], shapes["y"])
    if "w" not in given:
        return contract([given["x"], given["y"]], sizes, [x, y, w], shapes["w"])
    transposed = given["w"].transpose(3, 0, 1, 2)
    strides = [y, strides_of("frsc", transposed.shape), x]
    return contract([given["y"], transposed], sizes, strides, shapes["x"], batch="b")
