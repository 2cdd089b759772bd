"""The benchmark's baselines in plain PyTorch. They need the `benchmark` extra.

Each network starts from the weights of its `caps_jax` twin, so that results can be compared.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from caps_jax.config.settings import Config
from caps_jax.data.dataset import Split
from caps_jax.racing.layer import Layer
from caps_jax.racing.measure import Built, Contender

Weights = dict[Any, Any]

# PyTorch's name for the device that JAX is on, or None if it cannot use that device.
DEVICE = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(
    jax.default_backend()
)


def squash(s: Tensor) -> Tensor:
    squares = s.square().sum(-1, keepdim=True)
    return s * squares.sqrt() / (1 + squares)


def exponential_squash(s: Tensor) -> Tensor:
    length = s.norm(dim=-1, keepdim=True)
    return -torch.expm1(-length) * s / length


class _CompiledVotes:
    """Routes by products and sums, which the compiler fuses. Logits are `[B, I, J]`."""

    def __init__(self, u: Tensor, w: Tensor) -> None:
        self.votes = torch.einsum("bptd,tjdo->bptjo", u.unflatten(1, (-1, len(w))), w).flatten(1, 2)

    def sums(self, logits: Tensor, prior: Tensor | None = None) -> Tensor:
        couplings = logits.softmax(2) if prior is None else logits.softmax(2) + prior
        return (couplings[..., None] * self.votes).sum(1)

    def agreement(self, v: Tensor) -> Tensor:
        return (self.votes * v[:, None]).sum(-1)


class _EagerVotes:
    """Routes by batched matmuls, which make no array of the votes' size. Logits are `[B, J, I]`."""

    def __init__(self, u: Tensor, w: Tensor) -> None:
        votes = torch.einsum("bptd,tjdo->bjpto", u.unflatten(1, (-1, len(w))), w)
        self.votes = votes.flatten(2, 3).contiguous()

    def sums(self, logits: Tensor, prior: Tensor | None = None) -> Tensor:
        couplings = logits.softmax(1) if prior is None else logits.softmax(1) + prior.T
        return (couplings[:, :, None] @ self.votes)[:, :, 0]

    def agreement(self, v: Tensor) -> Tensor:
        return (self.votes @ v[..., None])[..., 0]


def route(u: Tensor, w: Tensor, iters: int, routing: str, prior: Tensor | None = None) -> Tensor:
    """Routes `u [B, I, D]` with `w [T, J, D, O]`. `prior` is self-attention's, `[I, J]`."""
    stored = _CompiledVotes(u, w) if torch.compiler.is_compiling() else _EagerVotes(u, w)
    logits, parents, out_dim = torch.zeros_like(stored.votes[..., 0]), w.shape[1], w.shape[3]
    if routing == "self_attention":
        logits = stored.agreement(stored.sums(logits) * (parents / out_dim**0.5))
        return exponential_squash(stored.sums(logits, prior))
    if routing == "inverted_attention":
        for _ in range(iters - 1):
            v = functional.layer_norm(stored.sums(logits), (out_dim,))
            logits = stored.agreement(v / out_dim**0.5)
        return functional.layer_norm(stored.sums(logits), (out_dim,))
    for _ in range(iters - 1):  # Uniform routing is dynamic routing with one iteration.
        logits = logits + stored.agreement(squash(stored.sums(logits)))
    return squash(stored.sums(logits))


class Network(nn.Module):
    """The class capsules, the decoder and the loss. A subclass makes the primary capsules."""

    bias: Any  # the primary capsules' bias

    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__()
        self.w = _parameter(weights["classes"]["kernel"])
        prior = weights["classes"].get("learnt", {}).get("prior")
        self.prior = None if prior is None else _parameter(prior)
        self.decoder = nn.ModuleList(map(_layer, weights["decoder"]["layers"].values()))
        self.config = config

    def primary_capsules(self, images: Tensor) -> Tensor:
        """Maps images `[B, C, H, W]` to capsules `[B, I, D]`."""
        raise NotImplementedError

    def capsules(self, images: Tensor) -> Tensor:
        u, config = self.primary_capsules(images), self.config
        return route(u, self.w, config.routing_iters, config.routing, self.prior)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Returns the mean loss."""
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
    """CapsNet, with the paper's stem or the downsampling stem."""

    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__(weights, config)
        self.paper, stem = config.stem == "paper", weights["stem"]
        self.stem = _layer(stem["conv"], 1) if self.paper else _downsampling_stem(stem["blocks"])
        self.primary = _layer(weights["primary"]["conv"], 2 if self.paper else 1)
        self.bias = self.primary.bias

    def primary_capsules(self, images: Tensor) -> Tensor:
        config, stem = self.config, self.stem
        x = (config.conv_gain * stem(images)).relu() if self.paper else stem(2 * images - 1)
        s = config.primary_gain * self.primary(x)
        return squash(s.permute(0, 2, 3, 1).reshape(len(s), -1, config.primary_dim))


