"""The head that networks of vector capsules share: class capsules, their scores and a decoder."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import as_vectors
from caps_jax.layers.decoder import DeconvDecoder, DenseDecoder
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.options import LayerOptions, for_flax
from caps_jax.models.classifier import CapsNetOutput, CapsuleClassifier
from caps_jax.models.network import ParamPath
from caps_jax.routing.table import in_words


class VectorClassifier(CapsuleClassifier):
    """A classifier that routes vector capsules to one capsule for each class.

    A subclass makes the layers that give the children, and then calls `_add_classes` and
    `_add_decoder`.
    """

    primary_shape: tuple[int, ...]  # [H, W, T, D] of the first map of children

    def _add_classes(
        self,
        children: tuple[int, int],
        class_dim: int,
        vote_scale: float,
        routed: dict[str, Any],
        options: LayerOptions,
        num_types: int | None = None,
    ) -> None:
        """Makes the class capsules of (I, D) children. `routed` is from `routing_arguments`."""
        self.class_dim = class_dim
        self.children_grid = self.primary_shape[:3]
        sizes = *children, self.num_classes, class_dim
        self.classes = DenseCaps(*sizes, num_types=num_types, is_last=True, **routed, **options)
        self._check_routing()
        self.classes.kernel[...] *= vote_scale
        is_length = self.classes.rule.length_is_score
        self.read_out = None if is_length else nnx.Linear(class_dim, 1, **for_flax(options))

    def _add_decoder(self, name: str | None, hidden: Sequence[int], options: LayerOptions) -> None:
        if name and len(self.image_shape) == 2:
            raise ValueError("a decoder draws images, and these are series")
        sizes = self.num_classes, self.class_dim, self.image_shape
        self.decoder: DenseDecoder | DeconvDecoder | None
        if name == "dense":
            self.decoder = DenseDecoder(*sizes, hidden=tuple(hidden), **for_flax(options))
        elif name == "deconv":
            self.decoder = DeconvDecoder(*sizes, **for_flax(options))
        elif name is None:
            self.decoder = None
        else:
            raise ValueError(f'decoder must be "dense", "deconv" or None, got {name!r}')

    def _score(self, capsules: Any) -> CapsNetOutput:
        if self.read_out is None:
            return super()._score(capsules)
        return self._from_logits(capsules, self.read_out(capsules)[..., 0])

    def _reconstruct(self, output: CapsNetOutput, targets: ArrayLike | None) -> Array | None:
        if self.decoder is None:
            return None
        best = jax.nn.one_hot(output.lengths.argmax(-1), self.num_classes)
        return self.decoder(output.capsules, best if targets is None else targets)

    def activities(self, images: Array) -> dict[str, Array]:
        children = self._children(self._features(self._input(images)))
        return {"primary": as_vectors(children), "class": as_vectors(self.classes(children))}

    def stored_votes(self) -> int:
        layers = (x for _, x in nnx.iter_graph(self) if isinstance(x, DenseCaps))
        return max(x.in_capsules * x.out_capsules * x.kernel.shape[3] for x in layers)

    def _head_outline(self) -> list[str]:
        classes = f"{self.num_classes} class capsules of {self.class_dim}"
        return [in_words(self.classes.routing), classes]

    def class_axes(self) -> dict[ParamPath, int]:
        axes = super().class_axes()
        if isinstance(self.decoder, DenseDecoder):
            axes["decoder", "layers", 0, "kernel"] = 0
        return axes
