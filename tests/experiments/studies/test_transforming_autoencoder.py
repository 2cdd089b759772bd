import json

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from PIL import Image

import caps_jax
from caps_jax import TransformingAutoencoder
from caps_jax.config.settings import Config
from caps_jax.data.augmentation.warps import place
from caps_jax.data.dataset import Split
from caps_jax.support.errors import RunError
from caps_jax.tasks.redrawing import explained_variance
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.step import make_task
from experiments import export, predict, sweep
from experiments.studies import transforming_autoencoder as study
from tests import tiny


def centroid(image):
    return (np.indices(image.shape[:2]) * image[..., 0]).sum((1, 2)) / image.sum() - 13.5


def test_placing_shifts_and_turns():
    image = np.float32(tiny.mnist().train.images[0])
    shifted = place(image, np.eye(2), np.array([2.0, -1.0]))
    assert_allclose(shifted, np.roll(image, (2, -1), (0, 1)), atol=1e-3)
    assert_allclose(
        place(image, np.array([[0, -1], [1, 0.0]]), np.zeros(2)), np.rot90(image), 0, 1e-3
    )


@pytest.mark.parametrize("transform", ["shift", "affine"])
def test_the_move_takes_the_input_to_the_target(transform):
    dots = np.zeros((8, 28, 28, 1), np.uint8)
    dots[:, 7:12, 16:21] = 255 - np.arange(8).reshape(
        8, 1, 1, 1
    )  # Its pixels seed an image's move.
    config = Config(task="redrawing", max_shift=2, monitor="loss")

    class Watching(TransformingAutoencoder):
        def __call__(self, images, moves=None):
            self.moves = nnx.data(self.moves if moves is None else moves)
            return super().__call__(images, moves)

    @jax.jit
    def evaluate(batch):
        model = Watching((28, 28, 1), transform=transform, num_capsules=1, rngs=nnx.Rngs(0))
        _, output = make_task(config, ()).evaluate(model, Hyperparameters.of(config), batch)
        return output.inputs, output.targets, model.moves

    pairs = jax.device_get(evaluate(Split(dots, np.zeros(8, int))))
    for before, after, move in zip(*pairs, strict=True):
        start = centroid(before)
        moved = start + move if transform == "shift" else move @ [*start, 1]
        assert_allclose(moved, centroid(after), atol=0.1)
    assert np.std([centroid(x) for x in pairs[0]], 0).min() > 0.5  # The input moves too.


def test_explained_variance():
    true = np.array([[1.0, 0], [-1, 0], [0, 2], [0, -2]])
    assert [explained_variance(true, k * true) for k in (1, 0.5, 0)] == [1, 0.75, 0]


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["shift", "affine"])
def test_the_study_runs_and_its_model_opens(transform, tmp_path):
    flags = {"transform": transform, "num_capsules": 4, "steps": 40, "eval_limit": 64}
    result = study.main(flags | {"workdir": str(tmp_path), "log_every": 1})
    losses = [line["loss"] for line in tiny.metrics(tmp_path) if "loss" in line]
    assert np.mean(losses[-5:]) < 0.8 * losses[0]
    assert result["test_examples"] == 64
    assert study.main(flags | {"workdir": str(tmp_path)}) == result
    assert all(np.std(Image.open(tmp_path / x)) > 0 for x in ("transformed.png", "shifts.png"))
    assert caps_jax.load(tmp_path)(tiny.mnist().test.images[:3]).presences.shape == (3, 4)


@pytest.mark.slow
def test_it_sweeps_predicts_and_exports(tmp_path, capsys, sweeps_on_one_device):
    flags = {"model": "transforming_autoencoder", "num_capsules": 2, "steps": 20, "eval_limit": 32}
    sweep.main(flags | {"workdir": str(tmp_path), "grid": ["learning_rate=1e-9,3e-3"]})
    heading, best = capsys.readouterr().out.splitlines()[-7:-5]
    assert ("validation loss" in heading, best.split()[0]) == (True, "0.003")
    run = str(next(tmp_path.glob("mnist-*")))
    np.savez(tmp_path / "a.npz", images=tiny.mnist().test.images[:2])
    predict.main(predict.Settings(workdir=run, paths=(str(tmp_path / "a.npz"),)))
    assert capsys.readouterr().out.startswith("path,presence 0,presence 1\n")
    export.main(export.Settings(workdir=run, output=str(tmp_path / "model")))
    assert json.loads((tmp_path / "model.json").read_text())["outputs"][1].startswith("poses")


def test_it_needs_validation_images(tmp_path):
    with pytest.raises(RunError, match="needs 10 validation images"):
        study.main({"validation_size": 0, "workdir": str(tmp_path)})


@pytest.mark.slow
def test_it_trains_on_deep_images(tmp_path):
    data = np.random.default_rng(0).random((160, 16, 16)), np.arange(160) % 2
    run = caps_jax.fit(
        data, model="transforming_autoencoder", steps=2, batch_size=4, workdir=tmp_path
    )
    assert (run.path / "report.html").exists()
    assert run.model.kind.dtype == np.float32 and np.isfinite(run.result["test_loss"])
