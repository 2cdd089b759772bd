"""`TrainedModel`, which is a saved run's network with its preprocessing, and `load`."""

import collections
import itertools
import numbers
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.data.decoding import pixels, series
from caps_jax.data.decoding.images import (
    DIM,
    MAX_16_BIT,
    Decoding,
    allowing_large_images,
    centre_crop,
    conform,
    is_dim,
    naming_errors,
    read_header,
)
from caps_jax.data.decoding.scale import ADVICE, Scale
from caps_jax.data.kind import Kind
from caps_jax.data.settings import Reading
from caps_jax.data.sources import arrays, npz
from caps_jax.data.sources.files import Tree, is_picture
from caps_jax.layers.decoder import DeconvDecoder, DenseDecoder
from caps_jax.layers.inspection import CapsuleLayer, capsule_layers
from caps_jax.layers.options import check_sizes
from caps_jax.runs.saved import SavedRun
from caps_jax.serving.predictions import (
    PREDICTORS,
    ClassPredictor,
    Masks,
    Outputs,
    Predictions,
    Prepared,
    Scored,
)
from caps_jax.serving.settings import RunSettings
from caps_jax.support.errors import RunError, opening, some_of
from caps_jax.training import autotune

_SMALL_BATCHES = 1, 8
_CHECKED, _TILED_CHECKED = 256, 8  # the inputs whose scale is checked

NamedImage = tuple[str, Any]  # Where an image came from, and its path or its pixels.


