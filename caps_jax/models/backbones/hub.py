"""Reads the files of --stem=hf:REPOSITORY, from the Hugging Face hub or from a local folder."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.numpy

from caps_jax.models.backbones.backbone import ARCHITECTURES, Backbone, key_of
from caps_jax.models.backbones.parts import BackboneConfig
from caps_jax.support.errors import RunError, one_line, some_of

PREFIX = "hf:"

_WEIGHTS = "model.safetensors"


def is_pretrained(stem: object) -> bool:
    return isinstance(stem, str) and stem.startswith(PREFIX)


def describe(stem: str) -> BackboneConfig:
    """Returns all that is needed to build the stem's `Backbone`, and a digest of its weights."""
    try:
        config = _json(stem, "config.json")
        for name, architecture in ARCHITECTURES.items():
            spec = architecture.describe(config, functools.partial(_json, stem))
            if spec:
                path = _file(stem, _WEIGHTS)
                digest = _digest(path, path.stat().st_mtime_ns)
                return {"architecture": name} | spec | {"digest": digest}
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise RunError(f"the files of {stem} are not as published ({one_line(error)})") from error
    known = "; ".join(x.KNOWN for x in ARCHITECTURES.values())
    raise RunError(f"{stem} is none of the architectures that can be a stem: {known}")


def weights(stem: str, backbone: Backbone) -> dict[str, np.ndarray]:
    """Returns the published values of `backbone.weights`."""
    path = _file(stem, _WEIGHTS)
    try:
        stored = safetensors.numpy.load_file(path)
    except Exception as error:  # The type of safetensors's error is not public.
        raise RunError(f"{path} cannot be read ({one_line(error)})") from error
    shapes = {name: backbone.weights[key_of(name)].shape for name in backbone.names}
    wrong = [name for name, shape in shapes.items() if np.shape(stored.get(name, 0)) != shape]
    if wrong:
        raise RunError(f"{path} does not fit its config.json, in {some_of(wrong, 3)}")
    return {key_of(name): stored[name].astype(np.float32) for name in shapes}


def _json(stem: str, name: str) -> Any:
    return json.loads(_file(stem, name).read_bytes())


def _file(stem: str, name: str) -> Path:
    source = stem.removeprefix(PREFIX)
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return _download(source, name)
    if not (folder / name).is_file():
        raise RunError(f"the stem's folder {folder} has no {name}")
    return folder / name


@functools.cache
def _download(repository: str, name: str) -> Path:
    """Returns a file from the hub's cache, which also works offline, or else downloads it."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # The client passes on the errors of its HTTP library.
        raise RunError(
            f"{repository} is no folder, and its {name} cannot be had from the Hugging Face hub. "
            f"Without a network, give --stem a folder with its files ({one_line(error)})"
        ) from error


@functools.cache
def _digest(path: Path, _mtime: int) -> str:
    """Hashes a file. `_mtime` is only part of the cache's key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
