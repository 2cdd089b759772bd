"""Every way to route: each form of each back end."""

import functools

from caps_jax.kernels.backends import KERNELS, implementations_of
from caps_jax.kernels.cpu import attention, lanes

WITHOUT_KERNEL = ["plain", *implementations_of("xla")]
WAYS = [*WITHOUT_KERNEL, *(way for name in KERNELS for way in implementations_of(name))]

# What the C++ has behind its forms. Each takes u, w and leaky.
LAYOUTS = {
    "streamed": functools.partial(lanes.fold_batch, lanes.Streamed),
    "cached": lanes.Cached,
    "narrow": functools.partial(lanes.fold_batch, lanes.Projected),
    "wide": attention.Projected,
    "stored": attention.Stored,
    "few rows": lanes.Stored,
}
