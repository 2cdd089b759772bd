"""The routings in plain PyTorch, on stored votes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def squash(s: Tensor) -> Tensor:
    squares = s.square().sum(-1, keepdim=True)
    return s * squares.sqrt() / (1 + squares)


def exponential_squash(s: Tensor) -> Tensor:
    length = s.norm(dim=-1, keepdim=True)
    return -torch.expm1(-length) * s / length


class _ForTheCompiler:
    """Products and sums, not matmuls: the compiler fuses those. Logits are `[B, I, J]`."""

    def __init__(self, u: Tensor, w: Tensor) -> None:
        self.votes = torch.einsum("bptd,tjdo->bptjo", u.unflatten(1, (-1, len(w))), w).flatten(1, 2)

    def sums(self, logits: Tensor, prior: Tensor | None = None) -> Tensor:
        couplings = logits.softmax(2) if prior is None else logits.softmax(2) + prior
        return (couplings[..., None] * self.votes).sum(1)

    def agreement(self, v: Tensor) -> Tensor:
        return (self.votes * v[:, None]).sum(-1)


class _Eager:
    """Batched matmuls, which make no array of the votes' size. Logits are `[B, J, I]`."""

    def __init__(self, u: Tensor, w: Tensor) -> None:
        votes = torch.einsum("bptd,tjdo->bjpto", u.unflatten(1, (-1, len(w))), w)
        self.votes = votes.flatten(2, 3).contiguous()

    def sums(self, logits: Tensor, prior: Tensor | None = None) -> Tensor:
        couplings = logits.softmax(1) if prior is None else logits.softmax(1) + prior.T
        return (couplings[:, :, None] @ self.votes)[:, :, 0]

    def agreement(self, v: Tensor) -> Tensor:
        return (self.votes @ v[..., None])[..., 0]


def route(u: Tensor, w: Tensor, iters: int, routing: str, prior: Tensor | None = None) -> Tensor:
    """`u [B, I, D]` and `w [T, J, D, O]` give `[B, J, O]`. `prior` is self-attention's `[I, J]`."""
    stored = _ForTheCompiler(u, w) if torch.compiler.is_compiling() else _Eager(u, w)
    return _WRITTEN[routing](stored, torch.zeros_like(stored.votes[..., 0]), w.shape, iters, prior)


def _dynamic(stored: Any, logits: Tensor, shape: Any, iters: int, prior: Any) -> Tensor:
    for _ in range(iters - 1):
        logits = logits + stored.agreement(squash(stored.sums(logits)))
    return squash(stored.sums(logits))


def _self_attention(stored: Any, logits: Tensor, shape: Any, iters: int, prior: Any) -> Tensor:
    logits = stored.agreement(stored.sums(logits) * (shape[1] / shape[3] ** 0.5))
    return exponential_squash(stored.sums(logits, prior))


def _inverted_attention(stored: Any, logits: Tensor, shape: Any, iters: int, prior: Any) -> Tensor:
    for _ in range(iters - 1):
        v = functional.layer_norm(stored.sums(logits), (shape[3],))
        logits = stored.agreement(v / shape[3] ** 0.5)
    return functional.layer_norm(stored.sums(logits), (shape[3],))


_WRITTEN = {
    "dynamic": _dynamic,
    "uniform": _dynamic,
    "self_attention": _self_attention,
    "inverted_attention": _inverted_attention,
}
