"""Runs the benchmark's peers in PyTorch. It needs the `benchmark` extra."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from caps_jax.data.dataset import Split
from caps_jax.racing.layer import Layer
from caps_jax.training.config import Config
from experiments.benchmarks.pytorch.networks import NETWORKS, Weights
from experiments.benchmarks.pytorch.routings import route

# PyTorch's name for the device that JAX is on, or None if it cannot use that device.
DEVICE = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(
    jax.default_backend()
)


def routing(
    u: np.ndarray, w: np.ndarray, layer: Layer, gradients: bool
) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """A function of the parents' gradient: it returns them and, if asked, du and dw."""
    inputs, compiled = [to_torch(x).requires_grad_(gradients) for x in (u, w)], _compile(route)

    def run(dv: Tensor) -> tuple[Tensor, ...]:
        v = compiled(inputs[0], inputs[1], layer.passes, layer.routing)
        return (v, *torch.autograd.grad(v, inputs, dv)) if gradients else (v,)

    return run


def training_step(
    weights: Weights, config: Config, batch: Split, eager: bool
) -> Callable[[], list[Any]]:
    """A function that takes one Adam step on the batch.

    It returns the loss before the step, and the gradients of the vote matrices and of the primary
    capsules' bias.
    """
    model = NETWORKS[config.model](weights, config).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    images, labels, loss_of = _images(batch), to_torch(batch.labels).long(), _compile(model, eager)

    def run() -> list[Any]:
        optimizer.zero_grad()
        with _autocast(config.dtype):
            loss = loss_of(images, labels)
        loss.backward()
        optimizer.step()
        return [loss, model.w.grad, model.bias.grad]

    return run


def inference(
    weights: Weights, config: Config, batch: Split, eager: bool
) -> Callable[[], list[Any]]:
    """A function that returns the lengths of the batch's class capsules."""
    model, images = NETWORKS[config.model](weights, config).to(DEVICE).eval(), _images(batch)
    lengths = _compile(lambda images: model.capsules(images).norm(dim=-1), eager)

    def run() -> list[Any]:
        with torch.inference_mode(), _autocast(config.dtype):
            return [lengths(images)]

    return run


def to_torch(x: np.ndarray) -> Tensor:
    """By way of float32, since PyTorch does not know NumPy's bfloat16."""
    return torch.tensor(x.astype(np.float32)).to(DEVICE, getattr(torch, x.dtype.name))


def to_numpy(x: Tensor) -> np.ndarray:
    return x.detach().float().cpu().numpy()


def matmul(side: int, dtype: str) -> Callable[[], Tensor]:
    x = torch.randn(side, side, device=DEVICE, dtype=getattr(torch, dtype))
    return lambda: x @ x


def wait(_: object) -> None:
    torch.get_device_module(DEVICE).synchronize()


def _compile(function: Callable[..., Tensor], eager: bool = False) -> Callable[..., Tensor]:
    """Each shape gets code of its own, and TF32 is allowed where JAX allows it."""
    highest = DEVICE == "cpu" or jax.default_matmul_precision.value == "highest"
    torch.set_float32_matmul_precision("highest" if highest else "high")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = not highest, True
    if eager:
        return function
    torch.compiler.reset()  # or its limit on recompiling would leave later workloads uncompiled
    return torch.compile(function, dynamic=False, fullgraph=True)


def _autocast(dtype: str) -> Any:
    return torch.autocast(str(DEVICE), torch.bfloat16, enabled=dtype == "bfloat16")


def _images(batch: Split) -> Tensor:
    return to_torch(batch.images).permute(0, 3, 1, 2) / 255
