"""Self-routing (Hahn, Pyeon and Kim, 2019), in which each child chooses its parents by itself."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.routing.ops import VoteOps

_MASS_FLOOR = 1e-8


class SelfRouting(nnx.Module):
    """Routes in one pass, with no agreement. G and g are learnt, and start at 0.

        c_i = softmax_j(u_i G_i + g_i);   r_ij = c_ij a_i
        a_j = sum_i r_ij / sum_ik r_ik;   pose_j = sum_i r_ij votes_ij / sum_i r_ij

    Children that share their vote matrices also share G and g. In all layers but the last, the
    poses pass through a batch norm, as in the authors' networks. G is stored divided by
    `gate_gain`, so that under Adam a larger gain learns faster.
    """

    passes = 1
    vote_std = 1.0
    activations_sum_to_one = True
    class_axes: ClassVar[dict[str, int]] = {"gate": 2, "gate_bias": 1}

    def __init__(
        self,
        num_children: int,
        num_parents: int,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        num_types: int | None = None,
        is_last: bool = False,
        gate_gain: float = 1.0,
    ) -> None:
        types = num_types or num_children
        self.gate = nnx.Param(jnp.zeros((types, in_dim, num_parents)))
        self.gate_bias = nnx.Param(jnp.zeros((types, num_parents)))
        self.gate_gain = gate_gain
        features = num_parents * out_dim
        self.norm = None if is_last else nnx.BatchNorm(features, momentum=0.9, rngs=rngs)

    def __call__(
        self, votes: Array, iters: int, children: Array, activations: Array, ops: VoteOps
    ) -> tuple[Array, Array]:
        (rows, count, dim), types = children.shape, len(self.gate)
        by_type = children.reshape(rows, count // types, types, dim)
        gate = self.gate_gain * self.gate[...]
        logits = jnp.einsum("bptd,tdj->bptj", by_type, gate) + self.gate_bias[None, None]
        r = ops.softmax(logits.reshape(votes.shape[:3])) * activations[..., None]
        mass = r.sum(1) + _MASS_FLOOR
        poses = ops.weighted_sum(r) / mass[..., None]
        if self.norm is not None:
            poses = self.norm(poses.reshape(rows, self.norm.num_features)).reshape(poses.shape)
        return poses, mass / mass.sum(1, keepdims=True)
