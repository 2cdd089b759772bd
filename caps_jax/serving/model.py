"""`TrainedModel`, which is a saved run's network with its preprocessing, and `load`."""

import collections
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.data import arrays, npz, pixels
from caps_jax.data import images as image_files
from caps_jax.data.files import Tree, is_picture
from caps_jax.layers.decoder import DeconvDecoder, DenseDecoder
from caps_jax.layers.inspection import CapsuleLayer, capsule_layers
from caps_jax.layers.options import check_sizes
from caps_jax.runs.saved import SavedRun
from caps_jax.serving.predictions import PREDICTORS, ClassPredictor, Masks, Predictions, Scored
from caps_jax.support.errors import RunError, some_of

NamedImage = tuple[str, Any]  # Where an image came from, and its path or its pixels.


class Prepared(NamedTuple):
    """An image's name, its height and width before resizing, and its pixels after it."""

    name: str
    size: tuple[int, ...]
    pixels: np.ndarray


class TrainedModel(nnx.Module):
    """A network with its class names and its preprocessing. `load` makes one.

    Attributes:
        network: The trained network, such as a `CapsNet`.
        class_names: In the order of the output's lengths.
        multi_label: If so, an image has each class whose length is over 0.5; if not, the longest.
        image_shape: Height, width and channels of the images that it takes.
        pixel_range: The values of black and white in images of over 8 bits, if the run has them.
        draft: Whether a large JPEG is decoded at a reduced size, as it was in training.
        dicom_scaled: Whether a DICOM file is read on the scale that it declares, as in training.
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
        dicom_scaled: bool = False,
    ) -> None:
        self.network = network
        self.class_names = tuple(class_names)
        self.multi_label = multi_label
        self.image_shape = tuple(image_shape or network.image_shape)
        self.pixel_range = (pixel_range[0], pixel_range[1]) if pixel_range else None
        self.draft = draft
        self.dicom_scaled = dicom_scaled

    @classmethod
    def of(cls, run: SavedRun, trust_code: bool, **options: Any) -> Self:
        """Loads a saved run's model. `options` are those of `SavedRun.load_network`."""
        description = run.description
        return cls(
            run.load_network({"trust_code": trust_code}, **options),
            description.network.class_names,
            multi_label=description.network.multi_label,
            image_shape=description.input_shape,
            pixel_range=description.decoding.pixel_range,
            draft=description.decoding.jpeg_draft,
            dicom_scaled=description.decoding.dicom_scaled,
        )

    @property
    def decoding(self) -> image_files.Decoding:
        return image_files.Decoding(self.pixel_range, self.draft, self.dicom_scaled)

    @property
    def predictor(self) -> ClassPredictor:
        return PREDICTORS[self.network.task](self.network, self.class_names, self.multi_label)

    def prepare(self, image: str | os.PathLike[str] | ArrayLike) -> np.ndarray:
        """Returns one image as uint8 of `image_shape`, resized as the training images were.

        Args:
            image: A file, or an array `[H, W]` or `[H, W, C]` of uint8 or of floats in 0..1.
                If the model has a `pixel_range`, that scales any array but one of uint8. It warns
                if the values seem to be on another scale.

        Raises:
            ValueError: It cannot be read, or its pixels or channels do not fit.
        """
        return self.prepare_named("", image).pixels

    def prepare_named(self, name: str, image: str | os.PathLike[str] | ArrayLike) -> Prepared:
        """As `prepare`, and also keeps the image's name and its own size."""
        if isinstance(image, str | os.PathLike):
            with image_files.allowing_large_images():
                header = image_files.read_header(Path(image))
                if header.loss:
                    raise ValueError(f"{image} {header.loss}")
                raw = self.decoding.raw(Path(image), max(self.image_shape[:2]))
            size: tuple[int, ...] = header.size
            with image_files.naming_errors(image):
                scaled, white = self.decoding.to_8_bits(raw), image_files.MAX_16_BIT
        elif (raw := np.asarray(image)).ndim in (2, 3):
            size = raw.shape[:2]
            scaled, white = pixels.to_uint8(np.atleast_3d(raw), self.pixel_range), 255
        else:
            raise ValueError(f"an image must be [H, W] or [H, W, C], got {raw.shape}")
        if reason := pixels.scale_warning(raw, self.pixel_range, white):
            warnings.warn(reason, stacklevel=3)
        return Prepared(name, size, image_files.conform(scaled, self.image_shape))

    def predict(self, inputs: Any, *, batch_size: int = 32) -> Predictions | Masks:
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
        check_sizes(batch_size=batch_size)
        found = enumerate(each_image(inputs, self.image_shape[2]))
        images = (self.prepare_named(name or f"image {n}", image) for n, (name, image) in found)
        if not (first := next(images, None)):
            raise RunError("there are no images to score")
        return self.predictor.collect(self.score(itertools.chain([first], images), batch_size))

    def inspect(self, image: str | os.PathLike[str] | ArrayLike) -> dict[str, CapsuleLayer]:
        """Returns each layer's `poses`, `activations` and `couplings` for what `prepare` takes.

        The first entry, "primary", holds the children of the first routed layer. Each routed layer
        follows under its path in `network`, such as "hidden.0" or "classes".

        Raises:
            ValueError: The network has no routed layer.
        """
        layers = _jitted_layers(self.network, self.preprocess(self.prepare(image)[None]))
        if not layers:
            raise RunError("this network has no routed capsules to inspect")
        return dict(jax.device_get(layers))

    def decode(self, capsule: ArrayLike, label: str | int) -> np.ndarray:
        """Returns what the decoder draws from a class's capsule: `[..., H, W, C]`, in 0..1.

        Args:
            capsule: A pose `[O]`, which you may have changed, or several of them, `[..., O]`.
            label: The name of the class whose capsule it is, or its index in `class_names`.

        Raises:
            ValueError: The network has no decoder of class capsules, or the arguments do not fit.
        """
        decoder, names = getattr(self.network, "decoder", None), self.class_names
        if not isinstance(decoder, DenseDecoder | DeconvDecoder):
            raise RunError("this network has no decoder of class capsules: train with --decoder")
        if label not in (*names, *range(len(names))):
            raise ValueError(f"label must be an index or one of {some_of(names)}, got {label!r}")
        pose, dim = np.asarray(capsule, np.float32), decoder.capsules_shape[1]
        if pose.shape[-1:] != (dim,):
            raise ValueError(f"capsule must be [..., {dim}], got {pose.shape}")
        capsules = np.repeat(pose[..., None, :], len(names), -2)
        is_chosen = np.arange(len(names)) == (names.index(label) if label in names else label)
        targets = np.broadcast_to(is_chosen, capsules.shape[:-1])
        return np.asarray(decoder(capsules, targets), np.float32)

    def score(self, images: Iterable[Prepared], batch_size: int) -> Iterator[Scored]:
        """Yields each image's outputs. Every batch is padded to the first one's size."""
        remaining, size = iter(images), 0
        while batch := list(itertools.islice(remaining, self.predictor.batch_size(batch_size))):
            size = size or len(batch)
            padded = np.resize([image.pixels for image in batch], (size, *self.image_shape))
            outputs = [np.asarray(x, np.float32) for x in _jitted_outputs(self, padded)]
            for row, image in enumerate(batch):
                yield Scored(image.name, image.size, tuple(x[row] for x in outputs))

    def preprocess(self, images: ArrayLike) -> Array:
        """Converts `[..., *image_shape]` of uint8, or of floats in 0..1, to the network's input."""
        pixels.check_unit_range(images)
        images = pixels.to_unit_range(images)
        if images.shape[-3:] != self.image_shape:
            raise ValueError(
                f"the shape of images must end in {self.image_shape}, got {images.shape}; "
                "prepare(image) resizes one"
            )
        return image_files.centre_crop(images, self.network.image_shape)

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
    run, options = SavedRun.open(path), {"routing_iters": routing_iters, "checkpoint": checkpoint}
    return TrainedModel.of(run, trust_code, implementation=implementation, **options)


