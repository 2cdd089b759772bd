"""The "tpu" back end's row of the table of layouts."""

from caps_jax.kernels.layout import BackEnd, Inputs, Layout
from caps_jax.kernels.passes import Passes


def _make_passes(inputs: Inputs) -> Passes:
    from caps_jax.kernels.tpu import passes  # Pallas is slow to import, and few programs need it.

    return passes.TpuPasses(inputs)


# No TPU has timed the kernel, so it comes after "xla". It runs if it is named, or wins a race.
STREAMED = Layout(
    BackEnd("tpu", "tpu", precedence=3, takes_bfloat16=True),
    "streamed",
    make_passes=_make_passes,
    cost=lambda _: 0,
    bytes=lambda _: 0,
)
