"""Writes a trained run as one file that runs without this package."""

import functools
import importlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from caps_jax.data.kind import Kind
from caps_jax.models.network import Network
from caps_jax.runs.outputs import json_keys, listed_in, listing, writable
from caps_jax.serving.model import TrainedModel, open_workdir, served_outputs
from caps_jax.serving.settings import ExportSettings
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.writing import write_together

_TOLERANCE = 1e-3
_EXACT: dict[str, Any] = {"dtype": "float32", "precision": "highest"}
_PLATFORMS = ("cpu", "cuda", "tpu")

Function = Callable[[Any], Any]


def export(settings: ExportSettings) -> None:
    if str(settings.output).endswith((".json", ".jsonl")):
        raise RunError("--output must name a model's file, such as model.onnx or model.jax")
    metadata_path = writable(f"{settings.output}.json", _is_our_metadata)
    path = writable(str(settings.output), listed_in(metadata_path))
    model = open_workdir(settings, **_EXACT)
    plain = open_workdir(settings, **_EXACT, implementation="plain")
    plain.network.set_attributes(Network, decoder=None, raise_if_not_found=False)
    outputs = model.predictor.outputs
    function = functools.partial(served_outputs, plain)
    if path.suffix.lower() == ".onnx":
        content, exported = _to_onnx(function, model.image_shape, list(outputs))
    else:
        content, exported = _to_jax(function, model.image_shape)
    difference = _checked_error(model, exported)
    metadata = {
        "class_names": model.class_names,
        "multi_label": model.multi_label,
        "image_shape": model.image_shape,
        **_about_input(model),
        "pixel_range": model.pixel_range,
        "nodata": model.decoding.nodata,
        "outputs": [f"{name}: [batch, {axes}]" for name, axes in outputs.items()],
    } | listing({path: content})
    write_together({path: content, metadata_path: json.dumps(metadata, indent=2).encode() + b"\n"})
    say(f"Wrote {path} and {path}.json. Its scores are within {difference:.0e} of the model's")


def _is_our_metadata(path: Path) -> bool:
    return json_keys(path) >= {"class_names", "image_shape", "input", "outputs"}


def _about_input(model: TrainedModel) -> dict[str, str]:
    if model.kind is Kind.SERIES:
        return {
            "input": "images: float32 series in their own units, [batch, length, channels]",
            "resize": "pad the end with NaN to image_shape. The model applies pixel_range itself",
        }
    size = "stretch to image_shape with Pillow's BICUBIC filter"
    size = "cut into overlapping tiles of image_shape" if model.kind.is_tiled else size
    scale = "bring the ends of pixel_range to 0 and 1, or else divide by the value of white"
    return {
        "input": "images: float32 in 0..1, [batch, height, width, channels]",
        "resize": f"{size}, then {scale}. Pixels without a value are 0",
    }


def _to_jax(function: Function, shape: tuple[int, ...]) -> tuple[bytes, Function]:
    """Returns the file's contents, and a function that runs the exported model."""
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), jnp.float32)
    try:
        with jax.default_matmul_precision("highest"):
            content = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(images).serialize()
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise RunError(
            "the model must take any batch size to be exported: in your own code, write x.shape[0] "
            f"for len(x) ({one_line(error)})"
        ) from error
    return bytes(content), jax.export.deserialize(content).call


def _to_onnx(
    function: Function, shape: tuple[int, ...], outputs: list[str]
) -> tuple[bytes, Function]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of every unnamed size.
    try:
        jax2onnx, runtime = map(importlib.import_module, ("jax2onnx", "onnxruntime"))
    except ImportError as error:
        raise RunError(
            f'ONNX needs the "onnx" extra: pip install -e ".[onnx]" ({error})'
        ) from error
    # The converter replaces much of JAX and Flax while it traces. Tracing one example beforehand,
    # without jit, hands it only primitives, and no loop.
    with jax.disable_jit():
        jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, jnp.float32))
    batched = jax.vmap(jaxpr_as_fun(jaxpr))
    try:
        names = {"input_names": ["images"], "output_names": outputs}
        content = jax2onnx.to_onnx(batched, [("batch", *shape)], **names).SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # The converter and the runtime raise many types.
        cure = "give an --output that ends in .jax"
        raise RunError(f"ONNX cannot hold the model ({one_line(error)}): {cure}") from error
    return content, lambda images: session.run(None, {"images": images})


def _checked_error(model: TrainedModel, exported: Function) -> float:
    """Returns the export's largest error on noise, at two batch sizes. Raises if it is large."""
    images = np.random.default_rng(0).random((5, *model.image_shape))
    images = (images.T * np.linspace(1, 0, len(images))).T
    if model.kind is Kind.SERIES:
        low, high = np.array(model.pixel_range)
        images = low + (high - low) * images
        images[1, 1 + images.shape[1] // 2 :] = np.nan
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(lambda x: served_outputs(x, images)[0])(model))
    single = np.ascontiguousarray(images, np.float32)
    difference = float(np.max([abs(exported(single[:n])[0] - expected[:n]).max() for n in (1, 5)]))
    if not difference < _TOLERANCE:
        cause = ". Its input is float32, which may be too coarse for these series' offset"
        raise RunError(
            f"the export differs from the model by {difference:.1e}, so none is written"
            + (cause if model.kind is Kind.SERIES else "")
        )
    return difference
