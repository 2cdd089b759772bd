"""The head that networks of vector capsules share: class capsules, their scores and a decoder."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import capsule_length
from caps_jax.layers.decoder import DeconvDecoder, DenseDecoder
from caps_jax.layers.dense import DenseCaps
from caps_jax.models.classifier import CapsNetOutput, Classifier, RoutingTrace
from caps_jax.models.network import ParamPath
from caps_jax.routing.table import routing_name


class VectorClassifier(Classifier):
    """A classifier that routes vector capsules to one capsule for each class.

    A subclass makes the layers that give the children, and then calls `_add_classes` and
    `_add_decoder`.
    """

    primary_shape: tuple[int, ...]  # [H, W, T, D] of the first map of children

    def _features(self, x: Array) -> Array:
        """Returns the stem's output, `[B, H, W, C]`."""
        raise NotImplementedError

    def _children(self, features: Array) -> Array:
        """Returns the capsules that are routed to the classes, `[B, I, D]`."""
        raise NotImplementedError

    def _add_classes(
        self, num_children: int, class_dim: int, vote_scale: float, rngs: nnx.Rngs, **routing: Any
    ) -> None:
        """Makes the class capsules. `routing` holds further arguments of `DenseCaps`."""
        self.class_dim = class_dim
        in_dim, options = self.primary_shape[-1], routing | self._layer_options(rngs)
        self.classes = DenseCaps(num_children, in_dim, self.num_classes, class_dim, **options)
        self.classes.kernel[...] *= vote_scale
        is_length = self.classes.rule.length_is_score
        self.read_out = None if is_length else nnx.Linear(class_dim, 1, **self._flax_options(rngs))

    def _add_decoder(self, name: str | None, hidden: Sequence[int], rngs: nnx.Rngs) -> None:
        sizes = self.num_classes, self.class_dim, self.image_shape
        self.decoder: DenseDecoder | DeconvDecoder | None
        if name == "dense":
            self.decoder = DenseDecoder(*sizes, hidden=tuple(hidden), **self._flax_options(rngs))
        elif name == "deconv":
            self.decoder = DeconvDecoder(*sizes, **self._flax_options(rngs))
        elif name is None:
            self.decoder = None
        else:
            raise ValueError(f'decoder must be "dense", "deconv" or None, got {name!r}')

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        return self._score(self.classes(self._children(self._features(x))))

    def _score(self, capsules: Array) -> CapsNetOutput:
        if self.read_out is None:
            return self._from_lengths(capsules, capsule_length(capsules))
        return self._from_logits(capsules, self.read_out(capsules)[..., 0])

    def _reconstruct(self, output: CapsNetOutput, targets: ArrayLike | None) -> Array | None:
        if self.decoder is None:
            return None
        best = jax.nn.one_hot(output.lengths.argmax(-1), self.num_classes)
        return self.decoder(output.capsules, best if targets is None else targets)

    def trace(self, images: Array) -> RoutingTrace:
        features = self._features(self._input(images))
        children, grid = self._children(features), self.primary_shape[:3]
        lengths = capsule_length(children[:, : math.prod(grid)]).reshape(-1, *grid)
        couplings = self.classes.couplings(children)[:, :, : math.prod(grid)]
        couplings = couplings.reshape(-1, *lengths.shape, self.num_classes)
        scores = self._score(self.classes(children)).lengths
        return RoutingTrace(features, lengths, couplings, scores, self.classes.effective_scale())

    def activities(self, images: Array) -> dict[str, Array]:
        children = self._children(self._features(self._input(images)))
        return {"primary": children, "class": self.classes(children)}

    def stored_votes(self) -> int:
        votes = self.classes.in_capsules * self.num_classes * self.class_dim
        return votes if self.classes.has_rule else 0

    def _head_outline(self) -> list[str]:
        routing = routing_name(self.classes.routing).removesuffix("_routing").replace("_", " ")
        return [f"{routing} routing", f"{self.num_classes} class capsules of {self.class_dim}"]

    def class_axes(self) -> dict[ParamPath, int]:
        dense = isinstance(self.decoder, DenseDecoder)
        return {
            ("classes", "kernel"): 1,
            ("classes", "bias"): 0,
            **{("classes", "learnt", k): n for k, n in self.classes.rule.class_axes.items()},
            **({("decoder", "layers", 0, "kernel"): 0} if dense else {}),
        }
