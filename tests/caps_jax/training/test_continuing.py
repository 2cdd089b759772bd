"""--continue_from, and experiments.evaluate."""

import json

import pytest
from numpy.testing import assert_array_equal

import caps_jax
from caps_jax.support.errors import RunError
from caps_jax.training import planning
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
