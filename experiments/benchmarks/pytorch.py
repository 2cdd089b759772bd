"""The paper's network in plain PyTorch, under torch.compile. It needs the `benchmark` extra."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.data.dataset import Split
from experiments.training.config import Config

# PyTorch's name for the device that JAX is on, or None if it cannot use that device.
DEVICE = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(
    jax.default_backend()
)


def squash(s: Tensor) -> Tensor:
    squares = s.square().sum(-1, keepdim=True)
    return s * squares.sqrt() / (1 + squares)


def route(u: Tensor, w: Tensor, iters: int) -> Tensor:
    """Products and sums, not matmuls, in the loop: the compiler fuses those."""
    votes = torch.einsum("bptd,tjdo->bptjo", u.unflatten(1, (-1, len(w))), w).flatten(1, 2)
    logits = torch.zeros_like(votes[..., 0])
    for r in range(iters):
        v = squash((logits.softmax(2)[..., None] * votes).sum(1))
        if r < iters - 1:
            logits = logits + (votes * v[:, None]).sum(-1)
    return v


class CapsNet(nn.Module):
    """Starts from a `caps_jax.CapsNet`'s weights, so that the two losses can be compared."""

    def __init__(self, weights: dict[str, Any], config: Config) -> None:
        super().__init__()
        self.conv = _like(weights["stem"]["conv"], stride=1)
        self.primary = _like(weights["primary"]["conv"], stride=2)
        self.w = nn.Parameter(torch.tensor(weights["classes"]["kernel"]))
        self.decoder = nn.ModuleList(map(_like, weights["decoder"]["layers"].values()))
        self.config = config

    def capsules(self, images: Tensor) -> Tensor:
        """The class capsules of `[B, C, H, W]` images."""
        features = (self.config.conv_gain * self.conv(images)).relu()
        s = self.config.primary_gain * self.primary(features)
        u = squash(s.permute(0, 2, 3, 1).reshape(len(s), len(self.w), -1))
        return route(u, self.w, self.config.routing_iters)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """The mean loss."""
        v = self.capsules(images)
        lengths, targets = v.norm(dim=-1), functional.one_hot(labels, v.shape[1]).float()
        margin = targets * (0.9 - lengths).relu() ** 2
        margin = margin + 0.5 * (1 - targets) * (lengths - 0.1).relu() ** 2
        x = (v * targets[..., None]).flatten(1)
        for layer in self.decoder[:-1]:
            x = layer(x).relu()
        errors = self.decoder[-1](x).sigmoid() - images.permute(0, 2, 3, 1).flatten(1)
        return (margin.sum() + 0.0005 * errors.square().sum()) / len(images)


def routing(
    u: np.ndarray, w: np.ndarray, iters: int, gradients: bool
) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """A function of the parents' gradient: it returns them and, if asked, du and dw."""
    inputs, compiled = [to_torch(x).requires_grad_(gradients) for x in (u, w)], _compile(route)

    def run(dv: Tensor) -> tuple[Tensor, ...]:
        v = compiled(inputs[0], inputs[1], iters)
        return (v, *torch.autograd.grad(v, inputs, dv)) if gradients else (v,)

    return run


def training_step(model: CapsNet, batch: Split, dtype: str) -> Callable[[], Tensor]:
    """A function that takes one Adam step on the batch, and returns the loss before it."""
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), fused=True)
    images, labels, compiled = _images(batch), to_torch(batch.labels).long(), _compile(model)

    def run() -> Tensor:
        optimizer.zero_grad()
        with _autocast(dtype):
            loss = compiled(images, labels)
        loss.backward()
        optimizer.step()
        return loss

    return run


def inference(model: CapsNet, batch: Split, dtype: str) -> Callable[[], Tensor]:
    """A function that returns the lengths of the batch's class capsules."""
    model, images = model.to(DEVICE).eval(), _images(batch)
    compiled = _compile(lambda images: model.capsules(images).norm(dim=-1))

    def run() -> Tensor:
        with torch.inference_mode(), _autocast(dtype):
            return compiled(images)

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


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Each shape gets code of its own, and TF32 is allowed where JAX allows it."""
    highest = DEVICE == "cpu" or jax.default_matmul_precision.value == "highest"
    torch.set_float32_matmul_precision("highest" if highest else "high")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = not highest, True
    torch.compiler.reset()  # or its limit on recompiling would leave later workloads uncompiled
    return torch.compile(function, dynamic=False, fullgraph=True)


def _autocast(dtype: str) -> Any:
    return torch.autocast(str(DEVICE), torch.bfloat16, enabled=dtype == "bfloat16")


def _images(batch: Split) -> Tensor:
    return to_torch(batch.images).permute(0, 3, 1, 2) / 255


def _like(weights: dict[str, np.ndarray], stride: int | None = None) -> nn.Module:
    """A Flax layer as a PyTorch one: a convolution if there is a stride, and otherwise linear."""
    kernel = torch.tensor(weights["kernel"])
    layer: nn.Conv2d | nn.Linear
    if stride:
        layer = nn.Conv2d(kernel.shape[2], kernel.shape[3], len(kernel), stride)
        kernel = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    else:
        layer, kernel = nn.Linear(*kernel.shape), kernel.T.contiguous()
    layer.weight, layer.bias = nn.Parameter(kernel), nn.Parameter(torch.tensor(weights["bias"]))
    return layer
