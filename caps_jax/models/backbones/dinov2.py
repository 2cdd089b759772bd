"""DINOv2 (Oquab et al., 2023), from the files of Hugging Face's transformers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.capsules import upcast
from caps_jax.models.backbones.parts import BackboneConfig, TorchLayers

KNOWN = "DINOv2 small, base and large"

_CUBIC = -0.75  # PyTorch's coefficient of bicubic interpolation. JAX's is -0.5.


def describe(config: dict[str, Any], read: Callable[[str], Any]) -> BackboneConfig | None:
    """Returns the backbone's description, or None if `config` is not a supported DINOv2.

    `config` is the content of config.json, and `read(name)` loads another of the model's JSON
    files.
    """
    has_gelu_mlp = not config.get("use_swiglu_ffn") and config.get("hidden_act") == "gelu"
    if config.get("model_type") != "dinov2" or not has_gelu_mlp:
        return None
    preprocessor = read("preprocessor_config.json")
    return {
        "title": "DINOv2",
        "width": config["hidden_size"],
        "hidden": int(config["hidden_size"] * config["mlp_ratio"]),
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "epsilon": config["layer_norm_eps"],
        "positions": config["image_size"] // config["patch_size"],
        "multiple": config["patch_size"],
        "side": preprocessor["crop_size"]["height"],
        "mean": preprocessor["image_mean"],
        "std": preprocessor["image_std"],
    }


def features(about: BackboneConfig, parts: TorchLayers, images: Array) -> Array:
    """Returns the last layer's patch tokens as a feature map, `[B, H', W', width]`."""
    patch, width = about["multiple"], about["width"]
    rows, columns = (side // patch for side in images.shape[1:3])
    x = images[:, : rows * patch, : columns * patch].reshape(-1, rows, patch, columns, patch, 3)
    x = x.transpose(0, 1, 3, 5, 2, 4).reshape(-1, rows * columns, 3 * patch**2)
    x = parts.linear("embeddings.patch_embeddings.projection", x, width, 3, patch, patch)
    cls_token = parts.weight("embeddings.cls_token", 1, 1, width).astype(x.dtype)
    x = jnp.concatenate([jnp.broadcast_to(cls_token, (x.shape[0], 1, width)), x], 1)
    x += _position_embeddings(about, parts, rows, columns).astype(x.dtype)
    for name in (f"encoder.layer.{n}" for n in range(about["depth"])):
        y = parts.layer_norm(f"{name}.norm1", x, about["epsilon"])
        y = _attention(parts, f"{name}.attention", y, about["heads"])
        x += y * parts.per_channel(f"{name}.layer_scale1.lambda1", y)
        y = parts.layer_norm(f"{name}.norm2", x, about["epsilon"])
        y = parts.linear(f"{name}.mlp.fc1", y, about["hidden"])
        gelu = y * (1 + jax.lax.erf(y * 0.5**0.5)) / 2
        y = parts.linear(f"{name}.mlp.fc2", gelu, width)
        x += y * parts.per_channel(f"{name}.layer_scale2.lambda1", y)
    x = parts.layer_norm("layernorm", x, about["epsilon"])
    return x[:, 1:].reshape(-1, rows, columns, width)


def _attention(parts: TorchLayers, name: str, x: Array, heads: int) -> Array:
    tokens, width = x.shape[1:]
    q, k, v = (
        parts.linear(f"{name}.attention.{role}", x, width)
        .reshape(-1, tokens, heads, width // heads)
        .swapaxes(1, 2)
        for role in ("query", "key", "value")
    )
    logits = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k, precision=parts.precision)
    weights = jax.nn.softmax(upcast(logits)).astype(x.dtype)
    y = jnp.einsum("bhqk,bhkd->bhqd", weights, v, precision=parts.precision)
    return parts.linear(f"{name}.output.dense", y.swapaxes(1, 2).reshape(-1, tokens, width), width)


def _position_embeddings(
    about: BackboneConfig, parts: TorchLayers, rows: int, columns: int
) -> Array:
    """Returns the position embeddings, resized to a grid of `rows` by `columns` patches."""
    side, width = about["positions"], about["width"]
    table = parts.weight("embeddings.position_embeddings", 1, 1 + side**2, width)
    resize = np.kron(_bicubic(rows, side), _bicubic(columns, side)).astype(np.float32)
    resized = jnp.matmul(resize, table[0, 1:], precision="highest")
    return jnp.concatenate([table[0, :1], resized])[None]


def _bicubic(new: int, old: int) -> np.ndarray:
    """Returns the `[new, old]` matrix of PyTorch's bicubic resize with `align_corners=False`."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    # These are the two pieces of the cubic kernel, for distances up to 1 and up to 2.
    near = ((_CUBIC + 2) * d - _CUBIC - 3) * d**2 + 1
    far = _CUBIC * (((d - 5) * d + 8) * d - 4)
    return np.einsum("nt,nto->no", np.where(d <= 1, near, far), np.eye(old)[taps.clip(0, old - 1)])
