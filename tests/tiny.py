"""A run that takes seconds, and ways to look at its folder."""

import csv
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import caps_jax
from caps_jax.config import defaults
from caps_jax.config.networks import network_spec
from caps_jax.data.load import load
from caps_jax.training import loop
from caps_jax.training.planning import plan_run

SETTINGS = {
    "conv_features": 4,
    "primary_types": 2,
    "primary_dim": 4,
    "class_dim": 4,
    "decoder_hidden": "4",
    "batch_size": 8,
    "steps": 6,
    "eval_limit": 20,
    "log_every": 1,
    "checkpoint_every": 3,
}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]

mnist = functools.cache(lambda: load("mnist"))


def plan(dataset=None, **changes):
    """A tiny run with MNIST's defaults, on MNIST unless other data is given."""
    return plan_run(SETTINGS | changes, dataset or mnist())


def config(**changes):
    return defaults.resolve(defaults.choose_model(SETTINGS | changes, {}), mnist())


def network(config, rngs=0):
    return network_spec(config, mnist()).build(nnx.Rngs(rngs))


def train(workdir, dataset=None, **changes):
    return loop.train(plan(dataset, workdir=str(workdir), **changes))


def environment(devices=4):
    return os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(Path(caps_jax.__file__).parents[1]),
    }


def python(*arguments, devices=4, cwd=None):
    """Runs a new process."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(devices), cwd=cwd, capture_output=True, text=True, timeout=240
    )


def weights(workdir, **options):
    state = nnx.state(caps_jax.load(workdir, **options), nnx.Not(nnx.RngState))
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(state)])


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in files(folder)}


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
