"""Writes a trained run as one file that runs without this package."""

import dataclasses
import functools
import importlib
import json
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

import caps_jax
from caps_jax.models.network import Network
from caps_jax.serving.predict import served
from caps_jax.serving.settings import SavedRun
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.settings import PATH, setting
from caps_jax.support.writing import writable, write_together
from caps_jax.tasks.table import task_of

_TOLERANCE = 1e-3
_EXACT: dict[str, Any] = {"dtype": "float32", "precision": "highest"}
_RUN_FILES = (
    "config",
    "result",
    "origin",
    "failure",
    "pruned",
    "sweep",
)  # FILE.json would replace them.
_PLATFORMS = ("cpu", "cuda", "tpu")

Function = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(SavedRun):
    output: str | None = setting(None, "The file to write.", PATH, required=True)


def export(settings: Settings) -> None:
    path = writable(str(settings.output))
    if path.name in _RUN_FILES or path.suffix in (".json", ".jsonl"):
        raise RunError("--output must name a model's file, such as model.onnx or model.jax")
    live, plain = settings.open(**_EXACT), settings.open(**_EXACT, implementation="plain")
    plain.network.set_attributes(Network, decoder=None, raise_if_not_found=False)
    outputs = task_of(live).served
    to_onnx = functools.partial(_to_onnx, outputs=list(outputs))
    convert: Any = to_onnx if path.suffix.lower() == ".onnx" else _to_jax
    function = functools.partial(served, plain)
    content, exported = convert(function, live.image_shape)
    difference = _check(live, exported)
    about = {
        "class_names": live.class_names,
        "multi_label": live.multi_label,
        "image_shape": live.image_shape,
        "input": "images: float32 in 0..1, [batch, height, width, channels]",
        "resize": "stretch to image_shape with Pillow's BICUBIC filter, then divide by 255",
        "pixel_range": live.pixel_range,
        "outputs": [f"{name}: [batch, {axes}]" for name, axes in outputs.items()],
    }
    beside = writable(f"{path}.json")
    write_together({beside: json.dumps(about, indent=2).encode() + b"\n", path: content})
    say(f"Wrote {path} and {path}.json. Its scores are within {difference:.0e} of the model's")


def _to_jax(function: Function, shape: tuple[int, ...]) -> tuple[bytes, Function]:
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
        one = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, jnp.float32))
    batched = jax.vmap(jaxpr_as_fun(one))
    try:
        names = {"input_names": ["images"], "output_names": outputs}
        content = jax2onnx.to_onnx(batched, [("batch", *shape)], **names).SerializeToString()
    except Exception as error:  # The converter raises many types.
        raise RunError(f"jax2onnx cannot convert the model: {one_line(error)}") from error
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: session.run(None, {"images": images})


def _check(live: caps_jax.TrainedModel, exported: Function) -> float:
    """The export's largest error, on noise and a black image, at two batch sizes."""
    images = np.random.default_rng(0).random((5, *live.image_shape), np.float32)
    images *= np.linspace(1, 0, len(images), dtype=np.float32)[:, None, None, None]
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(lambda model: served(model, images)[0])(live))
    difference = float(np.max([abs(exported(images[:n])[0] - expected[:n]).max() for n in (1, 5)]))
    if not difference < _TOLERANCE:
        raise RunError(f"the export differs from the model by {difference:.1e}, so none is written")
    return difference
