"""The network of Hinton, Sabour and Frosst (2018), "Matrix Capsules with EM Routing"."""

import math
from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax import Array

from caps_jax.layers.conv import Conv
from caps_jax.layers.matrix import Capsules, ClassMatrixCaps, ConvMatrixCaps, PrimaryMatrixCaps
from caps_jax.models.classifier import CapsNetOutput, Classifier, RoutingTrace, pad_to_side
from caps_jax.models.network import ParamPath
from caps_jax.support.console import format_shape

_FIRST_KERNEL_SIZE = 5
_MAX_GRID, _MIN_GRID = 16, 7


class MatrixCapsNet(Classifier):
    """A 5x5 convolution, primary capsules, two convolutional capsule layers, and class capsules.

    The sizes default to the paper's small variant. The full one has A = B = C = D = 32. Above
    32x32, the first convolution's stride and size grow to keep the map within 16x16. Small images
    are padded.

    Args:
        conv_features: The first convolution's channels, the paper's A.
        primary_types: The number of primary capsules at each position, B.
        hidden_types: The number of capsules at each position of the next two layers, C and D.
        routing_iters: As in `em_routing`, for all three routed layers.
        **options: standardize, multi_label, implementation, dtype, param_dtype and precision.

    The options and the other arguments are as in `CapsNet`.

    Example:
        >>> import jax.numpy as jnp
        >>> model = MatrixCapsNet((28, 28, 1), 10, rngs=nnx.Rngs(0))
        >>> nnx.eval_shape(lambda model: model(jnp.ones((2, 28, 28, 1))), model).capsules.shape
        (2, 10, 16)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        conv_features: int = 64,
        primary_types: int = 8,
        hidden_types: int = 16,
        routing_iters: int = 3,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        stride = max(2, math.ceil(max(image_shape[:2]) / _MAX_GRID))
        size = max(_FIRST_KERNEL_SIZE, stride)
        self.min_side = size + (_MIN_GRID - 1) * stride
        grid = [(max(side, self.min_side) - size) // stride + 1 for side in image_shape[:2]]
        self.grids = tuple(grid), tuple((side - 3) // 2 - 1 for side in grid)
        common = self._layer_options(rngs)
        # Pixels in 0..1 then give poses with a spread of about 1.
        init = nnx.initializers.variance_scaling(16, "fan_in", "truncated_normal")
        self.conv = Conv(
            image_shape[2],
            conv_features,
            kernel_size=size,
            stride=stride,
            kernel_init=init,
            **common,
        )
        self.primary = PrimaryMatrixCaps(conv_features, primary_types, **self._flax_options(rngs))
        common |= {"iters": routing_iters}
        self.first = ConvMatrixCaps(primary_types, hidden_types, 2, **common)
        self.second = ConvMatrixCaps(hidden_types, hidden_types, 1, **common)
        self.classes = ClassMatrixCaps(self.grids[1], hidden_types, num_classes, **common)

    def _features(self, x: Array) -> Array:
        return nnx.relu(self.conv(pad_to_side(x, self.min_side)))

    def _children(self, features: Array) -> Capsules:
        return self.second(self.first(self.primary(features)))

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        poses, activations, _ = self.classes(self._children(self._features(x)))
        return self._from_lengths(poses.reshape(*activations.shape, 16), activations)

    def trace(self, images: Array) -> RoutingTrace:
        features = self._features(self._input(images))
        children = self._children(features)
        _, activations, couplings = self.classes(children)
        couplings = couplings.reshape(-1, *children[1].shape, self.num_classes)
        return RoutingTrace(features, children[1], couplings, activations)

    def stored_votes(self) -> int:
        return math.prod(self.grids[0]) * self.first.kernel.size // 4

    def outline(self) -> list[str]:
        *_, primary, hidden = self.first.kernel.shape[:4]
        return [
            f"{format_shape((*self.grids[0], primary))} primary capsules of 4x4",
            f"2 layers of EM routing to {format_shape((*self.grids[1], hidden))}",
            f"{self.num_classes} class capsules",
        ]

    def class_axes(self) -> dict[ParamPath, int]:
        return {("classes", "kernel"): 1, ("classes", "beta_a"): 0, ("classes", "beta_u"): 0}
