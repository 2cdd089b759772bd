"""Runs that each format version saved. They are never written again: new code must open them.

They are whole, but for the pictures and lists that nothing reads back.
"""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.models import saved
from caps_jax.training.config import model_settings
from experiments import train
from tests import tiny

ROOT = Path(__file__).parent / "saved_runs"
RUNS = sorted(path.parent for path in ROOT.glob("*/*/config.json"))
every_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")


def test_every_version_has_one():
    assert {int(run.parent.name) for run in RUNS} == set(range(1, saved.FORMAT_VERSION + 1))


@every_run
def test_it_gives_the_outputs_that_it_gave_then(run):
    then = json.loads((run.parent / "first_test_digit.json").read_text())[run.name]
    model = caps_jax.load(run)
    output = model(tiny.mnist().test.images[0])
    assert model.class_names == tuple("0123456789")
    assert_allclose(output.lengths, then["lengths"], rtol=1e-3)
    assert_allclose(output.reconstructions.sum(), then["reconstruction_sum"], rtol=1e-5)


@every_run
@pytest.mark.slow
def test_it_resumes_to_the_same_end(run, tmp_path):
    copy, description = shutil.copytree(run, tmp_path / "run"), saved.read_description(run)
    (copy / "result.json").unlink()
    shutil.rmtree(copy / "checkpoints/6")
    flags = model_settings(description) | description.training | {"workdir": str(copy)}
    del flags["data_digest"]
    train.main(flags)
    assert_allclose(tiny.weights(copy), tiny.weights(run), atol=1e-3)
