"""The "tpu" back end: two Pallas kernels, and the code that runs them over a grid."""
