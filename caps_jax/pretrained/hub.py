"""The files of --stem=hf:REPOSITORY, from the Hugging Face hub or from a local folder."""

import functools
import hashlib
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.extensions.names import HUB
from caps_jax.pretrained.backbone import ARCHITECTURES, Backbone, key_of
from caps_jax.pretrained.parts import About
from caps_jax.support.errors import RunError, one_line, some_of

_WEIGHTS = "model.safetensors"


def about(stem: str) -> About:
    """All that is needed to build it, and a digest of its weights."""
    try:
        config = _json(stem, "config.json")
        for name, architecture in ARCHITECTURES.items():
            if found := architecture.describe(config, functools.partial(_json, stem)):
                path = _file(stem, _WEIGHTS)
                digest = _digest(path, path.stat().st_mtime_ns)
                return {"architecture": name} | found | {"digest": digest}
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise RunError(f"the files of {stem} are not as published ({one_line(error)})") from error
    known = "; ".join(x.KNOWN for x in ARCHITECTURES.values())
    raise RunError(f"{stem} is none of the architectures that can be a stem: {known}")


def weights(stem: str, backbone: Backbone) -> dict[str, np.ndarray]:
    """The published values of a backbone's `weights`."""
    path, safetensors = _file(stem, _WEIGHTS), importlib.import_module("safetensors.numpy")
    try:
        stored = safetensors.load_file(path)
    except Exception as error:  # Its own type is not public.
        raise RunError(f"{path} cannot be read ({one_line(error)})") from error
    shapes = {name: backbone.weights[key_of(name)].shape for name in backbone.names}
    if unfit := [name for name, shape in shapes.items() if np.shape(stored.get(name)) != shape]:
        raise RunError(f"{path} does not fit its config.json, in {some_of(unfit, 3)}")
    return {key_of(name): stored[name].astype(np.float32) for name in shapes}


def _json(stem: str, name: str) -> Any:
    return json.loads(_file(stem, name).read_bytes())


def _file(stem: str, name: str) -> Path:
    source = stem.removeprefix(HUB)
    if not (folder := Path(source).expanduser()).is_dir():
        return _download(source, name)
    if not (folder / name).is_file():
        raise RunError(f"the stem's folder {folder} has no {name}")
    return folder / name


@functools.cache
def _download(repository: str, name: str) -> Path:
    """The hub's client keeps a cache, and uses that without a network."""
    try:
        return Path(importlib.import_module("huggingface_hub").hf_hub_download(repository, name))
    except Exception as error:  # It passes on those of its HTTP library.
        raise RunError(
            f"{repository} is no folder, and its {name} cannot be had from the Hugging Face hub. "
            f"Without a network, give --stem a folder with its files ({one_line(error)})"
        ) from error


@functools.cache
def _digest(path: Path, _changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
