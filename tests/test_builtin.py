"""The trained model that comes with the package."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import caps_jax
from caps_jax.runs import directories
from caps_jax.runs.description import differences, read_description
from caps_jax.training.planning import plan_run
from experiments import export, predict, sweep
from tests import tiny
from tests.test_docs import blocks, page

NAME = "builtin:mnist"
FOLDER = directories.readable(NAME)
TEST = tiny.mnist().test


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_is_small_and_is_what_the_documented_command_gives():
    assert sum(x.stat().st_size for x in FOLDER.rglob("*") if x.is_file()) <= 3_000_000
    given = re.findall(r"--(\w+)=(\S+)", blocks("models.md", "bash", "The built-in model"))
    flags = {k: json.loads(x) if re.fullmatch(r"[\d.]+", x) else x for k, x in given}
    plan = plan_run(flags | {"dataset": "mnist"})
    assert differences(read_description(FOLDER), plan.description) == {}


def test_it_reads_digits_and_draws_them():
    model, images = caps_jax.load(NAME), TEST.images[:32]
    answer = model.predict(images)
    assert list(answer.labels) == [str(x) for x in TEST.labels[:32]]
    drawn = model.decode(answer.capsules[0, 7], "7")
    errors = np.square(drawn - images / 255).sum((1, 2, 3))
    assert errors.argmin() == 0


@pytest.mark.slow
def test_it_scores_as_the_manual_says():
    scores = caps_jax.evaluate(NAME)
    assert scores["test_examples"] == 10_000 and scores["test_accuracy"] >= 0.995
    stored = json.loads((FOLDER / "result.json").read_bytes())["test_accuracy"]
    assert scores["test_accuracy"] == pytest.approx(stored, abs=1.5e-4)
    assert f"{stored:.2%}" in page("models.md")


@pytest.mark.slow
def test_it_predicts_exports_and_starts_a_run(capsys):
    np.savez("digits.npz", images=TEST.images[:1])
    predict.main(predict.Settings(workdir=NAME, paths=("digits.npz",)))
    assert "digits.npz[images][0],7," in capsys.readouterr().out
    export.main(export.Settings(workdir=NAME, output="model.jax"))
    exported = jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))
    assert exported.call(np.float32(TEST.images[:1] / 255))[0].argmax() == 7
    run = caps_jax.fit("mnist", init_from=NAME, steps=2, learning_rate=1e-5, eval_limit=100)
    assert run.result["test_accuracy"] > 0.95


def test_nothing_writes_to_it_or_to_a_folder_of_its_name():
    for start in ({"workdir": NAME}, {"continue_from": NAME}):
        with pytest.raises(ValueError, match="--init_from"):
            caps_jax.fit("mnist", **start)
    with pytest.raises(ValueError, match="--init_from"):
        sweep.main({"workdir": NAME, "grid": ("seed=0,1",)})
    assert not list(Path().iterdir())


def test_an_unknown_name_lists_the_known():
    with pytest.raises(FileNotFoundError, match=NAME):
        caps_jax.load("builtin:cifar")
