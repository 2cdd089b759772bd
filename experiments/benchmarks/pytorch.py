"""The paper's network in plain PyTorch, under torch.compile. It needs the `benchmark` extra."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.data.dataset import Split


def squash(s: Tensor) -> Tensor:
    squares = s.square().sum(-1, keepdim=True)
    return s * squares.sqrt() / (1 + squares)


def route(u: Tensor, w: Tensor, iters: int) -> Tensor:
    """Products and sums, not matmuls, in the loop: the compiler fuses those."""
    votes = torch.einsum("bid,ijdo->bijo", u, w)
    logits = torch.zeros_like(votes[..., 0])
    for r in range(iters):
        v = squash((logits.softmax(2)[..., None] * votes).sum(1))
        if r < iters - 1:
            logits = logits + (votes * v[:, None]).sum(-1)
    return v


class CapsNet(nn.Module):
    """Starts from a `caps_jax.CapsNet`'s weights, so that the two losses can be compared."""

    def __init__(self, weights: dict[str, Any], primary_gain: float, iters: int) -> None:
        super().__init__()
        self.conv = _like(weights["conv"], stride=1)
        self.primary = _like(weights["primary"]["conv"], stride=2)
        self.w = nn.Parameter(torch.tensor(weights["classes"]["kernel"]))
        self.decoder = nn.ModuleList(map(_like, weights["decoder"]["layers"].values()))
        self.primary_gain, self.iters = primary_gain, iters

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of `[B, C, H, W]` images."""
        s = self.primary_gain * self.primary(self.conv(images).relu())
        u = squash(s.permute(0, 2, 3, 1).reshape(len(s), len(self.w), -1))
        v = route(u, self.w, self.iters)
        lengths, targets = v.norm(dim=-1), functional.one_hot(labels, v.shape[1]).float()
        margin = targets * (0.9 - lengths).relu() ** 2
        margin = margin + 0.5 * (1 - targets) * (lengths - 0.1).relu() ** 2
        x = (v * targets[..., None]).flatten(1)
        for layer in self.decoder[:-1]:
            x = layer(x).relu()
        errors = self.decoder[-1](x).sigmoid() - images.permute(0, 2, 3, 1).flatten(1)
        return (margin.sum() + 0.0005 * errors.square().sum()) / len(images)


def routing_gradients(
    u: np.ndarray, w: np.ndarray, dv: np.ndarray, iters: int, device: str
) -> Callable[[], Any]:
    """A function that returns the parents and the gradients of `u` and `w`."""
    inputs = [torch.tensor(x, device=device, requires_grad=True) for x in (u, w)]
    cotangent, compiled = torch.tensor(dv, device=device), torch.compile(route)

    def run() -> tuple[Tensor, ...]:
        v = compiled(inputs[0], inputs[1], iters)
        gradients = torch.autograd.grad(v, inputs, cotangent)
        torch.get_device_module(device).synchronize()
        return v.detach(), *gradients

    return run


def training_step(model: CapsNet, batch: Split, device: str) -> Callable[[], float]:
    """A function that takes one Adam step on the batch, and returns the loss before it."""
    model = model.to(device)
    optimizer, compiled = torch.optim.Adam(model.parameters(), fused=True), torch.compile(model)
    images = torch.tensor(batch.images, device=device).permute(0, 3, 1, 2) / 255
    labels = torch.tensor(batch.labels, device=device).long()

    def run() -> float:
        optimizer.zero_grad()
        loss = compiled(images, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run


def device_for(platform: str) -> str | None:
    """PyTorch's name for the device that JAX is on, or None if it cannot use that device."""
    return {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(platform)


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
