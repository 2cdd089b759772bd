"""Layers of matrix capsules, which are pairs of poses `[B, H, W, T, 4, 4]` and activations."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Precision
from caps_jax.layers.options import check_sizes, promote
from caps_jax.routing import em
from caps_jax.routing.inputs import check_iters

Capsules = tuple[Array, Array]

# Adam moves all parameters at one rate, so each is stored at a scale at which that rate suits it.
_KERNEL_STD = 0.25
_BETA_A_GAIN = 3.0
_BETA_U_GAIN = 0.2

_CLASS_REWARD = 30.0


class PrimaryMatrixCaps(nnx.Module):
    """Maps the features at each position to a linear pose and a sigmoid activation per type."""

    def __init__(self, in_features: int, num_types: int, **options: Any) -> None:
        check_sizes(num_types=num_types)
        self.linear = nnx.Linear(in_features, num_types * 17, **options)

    def __call__(self, features: Array) -> Capsules:
        x = self.linear(features)
        x = x.reshape(*x.shape[:-1], x.shape[-1] // 17, 17)
        return x[..., :16].reshape(*x.shape[:-1], 4, 4), nnx.sigmoid(x[..., 16])


class _EmLayer(nnx.Module):
    """Holds the parameters of EM routing, for a layer with `children` votes for each parent.

    Initially the poses keep about their spread, and about half of the parents are active. The mean
    of n independent votes has 1 / sqrt(n) of their spread, which routing and the scale of the
    matrices make up for. An offset in beta_u cancels the logarithm of the votes' spread, and adds
    `reward` to the logit of a parent that gets an even share of active children. An offset in
    beta_a subtracts half of `reward`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        children: int,
        *,
        iters: int,
        reward: float = 0.0,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(in_types=shape[-2], out_types=shape[-1])
        check_iters(iters)
        normal = nnx.initializers.normal(_KERNEL_STD)
        self.kernel = nnx.Param(normal(rngs.params(), (*shape, 4, 4), param_dtype))
        self.beta_a = nnx.Param(jnp.zeros(shape[-1], param_dtype))
        self.beta_u = nnx.Param(jnp.zeros(shape[-1], param_dtype))
        self.vote_spread = math.sqrt(children) / 4
        self.reward = reward
        self.iters = iters
        self.implementation = implementation
        self.dtype = dtype
        self.precision = precision

    def _options(self) -> em.Options:
        return em.Options(self.iters, self.precision, self.implementation)

    def _operands(self, children: Capsules) -> list[Array]:
        w = self.kernel[...] * (self.vote_spread / (2 * _KERNEL_STD))
        beta_a = _BETA_A_GAIN * self.beta_a[...] - self.reward / 2
        beta_u = _BETA_U_GAIN * self.beta_u[...] - math.log(self.vote_spread) - self.reward / 16
        return promote(self.dtype, *children, w, beta_a, beta_u)


class ConvMatrixCaps(_EmLayer):
    """Routes unpadded 3x3 patches, with a matrix for each offset, child type and parent type."""

    def __init__(self, in_types: int, out_types: int, stride: int, **options: Any) -> None:
        super().__init__((3, 3, in_types, out_types), 9 * in_types, **options)
        self.stride = stride

    def __call__(self, children: Capsules) -> Capsules:
        u, a, w, beta_a, beta_u = self._operands(children)
        return em.route_conv(u, a, w, beta_a, beta_u, self.stride, self._options())


class ClassMatrixCaps(_EmLayer):
    """Routes to the classes. All positions share matrices, and add coordinates to their votes.

    `_CLASS_REWARD` makes a class's activation follow its share of the children from the first step.
    """

    def __init__(self, grid: tuple[int, ...], in_types: int, classes: int, **options: Any) -> None:
        children = math.prod(grid) * in_types
        super().__init__((in_types, classes), children, reward=_CLASS_REWARD, **options)

    def __call__(self, children: Capsules) -> em.Parents:
        u, a, w, beta_a, beta_u = self._operands(children)
        batch, height, width, types = a.shape
        centres = (np.indices((height, width)).reshape(2, -1).T + 0.5) / (height, width)
        a = a.reshape(batch, height * width * types)
        u, coordinates = u.reshape(*a.shape, 4, 4), centres.repeat(types, 0)
        return em.route_dense(u, a, w, beta_a, beta_u, coordinates, None, self._options())
