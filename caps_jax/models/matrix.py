"""The network of Hinton, Sabour and Frosst (2018), "Matrix Capsules with EM Routing"."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Capsules, Precision
from caps_jax.layers.conv import Conv
from caps_jax.layers.matrix import ClassMatrixCaps, ConvMatrixCaps, PrimaryMatrixCaps
from caps_jax.layers.norms import BatchNorm
from caps_jax.layers.options import LayerOptions, for_flax
from caps_jax.models.classifier import CapsuleClassifier, pad_to_side
from caps_jax.routing.table import Routing, in_words
from caps_jax.support.console import format_shape

_FIRST_KERNEL_SIZE = 5
_MAX_GRID, _MIN_GRID = 16, 7


class MatrixCapsNet(CapsuleClassifier):
    """A 5x5 convolution, primary capsules, two convolutional capsule layers, and class capsules.

    The sizes default to the paper's small variant. The full one has A = B = C = D = 32. Above
    32x32, the first convolution's stride and size grow to keep the map within 16x16. Small images
    are padded.

    Args:
        conv_features: The first convolution's channels, the paper's A.
        primary_types: The number of primary capsules at each position, B.
        hidden_types: The number of capsules at each position of the next two layers, C and D.
        batch_norm: Whether a batch norm follows the first convolution. The paper has none.
        routing: "em", "vb", "self_routing", or your own function or module of the votes.
        routing_iters: The iterations of all three routed layers.

    The other arguments are as in `CapsNet`.

    Example:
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
        batch_norm: bool = False,
        routing: Routing = "em",
        routing_iters: int = 3,
        standardize: bool = False,
        multi_label: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        options = LayerOptions(dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
        options["implementation"] = implementation
        stride = max(2, math.ceil(max(image_shape[:2]) / _MAX_GRID))
        size = max(_FIRST_KERNEL_SIZE, stride)
        self.min_side = size + (_MIN_GRID - 1) * stride
        grid = [(max(side, self.min_side) - size) // stride + 1 for side in image_shape[:2]]
        self.primary_grid = tuple(grid)
        # Two unpadded 3x3 layers follow, with strides of 2 and 1.
        last_grid = tuple((side - 3) // 2 - 1 for side in grid)
        # Pixels in 0..1 then give poses with a spread of about 1.
        init = nnx.initializers.variance_scaling(16, "fan_in", "truncated_normal")
        self.conv = Conv(
            image_shape[2],
            conv_features,
            kernel_size=size,
            stride=stride,
            kernel_init=init,
            **options,
        )
        self.norm = BatchNorm(conv_features, options) if batch_norm else None
        self.primary = PrimaryMatrixCaps(conv_features, primary_types, **for_flax(options))
        routed: dict[str, Any] = {"routing": routing, "iters": routing_iters, **options}
        self.first = ConvMatrixCaps(primary_types, hidden_types, stride=2, **routed)
        self.second = ConvMatrixCaps(hidden_types, hidden_types, stride=1, **routed)
        self.classes = ClassMatrixCaps(last_grid, hidden_types, num_classes, **routed)
        self.children_grid = *last_grid, hidden_types
        self._check_routing()

    def _features(self, x: Array) -> Array:
        x = self.conv(pad_to_side(x, self.min_side))
        return nnx.relu(x if self.norm is None else self.norm(x))

    def _children(self, features: Array) -> Capsules:
        return self.second(self.first(self.primary(features)))

    def stored_votes(self) -> int:
        # The first layer has the most votes. Its stride of 2 leaves a quarter of the positions.
        return math.prod(self.primary_grid) * self.first.kernel.size // 4

    def outline(self) -> list[str]:
        primary = self.first.kernel.shape[2]
        return [
            f"{format_shape((*self.primary_grid, primary))} primary capsules of 4x4",
            f"2 layers of {in_words(self.first.routing)} to {format_shape(self.children_grid)}",
            f"{self.num_classes} class capsules",
        ]
