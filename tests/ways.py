"""Every way to route: each form of each back end."""

import dataclasses
import functools

from caps_jax.kernels.cpu import layouts as cpu
from caps_jax.kernels.gpu import layouts as gpu
from caps_jax.kernels.table import implementations_of
from caps_jax.kernels.tpu import layouts as tpu
from caps_jax.kernels.tpu import passes as tpu_passes

WITHOUT_KERNEL = ["plain", *implementations_of("xla")]
WAYS = [*WITHOUT_KERNEL, *implementations_of("cpu"), "gpu", "tpu"]

# What the C++ has behind its forms.
LAYOUTS = {
    "streamed": cpu.STREAMED,
    "cached": cpu.CACHED,
    "narrow": cpu.PROJECTED_NARROW,
    "wide": cpu.PROJECTED_WIDE,
    "stored": cpu.STORED,
    "few rows": cpu.STORED_FEW_ROWS,
}


def _on_cpu(layout, make_passes):
    back_end = dataclasses.replace(layout.back_end, platform="cpu", load_error=lambda: None)
    return dataclasses.replace(layout, back_end=back_end, make_passes=make_passes)


def _exact_by_default(inputs):
    precision = "highest" if inputs.precision in (None, "default") else inputs.precision
    return gpu.CACHED.make_passes(inputs._replace(precision=precision))


EMULATED_GPU = _on_cpu(gpu.CACHED, _exact_by_default)
INTERPRETED_TPU = _on_cpu(tpu.STREAMED, functools.partial(tpu_passes.TpuPasses, interpret=True))