def served_outputs(model: TrainedModel, images: Any) -> tuple[Any, ...]:
    """Returns the fields of the model's output that `predict` and `export` give."""
    output = nnx.clone(model)(images)  # The copy takes what a module sows.
    return tuple(getattr(output, name) for name in model.predictor.outputs)


_jitted_outputs = nnx.jit(served_outputs)
# JAX would sort the keys of a plain dict.
_jitted_layers = nnx.jit(lambda *args: collections.OrderedDict(capsule_layers(*args)))


def files_at(path: Path, exclude: Sequence[str] = ()) -> list[Path]:
    """Returns the file itself, or the images at any depth of a folder."""
    if not path.exists():
        raise RunError(f"{path} does not exist")
    if not (found := Tree(path, exclude).images(path) if path.is_dir() else [path]):
        raise RunError(f"{path} holds no images")
    return [*filter(is_picture, found)] or found


def images_in(path: Path) -> Iterator[NamedImage]:
    """Yields an image file itself, or each image of an .npz."""
    if path.suffix.lower() != ".npz":
        yield str(path), path
        return
    for stored in (x for (_, role), x in npz.find_arrays(path).items() if role == "images"):
        rows = itertools.chain.from_iterable(arrays.image_chunks(stored))
        yield from ((f"{stored.name}[{n}]", image) for n, image in enumerate(rows))


def each_image(inputs: Any, channels: int) -> Iterator[NamedImage]:
    """Yields the images of any input of `TrainedModel.predict`. An array's have no name."""
    if isinstance(inputs, str | os.PathLike):
        for path in files_at(Path(inputs).expanduser()):
            yield from images_in(path)
    elif not hasattr(inputs, "__array__") and not hasattr(inputs, "__array_interface__"):
        for item in inputs:
            yield from each_image(item, channels)
    elif (x := np.asarray(inputs)).dtype.kind in "OU":
        yield from each_image(x.tolist(), channels)
    else:
        is_several = x.ndim == 4 or (x.ndim == 3 and x.shape[2] not in (1, 3, channels))
        yield from (("", image) for image in (x if is_several else [x]))
