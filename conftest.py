"""Settings for every test and docstring example: four CPU devices and strict broadcasting."""

import os

import jax

# Tests spend most of their time compiling, and this halves it. XLA's own rewrites stay on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
