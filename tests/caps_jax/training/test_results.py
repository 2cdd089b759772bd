"""What is scored, on data that is unlike MNIST."""

import json

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

from caps_jax.config import user_code
from caps_jax.data.dataset import Dataset, Split
from caps_jax.runs import records
from caps_jax.runs.directories import RunDir
from caps_jax.training.program import Program
from caps_jax.training.run import Run
from experiments.studies import tuning
from tests import tiny


def bars(count, seed):
    """Each of 12 classes has a bright row of its own. They are sorted, as in class folders."""
    labels = np.arange(count, dtype=np.int32) * 12 // count
    images = np.random.default_rng(seed).integers(0, 40, (count, 12, 8, 1), np.uint8)
    images[np.arange(count), labels] = 255
    return Split(images, labels)


def dataset(test=None):
    return Dataset("bars", tuple("abcdefghijkl"), bars(96, 0), bars(48, 1), test or bars(48, 2))


def test_eval_limit_takes_each_class_in_proportion(tmp_path):
    config, data, description, *_ = tiny.plan(dataset(), stem="downsampling", eval_limit=24)
    run = Run(config, description, Program(config, data), RunDir(tmp_path))
    for split in ("validation", "test"):
        assert np.bincount(run.scored(split).labels).tolist() == [2] * 12


@pytest.mark.slow
def test_twelve_classes_are_learnt_and_copies_are_scored_apart(tmp_path, capsys):
    copies, others = bars(96, 0).take(slice(None, None, 4)), bars(48, 2)
    others.labels[:12] = 11  # So a quarter of these are wrong, and none of the copies.
    test = Split(*map(np.concatenate, zip(copies, others, strict=True)))
    sizes = {"stem": "downsampling", "conv_features": 16, "primary_types": 4, "class_dim": 8}
    length = {"steps": 150, "batch_size": 24, "checkpoint_every": 1000, "learning_rate": 0.01}
    result = tiny.train(tmp_path, dataset(test), max_shift=0, eval_limit=None, **sizes, **length)
    assert (result["validation_accuracy"], result["test_copies"]) == (1, 24)
    assert (result["test_accuracy"], result["test_accuracy_without_copies"]) == (60 / 72, 0.75)
    assert "the accuracy is 75.00% on 48 test images" in capsys.readouterr().out
    assert "the accuracy is 75.00%" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_study_keeps_its_checkpoints_among_those_of_validations(tmp_path):
    settings = tuning.with_checkpoints({"steps": 12, "batch_size": 48, "eval_every": 2}, count=4)
    tiny.train(tmp_path, dataset(), stem="downsampling", decoder="none", **settings)
    assert {0, 3, 6, 9, 12} <= {*records.checkpoint_steps(tmp_path)}


def with_dropout(image_shape, *, rngs):
    return nnx.Sequential(nnx.Conv(1, 4, (3, 3), 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.slow
def test_a_stem_with_dropout_trains_and_resumes_exactly(tmp_path):
    flags = {"stem": user_code.register(with_dropout), "decoder": "none"}
    whole = tiny.train(tmp_path, dataset(), **flags)
    weights = tiny.weights(tmp_path, trust_code=True)
    (tmp_path / "result.json").unlink()
    (tmp_path / "checkpoints/6").rename(tmp_path / "gone")
    assert tiny.train(tmp_path, dataset(), **flags)["test_loss"] == whole["test_loss"]
    assert_array_equal(tiny.weights(tmp_path, trust_code=True), weights)
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 6
