"""A run's folder holds all of its settings, and supplies those that a command leaves out."""

import json
import shutil

import pytest
from flax import nnx
from numpy.testing import assert_array_equal

from caps_jax.config import user_code
from caps_jax.config.recipes import MODELS
from caps_jax.config.settings import DATA, FIELDS, LOGGING, TRAINING
from caps_jax.runs import records
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import RunFolder
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from experiments import train
from tests import shapes, tiny


def test_config_json_holds_every_setting_and_every_argument(finished):
    stored, config = json.loads((finished / "config.json").read_text()), tiny.config()
    resolved = {name: getattr(config, name) for name in FIELDS}
    resolved |= {name: x.default for name, x in MODELS["capsnet"].options.items()}
    resolved |= {"image_size": 28, "exclude": [], "decoder_hidden": [4]}
    arguments = *MODELS["capsnet"].settings, *MODELS["capsnet"].options
    sections = {"data": DATA, "training": TRAINING, "logging": LOGGING, "arguments": arguments}
    for section, names in sections.items():
        assert stored[section] == {name: resolved[name] for name in names}


def test_the_folder_alone_resumes_the_run_and_names_what_it_took(finished, halfway, capsys):
    train.main({"workdir": str(halfway)})
    lines = capsys.readouterr().out.splitlines()
    assert f"Resuming {halfway} at step 3 of 6" in lines
    assert_array_equal(tiny.weights(halfway), tiny.weights(finished))
    assert tiny.metrics(halfway) == tiny.metrics(finished)
    (taken,) = (x for x in lines if x.startswith(f"Settings taken from {halfway}: "))
    of_the_logs = {"--log_every=1", "--checkpoint_every=3"}
    assert {*taken.partition(": ")[2].split()} == {*tiny.FLAGS} - of_the_logs


def test_only_the_settings_that_the_command_leaves_out_are_named(finished):
    flags = tiny.SETTINGS | {"workdir": str(finished)}
    assert plan_run(flags).notes == []
    del flags["class_dim"]
    assert plan_run(flags).notes == [f"Settings taken from {finished}: --class_dim=4"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ({"class_dim": 16}, r"\(class_dim is 4, not 16\)"),
        ({"learning_rate": 0.1}, r"\(learning_rate is 0\.003, not 0\.1\)"),
        ({"max_shift": 0}, "max_shift is 2, not 0"),
        ({"epochs": 1.0}, "steps is 6, not unset"),
        ({"model": "linear"}, "model is capsnet, not linear"),
        ({"validation_size": 100}, "the images, labels or splits differ"),
    ],
)
def test_a_flag_that_contradicts_the_folder_is_refused(flag, message, halfway):
    before = tiny.contents(halfway)
    with pytest.raises(RunError, match=message):
        train.main({"workdir": str(halfway)} | flag)
    assert tiny.contents(halfway) == before


@pytest.mark.slow
def test_a_resumed_run_keeps_the_checkpoints_that_it_was_told_to_keep(tmp_path):
    tiny.train(tmp_path, keep_every=2, checkpoint_every=None)
    (tmp_path / "result.json").unlink()
    for step in ("4", "6"):
        shutil.rmtree(tmp_path / "checkpoints" / step)
    train.main({"workdir": str(tmp_path)})
    assert records.checkpoint_steps(tmp_path) == [0, 2, 4, 6]


def test_a_flag_that_agrees_with_a_saved_run_is_taken_and_moved_data_is_named(tmp_path):
    photos = shapes.write_folders(tmp_path / "photos", *shapes.coloured())
    flags = {"dataset": str(photos), "folds": 3, "fold": 1, "routing": "max_min"}
    plan = plan_run(flags | {"least_coupling": 0.1, "workdir": str(tmp_path / "run")})
    with RunFolder(RunDir(tmp_path / "run"), plan.description).claimed(str(photos)):
        resumed = plan_run({"workdir": str(tmp_path / "run"), "fold": 1})
    assert resumed.description == plan.description
    assert "--least_coupling=0.1" in resumed.notes[-1]
    photos.rename(tmp_path / "moved")
    with pytest.raises(RunError, match=r"is no longer at .*photos: give --dataset"):
        plan_run({"workdir": str(tmp_path / "run")})


def own_model(image_shape, num_classes, *, rngs):
    return nnx.Sequential(lambda x: x.mean((1, 2)), nnx.Linear(1, num_classes, rngs=rngs))


def test_the_iterations_of_evaluation_count_for_any_model_of_ones_own():
    flags = {"model": user_code.register(own_model)}
    a, b = (tiny.plan(**flags | x).config.workdir for x in ({}, {"eval_routing_iters": 1}))
    assert a != b
