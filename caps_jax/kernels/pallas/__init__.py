"""The "gpu" and "tpu" back ends: one pair of Pallas kernels, and a plan for each platform."""
