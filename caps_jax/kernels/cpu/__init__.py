"""The "cpu" back end: routing passes (see kernels/passes.py) in C++, all in float32.

Work is split into parts by the sizes alone, and the parts are added in JAX. So the order of every
sum is fixed, however many threads there are.
"""
