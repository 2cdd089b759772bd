"""Every way to route: each form of each back end."""

import functools

from caps_jax.kernels.backends import KERNELS, with_forms
from caps_jax.kernels.cpu import attention, few_rows, lanes

WITHOUT_KERNEL = ["plain", *with_forms("xla")]
WAYS = [*WITHOUT_KERNEL, *(way for name in KERNELS for way in with_forms(name))]

# What the C++ has behind its forms. Each takes u, w and leaky.
LAYOUTS = {
    "streamed": functools.partial(lanes.filled, lanes.Streamed),
    "narrow": functools.partial(lanes.filled, lanes.Projected),
    "wide": attention.Projected,
    "stored": attention.Stored,
    "few rows": few_rows.Stored,
}
