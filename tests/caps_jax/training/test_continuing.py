"""--continue_from, and experiments.evaluate."""

import gc
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caps_jax
from caps_jax.support.errors import RunError
from caps_jax.training import planning
from caps_jax.training.step import Learner
from experiments import evaluate
from tests import shapes, tiny


@pytest.mark.slow
def test_at_a_constant_rate_it_is_one_longer_run(tmp_path):
    photos = shapes.write_folders(tmp_path / "photos", *shapes.coloured(60))
    flags = {"conv_features": 4, "primary_types": 2, "class_dim": 4, "decoder": "none"}
    flags |= {"batch_size": 8, "schedule": "constant", "warmup": 0, "log_every": 1, "flip": False}
    flags |= {"optimizer": "lion", "clip_norm": 0.1, "average": 0.5, "eval_every": 3}
    flags |= {"image_size": 12, "validation_size": 7, "keep_best": True, "monitor": "loss"}
    short, long = (
        caps_jax.fit(photos, steps=n, workdir=tmp_path / str(n), **flags) for n in (3, 6)
    )
    before = tiny.contents(short.path)
    more = caps_jax.fit(continue_from=short.path, steps=6, log_every=1, workdir=tmp_path / "more")
    for checkpoint in ("best", "last"):
        assert_array_equal(*(tiny.weights(x.path, checkpoint=checkpoint) for x in (more, long)))
    assert tiny.metrics(more.path) == tiny.metrics(long.path)
    assert tiny.contents(short.path) == before


def test_a_changed_length_is_refused_with_the_cure(copy):
    with pytest.raises(RunError, match=f"steps is 6, not 9.*--continue_from={copy}"):
        tiny.train(copy, steps=9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "has taken 6 steps"),
        ({"steps": 5}, "has taken 6 steps"),
        ({"steps": 9, "class_dim": 8}, "class_dim is 4, not 8"),
        ({"steps": 9, "optimizer": "sgd"}, "--optimizer differs"),
        ({"steps": 9, "average": 0.1}, "only one of them has --average"),
        ({"steps": 9, "validation_size": 9}, "drop --validation_size"),
        ({"steps": 9, "folds": 2, "fold": 1}, "drop --fold"),
        ({"continue_from": "absent"}, "--continue_from: absent is not a run"),
    ],
)
def test_what_does_not_fit_is_refused(flags, message, finished):
    with pytest.raises(RunError, match=message):
        planning.plan_run({"continue_from": str(finished)} | flags)


def test_other_data_is_refused(finished, tmp_path):
    photos = shapes.write_folders(tmp_path, *shapes.coloured())
    with pytest.raises(RunError, match=r"is not the data that .* use --init_from"):
        planning.plan_run({"continue_from": str(finished), "steps": 9, "dataset": str(photos)})


def test_a_run_is_scored_again_in_full(copy, tmp_path, capsys):
    before, path = tiny.contents(copy), tmp_path / "scores.json"
    flags = {"workdir": str(copy), "batch_size": 1000, "split": "validation"}
    evaluate.main(flags | {"json": str(path)})
    scores = json.loads(path.read_text())
    assert scores["validation_examples"] == 5000
    assert f"{scores['validation_accuracy']:.4f}" in capsys.readouterr().out
    with pytest.raises(RunError, match="one of a run's own files"):
        evaluate.main(flags | {"json": str(copy / "result.json")})
    assert tiny.contents(copy) == before


NOISE = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8), np.arange(60) % 2
ON_NOISE = {"model": "linear", "conv_features": 4, "batch_size": 8, "monitor": "loss"}
ON_NOISE |= {"schedule": "constant", "warmup": 0, "eval_every": 2, "learning_rate": 0.05}


def test_the_best_so_far_is_scored_again_under_new_settings(tmp_path):
    """With wider margins every loss is higher, and so none would beat the old one."""
    flags = ON_NOISE | {"loss": "margin", "keep_best": True, "learning_rate": 1e-3}
    first = caps_jax.fit(NOISE, steps=2, m_plus=0.6, m_minus=0.4, workdir=tmp_path / "a", **flags)
    wider = {"m_plus": 1.0, "m_minus": 0.0, "steps": 20, "workdir": tmp_path / "b"}
    more = caps_jax.fit(NOISE, continue_from=first.path, **wider)
    assert more.result["validation_loss"] > 2 * first.result["validation_loss"]
    again = caps_jax.evaluate(more.path, NOISE, split="validation")
    assert more.result["validation_loss"] == pytest.approx(again["validation_loss"], rel=1e-5)


@pytest.mark.slow
def test_patience_goes_on_where_it_was(tmp_path):
    flags = ON_NOISE | {"patience": 4}
    long = caps_jax.fit(NOISE, steps=400, workdir=tmp_path / "long", **flags)
    end = long.result["steps"]
    assert end < 400
    for steps in (end - 2, end):
        short = caps_jax.fit(NOISE, steps=steps, workdir=tmp_path / str(steps), **flags)
        more = caps_jax.fit(NOISE, continue_from=short.path, steps=400, workdir=f"{short.path}+")
        assert [more.result[x] for x in ("steps", "best_step")] == [end, long.result["best_step"]]


def test_a_monitor_that_validation_cannot_give_is_refused_before_training(tmp_path):
    with pytest.raises(RunError, match="give no auroc, as they lack 0"):
        caps_jax.fit(NOISE, **ON_NOISE | {"monitor": "auroc"}, validation_size=1, workdir=tmp_path)
    assert not tiny.contents(tmp_path)


def test_a_run_leaves_no_compiled_step_behind(tmp_path):
    def live():
        gc.collect()
        return sum(isinstance(x, Learner) for x in gc.get_objects())

    before = live()
    caps_jax.fit(NOISE, steps=2, workdir=tmp_path, **ON_NOISE)
    assert live() <= before
