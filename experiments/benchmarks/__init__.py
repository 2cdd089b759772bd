"""The workloads, baselines and reports of `experiments.benchmark`."""