class TrainedModel(nnx.Module):
    """A network with its class names and its preprocessing. `load` makes one.

    Attributes:
        network: The trained network, such as a `CapsNet`.
        class_names: In the order of the output's lengths.
        multi_label: If so, an image has each class whose length is over 0.5; if not, the longest.
        image_shape: Height, width and channels of the images, or tiles, that it takes. For series
            it is the greatest length and the channels.
        decoding: How the run turned files and arrays into examples.
        scale: What later examples are checked against.
    """

    def __init__(
        self,
        network: Any,
        class_names: Sequence[str],
        *,
        multi_label: bool = False,
        image_shape: Sequence[int] | None = None,
        decoding: Decoding | None = None,
        scale: Scale | None = None,
    ) -> None:
        self.network = network
        self.class_names = tuple(class_names)
        self.multi_label = multi_label
        self.image_shape = tuple(image_shape or network.image_shape)
        self.decoding = nnx.static(decoding or Decoding())
        self.scale = nnx.static(scale or Scale.assumed(self.kind))

    @classmethod
    def of(cls, run: SavedRun, trust_code: bool, **options: Any) -> Self:
        """Loads a saved run's model. `options` are those of `SavedRun.load_network`."""
        description = run.description
        if not options.get("implementation"):
            options["implementation"] = autotune.checked_default()
        return cls(
            run.load_network({"trust_code": trust_code}, **options),
            description.network.class_names,
            multi_label=description.network.multi_label,
            image_shape=description.input_shape,
            decoding=description.decoding,
            scale=description.scale,
        )

    @property
    def pixel_range(self) -> pixels.PixelRange | None:
        """The raw values that become 0 and 1, if any. Each is a number, or one for each band."""
        return self.decoding.pixel_range

    @property
    def kind(self) -> Kind:
        return self.decoding.kind

    @property
    def predictor(self) -> ClassPredictor:
        cls = PREDICTORS[self.network.task]
        return cls(self.network, self.class_names, self.multi_label, self.kind.is_tiled)

    def prepare(self, image: str | os.PathLike[str] | ArrayLike) -> np.ndarray:
        """Returns one image, scaled and resized as the training images were, or one padded series.

        It gives floats in 0..1 if the run kept its data's depth, and otherwise uint8. A series
        keeps its units.

        Args:
            image: A file, or an array `[H, W]` or `[H, W, C]` of uint8 or of floats in 0..1.
                If the model has a `pixel_range`, that scales any array but a uint8 picture. It
                warns if the values seem to be on another scale. A series is `[L]` or `[L, C]`.

        Raises:
            ValueError: It cannot be read, or its pixels or channels do not fit.
        """
        prepared = self.prepare_named("", image)
        if misfit := self._misfit([prepared]):
            warnings.warn(misfit, stacklevel=2)
        return prepared.pixels

    def prepare_named(self, name: str, image: str | os.PathLike[str] | ArrayLike) -> Prepared:
        """As `prepare`, and also keeps the image's name and its own size."""
        if self.kind is Kind.SERIES:
            return Prepared(name, (), self._prepare_series(image))
        if isinstance(image, str | os.PathLike):
            with allowing_large_images():
                header = read_header(Path(image))
                side = None if self.kind.is_tiled else max(self.image_shape[:2])
                raw = self.decoding.raw(Path(image), side)
            is_cut = self.kind.dtype == np.uint8 and is_dim(raw)
            if header.loss or is_cut:
                raise ValueError(f"{image} {header.loss or DIM}")
            size: tuple[int, ...] = header.size
            white = MAX_16_BIT
            with naming_errors(image):
                scaled = self.decoding.scaled(raw, white)
        elif (raw := arrays.unmasked(image)).ndim in (2, 3):
            size, raw = raw.shape[:2], np.atleast_3d(raw)
            white = 255
            scaled = self.decoding.scaled(raw, white)
        else:
            raise ValueError(f"an image must be [H, W] or [H, W, C], got {raw.shape}")
        shape = (*size, self.image_shape[2]) if self.kind.is_tiled else self.image_shape
        is_clipped = self.decoding.clips(raw[None], white)[0]
        return Prepared(name, size, conform(scaled, shape), is_clipped)

    def _prepare_series(self, values: Any) -> np.ndarray:
        if isinstance(values, str | os.PathLike) or np.ndim(values) not in (1, 2):
            raise ValueError("this model takes series: arrays [L] or [L, C], or an .npz of them")
        x = arrays.unmasked(values).reshape(len(values), -1)
        x = series.with_nan(pixels.with_gaps(x, self.decoding.nodata))
        series.lengths_of(x[None])
        return series.with_length(x, self.image_shape)

    def _misfit(self, images: list[Prepared]) -> str | None:
        examples = [x.pixels for x in images]
        if self.kind is Kind.SERIES:
            examples = [self.decoding.scaled(x) for x in examples]
        misfit = self.scale.misfit(examples, [x.is_clipped for x in images])
        return misfit and f"of these examples, {misfit}: {ADVICE}"

    def predict(
        self,
        inputs: Any,
        *,
        batch_size: int = 32,
        probabilities: bool = False,
        check_scale: bool = True,
    ) -> Predictions | Masks:
        """Scores images of any size, as `experiments.predict` does.

        Args:
            inputs: A file, a folder, an .npz, an array of one image or of several, or a list of
                those. Three axes are one image if the last has 1, 3 or the model's channels. For
                series, two axes are one series if the last has the model's channels.
            batch_size: Images that are scored at once.
            probabilities: Whether a model that segments also gives its `probabilities`.
            check_scale: Whether to refuse inputs that seem to be on another scale.

        Returns:
            `paths`, `labels`, `lengths [N, J]` and `capsules [N, J, O]`, with a row for each image.
            A model that segments gives `paths` and `masks`: class numbers at each image's own size.

        Raises:
            ValueError: An input cannot be read, or the inputs are refused.
        """
        check_sizes(batch_size=batch_size)
        found = enumerate(each_image(inputs, self.image_shape))
        images = (self.prepare_named(name or f"image {n}", image) for n, (name, image) in found)
        scored = list(self.score(images, batch_size, probabilities, check_scale))
        if not scored:
            raise RunError("there are no images to score")
        return self.predictor.collect(scored)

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

    def score(
        self, images: Iterator[Prepared], batch_size: int, probabilities: bool, check_scale: bool
    ) -> Iterator[Scored]:
        """Yields each image's outputs. A batch may hold tiles of several images."""
        if check_scale:
            count = _TILED_CHECKED if self.kind.is_tiled else _CHECKED
            first = list(itertools.islice(images, count))
            if first and (misfit := self._misfit(first)):
                raise RunError(misfit)
            images = itertools.chain(first, images)
        predictor = self.predictor
        ahead, behind = itertools.tee(images)
        pieces = (piece for image in ahead for piece in predictor.pieces(image))
        outputs = self._outputs(pieces, predictor.batch_size(batch_size))
        return (predictor.joined(image, outputs, probabilities) for image in behind)

    def _outputs(self, pieces: Iterator[np.ndarray], batch_size: int) -> Iterator[Outputs]:
        """Yields each input's outputs. Batches are padded to a few sizes, as each is compiled."""
        size = 0
        while batch := list(itertools.islice(pieces, batch_size)):
            size = size or min(x for x in (*_SMALL_BATCHES, batch_size) if x >= len(batch))
            padded = self.preprocess(np.resize(batch, (size, *self.image_shape)))
            outputs = _jitted_outputs(self.network, padded, tuple(self.predictor.outputs))
            yield from zip(*(np.asarray(x, np.float32)[: len(batch)] for x in outputs), strict=True)

    def preprocess(self, images: ArrayLike) -> Array:
        """Converts what `prepare` gives, with any batch axes, to the network's input."""
        if self.kind is Kind.SERIES:
            return self._scaled_series(images)
        pixels.check_unit_range(images)
        images = pixels.to_unit_range(images)
        if self.kind.is_tiled:
            return images
        if images.shape[-3:] != self.image_shape:
            raise ValueError(
                f"the shape of images must end in {self.image_shape}, got {images.shape}; "
                "prepare(image) resizes one"
            )
        return centre_crop(images, self.network.image_shape)

    def _scaled_series(self, x: Any) -> Array:
        """A NumPy array is scaled in its own precision, which may be float64."""
        if np.shape(x)[-2:] != self.image_shape:
            raise ValueError(
                f"the shape of series must end in {self.image_shape}, got {np.shape(x)}; "
                "prepare(series) pads one"
            )
        low, high = np.reshape(self.pixel_range or (0, 1), (2, *[1] * (np.ndim(x) - 1), -1))
        return jnp.asarray((x - low) / (high - low), jnp.float32)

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
        path: The folder of a training run, which may be at a gs:// or s3:// address, or
            "builtin:mnist" for the model that comes with the package.
        implementation: As in `dynamic_routing`.
        routing_iters: Replaces the number of iterations that it was trained with.
        trust_code: Needed if the run names any MODULE:NAME, even as its loss or optimiser. Its
            model, stem and routing are then imported, and so run. It warns if they have changed.
        checkpoint: "last", "best" or a step. By default the best if the run keeps that, or else
            the last.

    Raises:
        FileNotFoundError: The folder holds no run, or no checkpoint.
        ValueError: The run is damaged, or in a newer format, or has no iterations to replace, or
            needs `trust_code`.
    """
    run, options = SavedRun.open(path), {"routing_iters": routing_iters, "checkpoint": checkpoint}
    return TrainedModel.of(run, trust_code, implementation=implementation, **options)


def model_of(run: SavedRun, settings: RunSettings, **overrides: Any) -> TrainedModel:
    """Loads a run's model as the flags ask. `overrides` replace arguments of its network."""
    options = {"routing_iters": settings.routing_iters, "checkpoint": settings.checkpoint}
    return TrainedModel.of(run, settings.trust_code, **options, **overrides)


