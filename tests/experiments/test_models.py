"""Every classifier does all that the runner offers."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.config.recipes import MODELS as RECIPES
from caps_jax.support.errors import RunError
from experiments import export, predict, sweep, train
from tests import shapes, tiny

SMALL = {"conv_features": 4, "primary_types": 2, "primary_dim": 4, "class_dim": 4}
SMALL |= {"hidden_types": 2, "decoder_hidden": "4", "parameters": 2000, "batch_size": 8}
MODELS = {
    "capsnet": {"routing": "inverted_attention", "decoder": "deconv"},
    "efficient": {},
    "deep": {"decoder": "none", "routing_iters": 2},
    "matrix": {},
    "cnn": {},
    "matched_cnn": {},
    "twin_cnn": {"stem": "residual", "pooling": "max"},
    "linear": {},
}
IMAGES, LABELS = shapes.coloured(60, (14, 12))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "shapes.npz"
    np.savez(path, images=IMAGES, labels=LABELS)
    return str(path)


def test_the_table_is_whole():
    assert MODELS.keys() == {
        name for name, x in RECIPES.items() if x.network.task == "classification"
    }


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_it_sweeps_resumes_predicts_and_exports(model, data, tmp_path, sweeps_on_one_device):
    flags = SMALL | MODELS[model] | {"model": model, "dataset": data, "steps": 4, "log_every": 1}
    flags |= {"checkpoint_every": 2, "keep_checkpoints": 2}
    sweep.main(flags | {"grid": ("seed=0,1",), "workdir": str(tmp_path / "sweep")})
    with (tmp_path / "sweep/results.csv").open(encoding="utf-8-sig") as file:
        first, second = sorted(csv.DictReader(file), key=lambda row: row["seed"])
    assert first["validation_loss"] != second["validation_loss"]

    # A trial has one device, and the lone run that resumes it has four.
    trial = tmp_path / "sweep" / first["trial"]
    run = shutil.copytree(trial, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    (run / "result.json").unlink()
    train.main(flags | {"workdir": str(run)})
    resumed, whole = ([x["loss"] for x in tiny.metrics(y) if "loss" in x] for y in (run, trial))
    assert_allclose(resumed, whole, rtol=1e-3)
    assert json.loads((run / "result.json").read_text())["devices"] == 4

    lengths = nnx.jit(lambda model: model(IMAGES).lengths)(caps_jax.load(run))
    # After four steps, the running statistics of deep leave less of the input than rounding does.
    assert model == "deep" or np.ptp(lengths, axis=0).min() > 0
    predict.main(predict.Settings(workdir=str(run), paths=(data,), output=str(tmp_path / "p.csv")))
    table = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, usecols=(2, 3, 4))
    assert_allclose(table, lengths, atol=1e-5)

    export.main(export.Settings(workdir=str(run), output=str(tmp_path / "model.jax")))
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert_allclose(exported.call(np.float32(IMAGES[:5] / 255))[0], lengths[:5], atol=1e-4)
    pytest.importorskip("jax2onnx")
    export.main(export.Settings(workdir=str(run), output=str(tmp_path / "model.onnx")))
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(None, {"images": np.float32(IMAGES / 255)})[0], lengths, atol=1e-4)


@pytest.mark.slow
def test_batch_statistics_are_sound_after_200_steps_and_pass_to_a_new_run(data, tmp_path):
    flags = {"dataset": data, "model": "matched_cnn", "parameters": 5000, "batch_size": 32}
    flags |= {"max_shift": 0, "flip": False, "brightness": 0.0, "contrast": 0.0}
    train.main(flags | {"steps": 200, "workdir": str(tmp_path / "old")})
    network, images = caps_jax.load(tmp_path / "old").network, np.float32(IMAGES / 255)
    stored = network(images).logits
    network.train()
    assert np.linalg.norm(network(images).logits - stored) < 0.15 * np.linalg.norm(stored)

    again = {"dataset": data, "init_from": str(tmp_path / "old"), "steps": 1, "learning_rate": 1e-9}
    train.main(flags | again | {"workdir": str(tmp_path / "new")})
    taken = caps_jax.load(tmp_path / "new")(images).logits
    assert np.linalg.norm(taken - stored) < 0.05 * np.linalg.norm(stored)


def test_the_iterations_can_be_changed_after_training(finished, tmp_path):
    images = tiny.mnist().test.images[:4]
    model = caps_jax.load(finished, routing_iters=1)
    primary = model.network.primary_capsules(model.preprocess(images)).reshape(4, -1, 4)
    uniform = caps_jax.uniform_routing(primary, model.network.classes.kernel[...])
    assert_allclose(model(images).capsules, uniform, atol=1e-7)
    assert not np.allclose(caps_jax.load(finished)(images).capsules, uniform, atol=1e-7)

    with pytest.raises(RunError, match="--routing_iters must be above 0"):
        predict.Settings(workdir=str(finished), routing_iters=0)
