"""Checks implementations against float64 and times them, for autotuning and the benchmark.

A contender is one implementation of a workload, and a race times several contenders in turn.
"""
