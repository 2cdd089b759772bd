"""The networks in plain PyTorch, with channels last.

Each starts from the weights of its `caps_jax` twin, so that losses and gradients can be compared.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from caps_jax.training.config import Config
from experiments.benchmarks.pytorch.routings import exponential_squash, route, squash

Weights = dict[Any, Any]


class Network(nn.Module):
    """Class capsules, a decoder and the loss. A subclass makes the children."""

    bias: Any  # of the primary capsules

    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__()
        self.w = _parameter(weights["classes"]["kernel"])
        prior = weights["classes"].get("learnt", {}).get("prior")
        self.prior = None if prior is None else _parameter(prior)
        self.decoder = nn.ModuleList(map(_like, weights["decoder"]["layers"].values()))
        self.config = config

    def primary_capsules(self, images: Tensor) -> Tensor:
        """`[B, I, D]`, for `[B, C, H, W]` images."""
        raise NotImplementedError

    def capsules(self, images: Tensor) -> Tensor:
        u, config = self.primary_capsules(images), self.config
        return route(u, self.w, config.routing_iters, config.routing, self.prior)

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
        return (margin.sum() + 0.392 / errors.shape[1] * errors.square().sum()) / len(images)


class CapsNet(Network):
    """With the paper's stem, or the one for photos."""

    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__(weights, config)
        self.paper, stem = config.stem == "paper", weights["stem"]
        self.stem = _like(stem["conv"], 1) if self.paper else _downsampling(stem["blocks"])
        self.primary = _like(weights["primary"]["conv"], 2 if self.paper else 1)
        self.bias = self.primary.bias

    def primary_capsules(self, images: Tensor) -> Tensor:
        config = self.config
        x = (
            (config.conv_gain * self.stem(images)).relu()
            if self.paper
            else self.stem(2 * images - 1)
        )
        s = config.primary_gain * self.primary(x)
        return squash(s.permute(0, 2, 3, 1).reshape(len(s), -1, config.primary_dim))


class EfficientCapsNet(Network):
    """At MNIST's strides."""

    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__(weights, config)
        self.stem = nn.Sequential()
        for conv, stride in zip(weights["stem"]["convs"].values(), (1, 1, 1, 2), strict=True):
            norm = nn.BatchNorm2d(len(conv["bias"]))
            self.stem.extend([_like(conv, stride), nn.ReLU(inplace=True), norm])
        self.kernel, self.bias = _parameter(weights["kernel"]), _parameter(weights["bias"])

    def primary_capsules(self, images: Tensor) -> Tensor:
        s = (self.stem(images).permute(0, 2, 3, 1) * self.kernel).sum((1, 2)) + self.bias
        return exponential_squash(s.unflatten(1, (-1, self.config.primary_dim)))


NETWORKS: dict[str, type[Network]] = {"capsnet": CapsNet, "efficient": EfficientCapsNet}


def _downsampling(blocks: Weights) -> nn.Sequential:
    """For even sides, where a stride of 2 pads only below and to the right."""
    layers = nn.Sequential()
    for n, block in blocks.items():
        conv = _like(block["conv"], 1, padding=1) if n % 2 else _like(block["conv"], 2)
        norm = nn.GroupNorm(1, len(block["conv"]["bias"]), eps=1e-6)
        padding = [] if n % 2 else [nn.ZeroPad2d((0, 1, 0, 1))]
        layers.extend([*padding, conv, norm, nn.ReLU(inplace=True)])
    return layers


def _parameter(x: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(x))


def _like(weights: Weights, stride: int | None = None, padding: int = 0) -> nn.Conv2d | nn.Linear:
    """A Flax layer as a PyTorch one: a convolution if there is a stride, and otherwise linear."""
    kernel = torch.tensor(weights["kernel"])
    layer: nn.Conv2d | nn.Linear
    if stride:
        layer = nn.Conv2d(kernel.shape[2], kernel.shape[3], len(kernel), stride, padding)
        kernel = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    else:
        layer, kernel = nn.Linear(*kernel.shape), kernel.T.contiguous()
    layer.weight, layer.bias = nn.Parameter(kernel), _parameter(weights["bias"])
    return layer
