"""What the networks of vector capsules end with: class capsules, their scores, and a decoder."""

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
from caps_jax.models.network import Path
from caps_jax.routing.table import ROUTINGS, Routing, name_of_routing, resolve_routing
from caps_jax.support.options import Options


class VectorClassifier(Classifier):
    """A subclass makes its stem and the children, and then calls `_add_head`.

    Args:
        routing: As in `DenseCaps`. Under "inverted_attention", one linear read-out scores all
            class capsules.
        routing_iters, leaky, stop_gradient, agreement_scale, learn_agreement_scale: As in
            `DenseCaps`, for every routed layer.
        routing_bias: Learns a bias for each parent, as the code of Sabour et al. does.
        class_dim: The size of a class capsule, O.
        vote_scale: Multiplies the class capsules' initial vote matrices.
        decoder: "dense", "deconv", or None for no reconstructions.
        decoder_hidden: The widths of the dense decoder's hidden layers.
        **options: Those of `Classifier`.
    """

    primary_shape: tuple[int, ...]  # [H, W, T, D] of the children, or of the first of them

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        routing: Routing = "dynamic",
        routing_iters: int = 3,
        routing_bias: bool = False,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: float = 1.0,
        learn_agreement_scale: bool = False,
        class_dim: int = 16,
        vote_scale: float = 1.0,
        decoder: str | None = "dense",
        decoder_hidden: Sequence[int] = (512, 1024),
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        if decoder not in ("dense", "deconv", None):
            raise ValueError(f'decoder must be "dense", "deconv" or None, got {decoder!r}')
        self._head = (class_dim, vote_scale, decoder, tuple(decoder_hidden))
        self._routing: tuple[tuple[str, Any], ...] = (
            ("routing", routing),
            ("iters", routing_iters),
            ("use_bias", routing_bias),
            ("leaky", leaky),
            ("stop_gradient", stop_gradient),
            ("agreement_scale", agreement_scale),
            ("learn_agreement_scale", learn_agreement_scale),
        )

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        routing = arguments["routing"]
        passes = routing in ROUTINGS and resolve_routing(routing).passes
        unused = {
            "decoder_hidden": arguments["decoder"] != "dense",
            "stop_gradient": (passes or arguments.get("routing_iters")) == 1,
        }
        return Classifier.idle(arguments) | {name for name, is_idle in unused.items() if is_idle}

    def _features(self, x: Array) -> Array:
        """The stem's output, `[B, H, W, C]`."""
        raise NotImplementedError

    def _children(self, features: Array) -> Array:
        """`[B, I, D]`."""
        raise NotImplementedError

    def _add_head(self, children: int, num_types: int | None, rngs: nnx.Rngs) -> None:
        dim, vote_scale, decoder, hidden = self._head
        sizes, common = (self.num_classes, dim), self._flax_options(rngs)
        options = dict(self._routing) | self._layer_options(rngs)
        self.classes = DenseCaps(
            children, self.primary_shape[-1], *sizes, num_types=num_types, **options
        )
        self.classes.kernel[...] *= vote_scale
        self.read_out = None if self.classes.rule.length_is_score else nnx.Linear(dim, 1, **common)
        self.decoder: DenseDecoder | DeconvDecoder | None = (
            DenseDecoder(*sizes, self.image_shape, hidden=hidden, **common)
            if decoder == "dense"
            else DeconvDecoder(*sizes, self.image_shape, **common)
            if decoder
            else None
        )

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        return self._score(self.classes(self._children(self._features(x))))

    def _score(self, capsules: Array) -> CapsNetOutput:
        if self.read_out is None:
            return self._from_lengths(capsules, capsule_length(capsules))
        return self._from_logits(capsules, self.read_out(capsules)[..., 0])

    def _redraw(self, output: CapsNetOutput, targets: ArrayLike | None) -> Array | None:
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
        votes = self.classes.in_capsules * self.num_classes * self._head[0]
        return votes if self.classes.has_rule else 0

    def _head_outline(self) -> list[str]:
        routing = name_of_routing(self.classes.routing).removesuffix("_routing").replace("_", " ")
        return [f"{routing} routing", f"{self.num_classes} class capsules of {self._head[0]}"]

    def class_axes(self) -> dict[Path, int]:
        dense = isinstance(self.decoder, DenseDecoder)
        return {
            ("classes", "kernel"): 1,
            ("classes", "bias"): 0,
            **{("classes", "learnt", k): n for k, n in self.classes.rule.class_axes.items()},
            **({("decoder", "layers", 0, "kernel"): 0} if dense else {}),
        }
