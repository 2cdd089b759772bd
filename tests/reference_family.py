"""The other routings as their papers write them, in float64 NumPy. It uses no caps_jax.

Each takes complex numbers too, so a step along the imaginary axis gives an exact derivative.
"""

import numpy as np


def with_gradients(function, inputs, cotangents):
    """The outputs, and then the gradient for each input."""
    inputs, step = [np.asarray(x, np.float64) for x in inputs], 1e-30
    gradients = [np.zeros_like(x) for x in inputs]
    for n, x in enumerate(inputs):
        for index in np.ndindex(x.shape):
            moved = x.astype(complex)
            moved[index] += step * 1j
            outputs = function(*inputs[:n], moved, *inputs[n + 1 :])
            change = sum((y * dy).sum() for y, dy in zip(outputs, cotangents, strict=True))
            gradients[n][index] = change.imag / step
    return [*function(*inputs), *gradients]


def _votes(u, w):
    return np.einsum("bid,ijdo->bijo", u, w[np.arange(u.shape[1]) % len(w)])


def _softmax(logits, leaky):
    return np.exp(logits) / (np.exp(logits).sum(-1, keepdims=True) + leaky)


def _length(s):
    return np.sqrt((s * s).sum(-1, keepdims=True))


def _sums(c, votes, stop_gradient):
    return np.einsum("bij,bijo->bjo", c.real if stop_gradient else c, votes)


def dynamic(u, w, bias, iters, leaky=False, stop_gradient=False):
    votes = _votes(u, w)
    logits = np.zeros(votes.shape[:3])
    for _ in range(iters):
        s = _sums(_softmax(logits, leaky), votes, stop_gradient) + bias
        v = s * _length(s) / (1 + _length(s) ** 2)
        logits = logits + np.einsum("bijo,bjo->bij", votes, v)
    return [v]


def uniform(u, w, bias, leaky=False):
    s = _votes(u, w).sum(1) / (w.shape[1] + leaky) + bias
    return [s * _length(s) / (1 + _length(s) ** 2)]


def self_attention(u, w, bias, prior, leaky=False, stop_gradient=False):
    votes = _votes(u, w)
    attention = np.einsum("bijo,bkjo->bikj", votes, votes) / np.sqrt(w.shape[-1])
    s = _sums(_softmax(attention.sum(2), leaky), votes, stop_gradient) + bias
    s = s + np.einsum("ij,bijo->bjo", prior[np.arange(u.shape[1]) % len(w)], votes)
    return [(1 - np.exp(-_length(s))) * s / _length(s)]


def inverted_attention(u, w, bias, scale, offset, iters, leaky=False, stop_gradient=False):
    votes, v = _votes(u, w), np.zeros((len(u), *bias.shape))
    for _ in range(iters):
        c = _softmax(np.einsum("bijo,bjo->bij", votes, v) / np.sqrt(w.shape[-1]), leaky)
        s = _sums(c, votes, stop_gradient) + bias
        s = s - s.mean(-1, keepdims=True)
        v = s / np.sqrt((s * s).mean(-1, keepdims=True) + 1e-5) * scale + offset
    return [v]


def _em(votes, a, linked, beta_a, beta_u, iters):
    """Over a graph: `linked [I, J]` says which votes `[B, I, J, 16]` exist."""
    shares = linked / np.maximum(linked.sum(1, keepdims=True), 1)
    children_to_a_parent = linked.any(1).sum() / linked.shape[1]
    for t in range(iters):
        r = (shares * a[:, :, None])[..., None]
        mass = r.sum(1)
        mean = (r * votes).sum(1) / (mass + 1e-6)
        squares = (votes - mean[:, None]) ** 2
        variance = (r * squares).sum(1) / (mass + 1e-6) + 5e-4
        cost = ((beta_u[:, None] + np.log(np.sqrt(variance))) * mass).sum(-1)
        on = 1 / (1 + np.exp(-(1 - 0.95 ** (t + 1)) * (beta_a - cost / children_to_a_parent)))
        density = np.exp(-squares / (2 * variance[:, None])) / np.sqrt(
            2 * np.pi * variance[:, None]
        )
        odds = np.where(linked, on[:, None] * density.prod(-1), 0)
        shares = odds / np.where(linked.any(1)[:, None], odds.sum(2, keepdims=True), 1)
    return mean, on


def em(u, a, w, beta_a, beta_u, coordinates, iters):
    votes = u[:, :, None] @ w[np.arange(u.shape[1]) % len(w)]
    votes[..., :2, 3] += coordinates[:, None]
    linked = np.ones(votes.shape[1:3], bool)
    mean, on = _em(votes.reshape(*votes.shape[:3], 16), a, linked, beta_a, beta_u, iters)
    return [mean.reshape(*on.shape, 4, 4), on]


def convolutional_em(u, a, w, beta_a, beta_u, stride, iters):
    """Every child of the map against every parent of the map, with no patches."""
    (batch, *sides, types), (size, _, _, parents) = a.shape, w.shape[:4]
    grid = [(side - size) // stride + 1 for side in sides]
    votes = np.zeros((batch, *sides, types, *grid, parents, 4, 4), np.result_type(u, w))
    linked = np.zeros(votes.shape[1:-2], bool)
    for y, x, row, column in np.ndindex(*grid, size, size):
        at = (y * stride + row, x * stride + column)
        votes[:, *at, :, y, x] = u[:, *at, :, None] @ w[row, column]
        linked[*at, :, y, x] = True
    linked = linked.reshape(a[0].size, -1)
    betas = (np.tile(beta, np.prod(grid)) for beta in (beta_a, beta_u))
    mean, on = _em(
        votes.reshape(batch, *linked.shape, 16), a.reshape(batch, -1), linked, *betas, iters
    )
    return [mean.reshape(batch, *grid, parents, 4, 4), on.reshape(batch, *grid, parents)]