def open_workdir(settings: RunSettings, **overrides: Any) -> TrainedModel:
    """Opens --workdir and loads its model, for a command. Any failure is a RunError."""
    with opening("workdir"):
        return model_of(SavedRun.open(str(settings.workdir)), settings, **overrides)


def served_outputs(model: TrainedModel, images: Any) -> tuple[Any, ...]:
    """Returns the fields of the model's output that `predict` and `export` give."""
    return _fields(model.network, model.preprocess(images), tuple(model.predictor.outputs))


def _fields(network: Any, inputs: Array, names: tuple[str, ...]) -> tuple[Any, ...]:
    output = nnx.clone(network)(inputs)  # The copy takes what a module sows.
    return tuple(getattr(output, name) for name in names)


_jitted_outputs = nnx.jit(_fields, static_argnums=2)
# JAX would sort the keys of a plain dict.
_jitted_layers = nnx.jit(lambda *args: collections.OrderedDict(capsule_layers(*args)))


def files_at(path: Path, exclude: Sequence[str] = ()) -> list[Path]:
    """Returns the file itself, or the images at any depth of a folder."""
    if not path.exists():
        raise RunError(f"{path} does not exist")
    if not (found := Tree(path, exclude).images(path) if path.is_dir() else [path]):
        raise RunError(f"{path} holds no images")
    return [*filter(is_picture, found)] or found


def images_in(path: Path, shape: tuple[int, ...]) -> Iterator[NamedImage]:
    """Yields an image file itself, or each example of an .npz, for a model's `image_shape`."""
    if path.suffix.lower() != ".npz":
        yield str(path), path
        return
    for stored in (x for (_, role), x in npz.find_arrays(path).items() if role == "images"):
        layout = "literal" if stored.shape[-1:] == shape[-1:] else "auto"
        reading = Reading(input="series" if len(shape) == 2 else "images", layout=layout)
        arrays.example_shape(stored, reading)
        rows = itertools.chain.from_iterable(arrays.example_chunks(stored, len(shape) == 2))
        yield from ((f"{stored.name}[{n}]", image) for n, image in enumerate(rows))


def _is_nested_numbers(x: Any) -> bool:
    """Returns whether this is an array that is written as lists."""
    if not isinstance(x, list) or not x:
        return False
    if isinstance(x[0], numbers.Real):
        return True
    return all(map(_is_nested_numbers, x)) and len({len(item) for item in x}) == 1


def each_image(inputs: Any, shape: tuple[int, ...]) -> Iterator[NamedImage]:
    """Yields the examples of any input of `TrainedModel.predict`. An array's have no name."""
    if isinstance(inputs, str | os.PathLike):
        for path in files_at(Path(inputs).expanduser()):
            yield from images_in(path, shape)
    elif not hasattr(inputs, "__array__") and not hasattr(inputs, "__array_interface__"):
        for item in [np.array(inputs)] if _is_nested_numbers(inputs) else inputs:
            yield from each_image(item, shape)
    elif (x := arrays.unmasked(inputs)).dtype.kind in "OU":
        yield from each_image(x.tolist(), shape)
    else:
        # Without an axis of channels, a stack of examples has as many axes as one example with it.
        if len(shape) == 2:
            is_bare_stack = x.ndim == 2 and shape[1] == 1 and x.shape[1] != 1
        else:
            is_bare_stack = x.ndim == 3 and x.shape[2] not in (1, 3, shape[2])
        is_several = is_bare_stack or x.ndim == len(shape) + 1
        yield from (("", image) for image in (x if is_several else [x]))