class EfficientCapsNet(Network):
    """Efficient-CapsNet, with the strides that it has on MNIST."""

    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__(weights, config)
        self.stem = nn.Sequential()
        for conv, stride in zip(weights["stem"]["convs"].values(), (1, 1, 1, 2), strict=True):
            norm = nn.BatchNorm2d(len(conv["bias"]))
            self.stem.extend([_layer(conv, stride), nn.ReLU(inplace=True), norm])
        self.kernel, self.bias = _parameter(weights["kernel"]), _parameter(weights["bias"])

    def primary_capsules(self, images: Tensor) -> Tensor:
        s = (self.stem(images).permute(0, 2, 3, 1) * self.kernel).sum((1, 2)) + self.bias
        return exponential_squash(s.unflatten(1, (-1, self.config.primary_dim)))


NETWORKS: dict[str, type[Network]] = {"capsnet": CapsNet, "efficient": EfficientCapsNet}


def routing(layer: Layer, arrays: list[np.ndarray], check_dv: np.ndarray, gradients: bool) -> Built:
    """Compiles a layer. It is timed on u, w and dv in `arrays`, and checked with `check_dv`."""
    u, w = (_to_torch(x).requires_grad_(gradients) for x in arrays[:2])
    timed_dv, compiled = _to_torch(arrays[2]), _compile(route)

    def run(dv: Tensor = timed_dv) -> tuple[Tensor, ...]:
        v = compiled(u, w, layer.passes, layer.routing)
        return (v, *torch.autograd.grad(v, (u, w), dv)) if gradients else (v,)

    return Contender(run, _wait), [_to_numpy(x) for x in run(_to_torch(check_dv))]


def network(weights: Weights, config: Config, batch: Split, training: bool, eager: bool) -> Built:
    """Builds a network's training step, or else its inference, on one batch."""
    model = NETWORKS[config.model](weights, config).to(DEVICE).train(training)
    images = _to_torch(batch.images).permute(0, 3, 1, 2) / 255
    labels = _to_torch(batch.labels).long()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    forward = _compile(model if training else lambda x: model.capsules(x).norm(dim=-1), eager)
    autocast = torch.autocast(str(DEVICE), torch.bfloat16, enabled=config.dtype == "bfloat16")

    def step() -> list[Any]:
        """Returns the loss before the step, and the gradients that are checked."""
        optimizer.zero_grad()
        with autocast:
            loss = forward(images, labels)
        loss.backward()
        optimizer.step()
        return [loss, model.w.grad, model.bias.grad]

    def infer() -> list[Any]:
        with torch.inference_mode(), autocast:
            return [forward(images)]

    run = step if training else infer
    return Contender(run, _wait), [_to_numpy(x) for x in run()]


def matmul(side: int, dtype: str) -> Contender:
    x = torch.randn(side, side, device=DEVICE, dtype=getattr(torch, dtype))
    return Contender(lambda: x @ x, _wait)


def _to_torch(x: np.ndarray) -> Tensor:
    """Converts an array through float32, since PyTorch does not know NumPy's bfloat16."""
    return torch.tensor(x.astype(np.float32)).to(DEVICE, getattr(torch, x.dtype.name))


def _to_numpy(x: Tensor) -> np.ndarray:
    return x.detach().float().cpu().numpy()


def _wait(_: object) -> None:
    torch.get_device_module(DEVICE).synchronize()


def _compile(function: Callable[..., Tensor], eager: bool = False) -> Callable[..., Tensor]:
    """Compiles a function for fixed shapes, unless `eager`. TF32 is allowed where JAX allows it."""
    highest = DEVICE == "cpu" or jax.default_matmul_precision.value == "highest"
    torch.set_float32_matmul_precision("highest" if highest else "high")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = not highest, True
    if eager:
        return function
    torch.compiler.reset()  # or its limit on recompiling would leave later workloads uncompiled
    return torch.compile(function, dynamic=False, fullgraph=True)


def _downsampling_stem(blocks: Weights) -> nn.Sequential:
    """Converts the stem, for even sides. There a stride of 2 pads only below and to the right."""
    layers = nn.Sequential()
    for n, block in blocks.items():
        conv = _layer(block["conv"], 1, padding=1) if n % 2 else _layer(block["conv"], 2)
        norm = nn.GroupNorm(1, len(block["conv"]["bias"]), eps=1e-6)
        padding = [] if n % 2 else [nn.ZeroPad2d((0, 1, 0, 1))]
        layers.extend([*padding, conv, norm, nn.ReLU(inplace=True)])
    return layers


def _parameter(x: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(x))


def _layer(weights: Weights, stride: int | None = None, padding: int = 0) -> nn.Conv2d | nn.Linear:
    """Converts a Flax layer: to a convolution if there is a stride, and otherwise to a linear."""
    kernel = torch.tensor(weights["kernel"])
    layer: nn.Conv2d | nn.Linear
    if stride:
        layer = nn.Conv2d(kernel.shape[2], kernel.shape[3], len(kernel), stride, padding)
        kernel = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    else:
        layer, kernel = nn.Linear(*kernel.shape), kernel.T.contiguous()
    layer.weight, layer.bias = nn.Parameter(kernel), _parameter(weights["bias"])
    return layer
