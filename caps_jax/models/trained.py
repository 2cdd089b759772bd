"""A trained model, as it is used after training."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.extensions import sources
from caps_jax.models import checkpoints, pixels, saved, streams
from caps_jax.models import images as files
from caps_jax.storage import places

if TYPE_CHECKING:
    from caps_jax.serving.predict import Masks, Predictions


def predicted(lengths: Any, multi_label: bool) -> Any:
    """The number of the longest of `[..., J]` or, for each class, whether it is over one half."""
    return lengths > 0.5 if multi_label else lengths.argmax(-1)


def name_of(label: np.ndarray, class_names: Sequence[str]) -> str:
    """The name of a class number, or the names of a multi-hot row, joined by "|"."""
    return "|".join(class_names[int(n)] for n in (np.flatnonzero(label) if label.ndim else [label]))


class TrainedModel(nnx.Module):
    """A network with its class names and its preprocessing. `load` makes one.

    Attributes:
        network: The trained network, such as a `CapsNet`.
        class_names: In the order of the output's lengths.
        multi_label: If so, an image has each class whose length is over 0.5; if not, the longest.
        image_shape: Height, width and channels of the images that it takes.
        pixel_range: The values of black and white in images of over 8 bits, if the run has them.
        draft: Whether a large JPEG is decoded at a reduced size, as it was in training.
    """

    def __init__(
        self,
        network: Any,
        class_names: Sequence[str],
        *,
        multi_label: bool = False,
        image_shape: Sequence[int] | None = None,
        pixel_range: Sequence[float] | None = None,
        draft: bool = False,
    ) -> None:
        self.network = network
        self.class_names = tuple(class_names)
        self.multi_label = multi_label
        self.image_shape = tuple(image_shape or network.image_shape)
        self.pixel_range = (pixel_range[0], pixel_range[1]) if pixel_range else None
        self.draft = draft

    def prepare(self, image: str | os.PathLike[str] | ArrayLike) -> np.ndarray:
        """One image of any size as uint8 of `image_shape`, resized as the training images were.

        Args:
            image: A file, or an array `[H, W]` or `[H, W, C]` of uint8 or of floats in 0..1.
                With a `pixel_range`, all values but uint8 are raw ones. It warns if they seem to
                be on another scale.

        Raises:
            ValueError: It cannot be read, or its pixels or channels do not fit.
        """
        if isinstance(image, str | os.PathLike):
            with files.opened(image) as file:
                raw = files.decode(file, max(self.image_shape[:2]) if self.draft else None)
                scaled, white = files.to_rgb(raw, self.pixel_range), files.DEEP_WHITE
        elif (raw := np.asarray(image)).ndim in (2, 3):
            scaled, white = pixels.to_uint8(np.atleast_3d(raw), self.pixel_range), 255
        else:
            raise ValueError(f"an image must be [H, W] or [H, W, C], got {raw.shape}")
        if reason := pixels.misfit(raw, self.pixel_range, white):
            warnings.warn(reason, stacklevel=2)
        return files.conform(scaled, self.image_shape)

    def predict(self, inputs: Any, *, batch_size: int = 32) -> "Predictions | Masks":
        """Scores images of any size, as `experiments.predict` does.

        Args:
            inputs: A file, a folder, an .npz, an array of one image or of several, or a list of
                those. Three axes are one image if the last has 1, 3 or the model's channels.
            batch_size: Images that are scored at once.

        Returns:
            `paths`, `labels`, `lengths [N, J]` and `capsules [N, J, O]`, with a row for each image.
            A model that segments gives `paths` and `masks`: class numbers at each image's own size.

        Raises:
            ValueError: An input cannot be read.
        """
        from caps_jax.serving.predict import predict  # `import caps_jax` loads none of the runner.

        return predict(self, inputs, batch_size)

    def preprocess(self, images: ArrayLike) -> Array:
        """The network's input, for `[..., *image_shape]` of uint8 or of floats in 0..1."""
        pixels.check_unit_range(images)
        images = pixels.to_unit_range(images)
        if images.shape[-3:] != self.image_shape:
            raise ValueError(
                f"the shape of images must end in {self.image_shape}, got {images.shape}; "
                "prepare(image) resizes one"
            )
        return files.centre_crop(images, self.network.image_shape)

    def __call__(self, images: ArrayLike, targets: ArrayLike | None = None) -> Any:
        """Preprocesses the images, and gives them and the targets to the network."""
        return self.network(self.preprocess(images), targets)


def load(
    path: str | os.PathLike[str],
    *,
    implementation: str | None = None,
    routing_iters: int | None = None,
    trust_code: bool = False,
    checkpoint: int | str | None = None,
) -> TrainedModel:
    """Opens a run's model, on any devices, in evaluation mode.

    Args:
        path: The folder of a training run, which may be at a gs:// or s3:// address.
        implementation: As in `dynamic_routing`.
        routing_iters: Replaces the number of iterations that it was trained with.
        trust_code: Lets it import, and so run, any routing, stem or model of a user's own that the
            run names. It warns if that code has changed since.
        checkpoint: "last", "best" or a step. By default the best if the run keeps that, or else
            the last.

    Raises:
        FileNotFoundError: The folder holds no run, or no checkpoint.
        ValueError: The run is damaged, or in a newer format, or has no iterations to replace, or
            needs `trust_code`.
    """
    run = places.readable(path)
    return load_with(run, routing_iters, trust_code, checkpoint, implementation=implementation)


def check_trust(run: Path, description: saved.Description, trust_code: bool) -> None:
    if description.own_code and not trust_code:
        raise ValueError(
            f"{run} uses {' and '.join(description.own_code)}, and opening it would run that code. "
            "If you trust it, pass trust_code=True or --trust_code"
        )


def load_with(
    run: Path,
    routing_iters: int | None = None,
    trust_code: bool = False,
    checkpoint: int | str | None = None,
    **options: Any,
) -> TrainedModel:
    """Opens a run as `load` does. The options replace arguments that it was trained with."""
    description = saved.read_description(run)
    check_trust(run, description, trust_code)
    for name in description.own_code:
        if sources.digest(name) != (description.sources or {}).get(name):
            changed = f"{name} has changed since it trained {run}, so the results may be wrong"
            warnings.warn(changed, stacklevel=3)
    if routing_iters is not None:
        if not description.iterates:
            raise ValueError(f"the network of {run} has no routing iterations to change")
        options["routing_iters"] = routing_iters
    shapes = nnx.eval_shape(lambda: description.build(nnx.Rngs(0), **options))
    graph, everything = nnx.split(shapes)
    random, state = nnx.split_state(everything, nnx.RngState, ...)
    name = checkpoints.choose(run, description, checkpoint)
    _, trees = checkpoints.restore(run, description, name, model=nnx.to_pure_dict(state))
    # By way of the host, so that the weights are tied to no device, and can join any mesh.
    nnx.replace_by_pure_dict(state, jax.device_put(jax.device_get(trees["model"])))
    network = nnx.merge(graph, streams.seeded(random, jax.random.key(0)), state)
    network.eval()
    return TrainedModel(
        network,
        description.class_names,
        multi_label=description.multi_label,
        image_shape=description.input_shape,
        pixel_range=description.pixel_range,
        draft=saved.read_edition(run) > 1,
    )
