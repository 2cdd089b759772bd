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


def on_map(route, u, a, w, stride):
    """Gives `route` every child of the map against every parent of the map, with no patches."""
    (batch, *sides, types), (size, _, _, parents) = a.shape, w.shape[:4]
    grid = [(side - size) // stride + 1 for side in sides]
    votes = np.zeros((batch, *sides, types, *grid, parents, 4, 4), np.result_type(u, w))
    linked = np.zeros(votes.shape[1:-2], bool)
    for y, x, row, column in np.ndindex(*grid, size, size):
        at = (y * stride + row, x * stride + column)
        votes[:, *at, :, y, x] = u[:, *at, :, None] @ w[row, column]
        linked[*at, :, y, x] = True
    linked = linked.reshape(a[0].size, -1)
    mean, on = route(votes.reshape(batch, *linked.shape, 16), a.reshape(batch, -1), linked)
    return [mean.reshape(batch, *grid, parents, 4, 4), on.reshape(batch, *grid, parents)]


def convolutional_em(u, a, w, beta_a, beta_u, stride, iters):
    def route(votes, a, linked):
        betas = (np.resize(beta, linked.shape[1]) for beta in (beta_a, beta_u))
        return _em(votes, a, linked, *betas, iters)

    return on_map(route, u, a, w, stride)


def _standardized(x):
    """A batch norm in training, over all axes but the last."""
    x = x - x.mean(tuple(range(x.ndim - 1)))
    return x / np.sqrt((x * x).mean(tuple(range(x.ndim - 1))) + 1e-5)


def _digamma(x):
    """By the recurrence up to x + 20, and then the asymptotic series."""
    y = x + 20
    series = np.log(y) - 1 / (2 * y) - 1 / (12 * y**2) + 1 / (120 * y**4) - 1 / (252 * y**6)
    return series - sum(1 / (x + n) for n in range(20))


def vb_before_norms(votes, a, linked, iters, share_among_windows=False):
    """Returns each parent's posterior mean, and its expected weight times minus its entropy.

    `linked [I, P, J]` says which votes `[B, I, P J, O]` exist. Each of the P places is a mixture.
    """
    (batch, *_, dim), places = votes.shape, linked.shape[1]
    linked = linked.reshape(len(linked), -1)

    def normalized(odds):
        by_window = odds.reshape(*odds.shape[:-1], 1 if share_among_windows else places, -1)
        total = by_window.sum(-1, keepdims=True)
        return (by_window / np.where(total == 0, 1, total)).reshape(odds.shape)

    shares = normalized(linked)
    for _ in range(iters):
        r = (shares * a[:, :, None])[..., None]
        mass = r.sum(1)
        mu = (r * votes).sum(1) / (mass + 1e-6)
        alpha, kappa, nu = 1 + mass, 1 + mass, dim + 1 + mass
        m = mass * mu / kappa
        q = 1 + (r * (votes - mu[:, None]) ** 2).sum(1) + mass / kappa * mu**2
        by_place = alpha.reshape(batch, places, -1)
        p = (_digamma(by_place) - _digamma(by_place.sum(2, keepdims=True))).reshape(mass.shape)
        log_det = sum(_digamma((nu - h) / 2) for h in range(dim)) + dim * np.log(2)
        log_det = log_det - np.log(q).sum(-1, keepdims=True)
        squares = (nu[:, None] * (votes - m[:, None]) ** 2 / q[:, None]).sum(-1)
        odds = np.exp((p + log_det / 2 - dim / kappa / 2)[:, None, :, 0] - squares / 2) * linked
        shares = normalized(odds)
    entropy = dim / 2 * np.log(2 * np.pi * np.e) - log_det / 2
    return m, -(np.exp(p) * entropy)[..., 0]


def _vb_norms(m, logits, norm_each_entry):
    if norm_each_entry:
        poses = _standardized(m.reshape(*logits.shape[:-1], -1)).reshape(m.shape)
    else:
        by_entry = m.reshape(*logits.shape, -1).swapaxes(-1, -2)
        poses = _standardized(by_entry).swapaxes(-1, -2).reshape(m.shape)
    return [poses, 1 / (1 + np.exp(-_standardized(logits)))]


def vb(u, a, w, iters, norm_each_entry=False):
    linked = np.ones((u.shape[1], 1, w.shape[1]), bool)
    return _vb_norms(*vb_before_norms(_votes(u, w), a, linked, iters), norm_each_entry)


def convolutional_vb(u, a, w, stride, iters, share_among_windows=False, norm_each_entry=False):
    def route(votes, a, linked):
        linked = linked.reshape(len(linked), -1, w.shape[3])
        return vb_before_norms(votes, a, linked, iters, share_among_windows)

    return _vb_norms(*on_map(route, u, a, w, stride), norm_each_entry)


def self_routing(u, a, w, gate, gate_bias, is_last):
    of_child = np.arange(u.shape[1]) % len(w)
    c = _softmax(np.einsum("bid,idj->bij", u, gate[of_child]) + gate_bias[of_child], False)
    mass = np.einsum("bij,bi->bj", c, a)
    poses = np.einsum("bij,bi,bijo->bjo", c, a, _votes(u, w)) / mass[..., None]
    if not is_last:
        poses = _standardized(poses.reshape(len(u), -1)).reshape(poses.shape)
    return [poses, mass / a.sum(1, keepdims=True)]
