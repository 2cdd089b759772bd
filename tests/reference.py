"""The papers' maths in float64 NumPy, with gradients worked out on paper. It uses no caps_jax."""

import numpy as np

# Three children vote for two parents: they agree about parent 0, and not about parent 1.
CASE_U = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[1, 0], [0, 1]]], np.float32)


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1)


def squash(s):
    n = np.linalg.norm(s, axis=-1, keepdims=True)
    return s * n / (1 + n**2)


def squash_jacobian(s):
    n = np.linalg.norm(s, axis=-1)[..., None, None]
    outer = s[..., :, None] * s[..., None, :]
    slope = (1 - n**2) / (1 + n**2) ** 2
    return n / (1 + n**2) * np.eye(s.shape[-1]) + slope * outer / np.where(n == 0, 1, n)


def routing(u, w, bias, dv, iters, leaky=False, mask=None):
    """The parents of u [B, I, D], and the gradients of u, w and bias, given the parents' dv."""
    return scaled_routing(u, w, bias, 1, 0, dv, iters, leaky, mask)[:4]


def scaled_routing(u, w, bias, scale, first, dv, iters, leaky=False, mask=None, parent_mask=None):
    """The same from `first` logits, with their gradient and the scale's. w may have one parent."""
    u, w, bias, dv = (np.asarray(x, np.float64) for x in (u, w, bias, dv))
    allowed = np.ones(dv.shape[:2]) if parent_mask is None else parent_mask
    dv, scale, matrix_shape = dv * allowed[..., None], np.float64(scale), w.shape
    w = np.broadcast_to(w, (len(w), len(bias), *w.shape[2:]))
    present = np.ones(u.shape[:2], bool) if mask is None else mask
    u = np.where(present[..., None], u, 0)
    matrices = w[np.arange(u.shape[1]) % len(w)]
    votes = np.einsum("bid,ijdo->bijo", u, matrices)
    logits, history = np.where(present[..., None], first, np.zeros(votes.shape[:3])), []
    for _ in range(iters):
        odds = np.exp(logits) * allowed[:, None]
        c = odds / np.maximum(odds.sum(-1, keepdims=True) + leaky, 1e-300)
        s = np.einsum("bij,bijo->bjo", c, votes) + bias
        v = squash(s)
        logits = logits + scale * np.einsum("bijo,bjo->bij", votes, v)
        history.append((c, s, v))

    dvotes, dlogits, dbias = np.zeros_like(votes), np.zeros_like(logits), np.zeros_like(bias)
    dscale = 0
    for c, s, v in reversed(history):
        dscale += np.einsum("bij,bijo,bjo->", dlogits, votes, v)
        dvotes += scale * np.einsum("bij,bjo->bijo", dlogits, v)
        dv = dv + scale * np.einsum("bij,bijo->bjo", dlogits, votes)
        ds = np.einsum("bjop,bjp->bjo", squash_jacobian(s), dv)
        dbias += ds.sum(0)
        dvotes += np.einsum("bij,bjo->bijo", c, ds)
        dc = np.einsum("bijo,bjo->bij", votes, ds)
        dlogits = dlogits + c * (dc - (c * dc).sum(-1, keepdims=True))
        dv = 0
    du = np.einsum("bijo,ijdo->bid", dvotes, matrices) * present[..., None]
    dw = np.einsum("bid,bijo->ijdo", u, dvotes).reshape(-1, *w.shape).sum(0)
    dw = dw if dw.shape == matrix_shape else dw.sum(1, keepdims=True)
    return history[-1][2] * allowed[..., None], du, dw, dbias, dscale, dlogits


def convolution(x, w, dy, stride):
    """The unpadded convolution, and the gradients of x and w, given the result's dy."""
    x, w, dy = (np.asarray(a, np.float64) for a in (x, w, dy))
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    height, width = (stride * (n - 1) + 1 for n in dy.shape[1:3])
    for i, j in np.ndindex(w.shape[:2]):
        window = np.s_[:, i : i + height : stride, j : j + width : stride]
        y += x[window] @ w[i, j]
        dx[window] += dy @ w[i, j].T
        dw[i, j] = np.tensordot(x[window], dy, [(0, 1, 2), (0, 1, 2)])
    return y, dx, dw
