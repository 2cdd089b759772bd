"""The network of Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules"."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Capsules, Precision
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.options import LayerOptions
from caps_jax.layers.primary import PrimaryCaps
from caps_jax.models.classifier import CapsNetOutput, Stemmed
from caps_jax.models.routing_options import RoutingOptions, routing_arguments
from caps_jax.models.vector import VectorClassifier
from caps_jax.routing.table import Routing
from caps_jax.support.console import format_shape

_PAPER_KERNEL_SIZE, _PAPER_STRIDE = 9, 2


class PrimaryWindow(NamedTuple):
    """The filter size and stride of the convolution that makes the primary capsules."""

    kernel_size: int
    stride: int

    @classmethod
    def after(cls, stem: object, kernel_size: int | None, stride: int | None) -> Self:
        """Fills in the defaults, which depend on the stem."""
        size, step = (_PAPER_KERNEL_SIZE, _PAPER_STRIDE) if stem == "paper" else (1, 1)
        return cls(size if kernel_size is None else kernel_size, step if stride is None else stride)

    def grid(self, feature_shape: Sequence[int]) -> list[int]:
        return [(side - self.kernel_size) // self.stride + 1 for side in feature_shape[:-1]]

    def options(self, feature_shape: Sequence[int]) -> dict[str, Any]:
        """Returns the arguments of a convolution over a map or a series of features."""
        return {"kernel_size": (self.kernel_size,) * len(feature_shape[:-1]), "stride": self.stride}

    def mask(self, mask: Array | None) -> Array | None:
        """Returns which windows of a series hold no padding."""
        return None if mask is None else mask[:, self.kernel_size - 1 :: self.stride]


class CapsNet(Stemmed, VectorClassifier):
    """A stem, primary capsules, class capsules and a decoder.

    The sizes default to the paper's, which have 8,215,568 parameters on MNIST.

    Args:
        image_shape: Height, width and channels or, for series, the length and the channels.
        num_classes: The number of class capsules, J.
        stem: What comes before the primary capsules. "paper" is one 9x9 ReLU convolution, and
            needs images of at least 17x17. "downsampling" takes any size down to a grid of at
            most 8x8, which bounds the number of children. "residual" is deeper, has batch norms,
            and ends at 6x6 or less. Any module from `[B, H, W, C]` to `[B, H', W', C']` serves too.
            "series" takes `[..., L, C]` with NaN as padding, and needs `decoder=None`.
            "timed_series" also sees when things happen.
        conv_features: The number of channels that a named stem outputs.
        conv_gain: The `gain` of the "paper" stem, as in `PrimaryCaps`. Above 1, it learns faster.
        primary_kernel_size, primary_stride: The filter size and stride of `PrimaryCaps`. By default
            9 and 2 after the "paper" stem, and 1 and 1 after any other.
        primary_types: The number of primary capsules at each position.
        primary_dim: The size of a primary capsule.
        primary_gain: The `gain` of `PrimaryCaps`.
        share_weights: Whether all positions share one vote matrix per capsule type and class.
        hidden_caps: The number and size of the capsules in each further routed layer between the
            primary and the class capsules, as in `[(32, 8), (16, 12)]`.
        routing: As in `DenseCaps`. Under "inverted_attention", one linear read-out scores all
            class capsules.
        routing_bias: Whether to learn a bias for each class capsule, as the authors' code does.
        class_dim: The size of a class capsule, O.
        vote_scale: Multiplies the initial vote matrices of `DenseCaps`. Starting with short class
            capsules trains faster.
        decoder: "dense", "deconv", or None for no reconstructions.
        decoder_hidden: The widths of the dense decoder's hidden layers.
        standardize: Whether each image is first scaled to zero mean and unit variance.
        multi_label: Whether a linear read-out, if there is one, uses sigmoids and not a softmax.
        implementation, dtype, param_dtype, precision, rngs: Given to every layer.
        **routing_options: Given to every routed layer. `routing_iters` is the `iters` of
            `DenseCaps`, and is 3 by default. The others, such as `leaky`, `stop_gradient`,
            `agreement_scale` and `learn_agreement_scale`, are as in `DenseCaps`.

    Example:
        >>> model = CapsNet((28, 28, 1), 10, conv_features=8, primary_types=2, rngs=nnx.Rngs(0))
        >>> output = model(jnp.ones((2, 28, 28, 1)))
        >>> output.lengths.shape, output.reconstructions.shape
        ((2, 10), (2, 28, 28, 1))
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        stem: str | Callable[[Array], Array] = "paper",
        conv_features: int = 256,
        conv_gain: float = 3.0,
        primary_kernel_size: int | None = None,
        primary_stride: int | None = None,
        primary_types: int = 32,
        primary_dim: int = 8,
        primary_gain: float = 0.1,
        share_weights: bool = False,
        hidden_caps: Sequence[tuple[int, int]] | None = None,
        routing: Routing = "dynamic",
        routing_bias: bool = False,
        class_dim: int = 16,
        vote_scale: float = 0.1,
        decoder: str | None = "dense",
        decoder_hidden: Sequence[int] = (512, 1024),
        standardize: bool = False,
        multi_label: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
        **routing_options: Unpack[RoutingOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        options = LayerOptions(dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
        options["implementation"] = implementation
        routed = routing_arguments(routing, routing_bias, routing_options)
        window = PrimaryWindow.after(stem, primary_kernel_size, primary_stride)
        self.window = nnx.static(window)
        self._add_stem(stem, conv_features, conv_gain, window.kernel_size, options)
        self.primary = PrimaryCaps(
            self.feature_shape[-1],
            primary_types,
            primary_dim,
            gain=primary_gain,
            **window.options(self.feature_shape),
            **options,
        )
        grid = window.grid(self.feature_shape)
        rows_and_columns = grid if len(grid) == 2 else [1, *grid]  # A series is a map of one row.
        self.primary_shape = (*rows_and_columns, primary_types, primary_dim)

        count, dim = math.prod(grid) * primary_types, primary_dim
        num_types = primary_types if share_weights else None
        self.hidden = nnx.List[DenseCaps]()
        for out_count, out_dim in hidden_caps or ():
            self.hidden.append(
                DenseCaps(count, dim, out_count, out_dim, num_types=num_types, **routed, **options)
            )
            count, dim = out_count, out_dim
            num_types = None  # Only the primary capsules have positions to share matrices among.
        self._add_classes((count, dim), class_dim, vote_scale, routed, options, num_types)
        if self.hidden:
            self.children_grid = 1, 1, count
        self._add_decoder(decoder, decoder_hidden, options)

    def primary_capsules(self, images: ArrayLike) -> Array:
        """Returns the primary capsules, `[..., H', W', T, D]`. `primary_shape` has those sizes."""
        images = jnp.asarray(images)
        primary = self.primary(self._features(self._input(images)))
        return primary.reshape(*self._batch_shape(images), *self.primary_shape)

    def _children(self, features: Array) -> Capsules:
        return self._through(self.hidden, features, None)

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        layers = [*self.hidden, self.classes]
        return self._score(self._through(layers, self._features(x), self._mask(x)))

    def _through(self, layers: Iterable[Any], features: Array, mask: Array | None) -> Capsules:
        """Makes the primary capsules, and routes them through some layers."""
        x = self.primary(features)
        capsules = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), self.primary.dim)
        mask = self.window.mask(mask)
        if mask is not None:
            mask = mask.repeat(self.primary.num_types, 1)
        for layer in layers:
            capsules = layer(capsules, mask)
            mask = None  # No parent stands for padding.
        return capsules

    def outline(self) -> list[str]:
        primary = f"{format_shape(self.primary_shape[:3])} primary capsules of {self.primary.dim}"
        hidden = [f"{x.out_capsules} capsules of {x.kernel.shape[3]}" for x in self.hidden]
        return [f"{self.stem_name} stem", primary, *hidden, *self._head_outline()]
