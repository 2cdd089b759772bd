"""The "gpu" back end: CUDA kernels for NVIDIA's tensor cores, compiled for each layer's sizes."""
