"""Segmentation of images at their own, mixed sizes."""

import shutil

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import caps_jax
from caps_jax.data import load
from experiments import predict
from tests import tiny


class Pointwise(nnx.Module):
    """Its answer at a pixel does not depend on the tile."""

    def __init__(self, image_shape, num_classes, *, rngs):
        self.linear = nnx.Linear(image_shape[2], num_classes, rngs=rngs)

    def __call__(self, images):
        return self.linear(20 * images - 10)


@pytest.fixture
def specks(tmp_path, monkeypatch):
    """Single bright pixels, which any shrinking would lose."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(load, "TILE_SIDE", 32)
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for n, size in enumerate([(70, 45), (20, 90), (33, 33), (50, 50)] * 4):
        mask = rng.random(size) < 0.01
        Image.fromarray(np.uint8(200 * mask + 50 * rng.random(size))).save(f"data/images/{n}.png")
        Image.fromarray(mask).save(f"data/masks/{n}.png")
    return tmp_path


@pytest.mark.slow
def test_it_trains_on_crops_and_scores_and_predicts_every_pixel(specks):
    settings = {"model": Pointwise, "task": "segmentation", "learning_rate": 0.1, "crop": 16}
    run = caps_jax.fit("data", workdir="run", steps=60, checkpoint_every=30, **settings)
    assert run.result["test_dice"] == caps_jax.evaluate("run", trust_code=True)["test_dice"] == 1
    assert (run.path / "report.html").exists()
    whole = tiny.weights("run", trust_code=True)
    (run.path / "result.json").unlink()
    shutil.rmtree("run/checkpoints/60")
    caps_jax.fit(workdir="run", trust_code=True)
    assert_array_equal(tiny.weights("run", trust_code=True), whole)

    paths = [f"data/images/{n}.png" for n in range(3)]
    found = run.model.predict(paths, batch_size=4, probabilities=True)
    options = {"output": "out", "probabilities": True, "trust_code": True}
    predict.main(predict.Settings(workdir="run", paths=tuple(paths), **options))
    for n, (path, mask) in enumerate(zip(paths, found.masks, strict=True)):
        assert_array_equal(mask, np.asarray(Image.open(f"data/masks/{n}.png")))
        assert_array_equal(Image.open(f"out/{n}.png"), 255 * mask)
        untiled = run.model(run.model.prepare(path)).probabilities
        assert_allclose(found.probabilities[n], untiled, atol=1e-5)
        assert_allclose(np.load(f"out/{n}.probabilities.npy"), untiled, atol=1e-5)

    further = caps_jax.fit("data", init_from="run", steps=1, trust_code=True)
    assert further.model.prepare(paths[0]).shape == (70, 45, 1)
    shrunk = caps_jax.fit("data", steps=1, image_size=24, **settings)
    assert max(shrunk.model.prepare(paths[0]).shape) == 24
    assert shrunk.model.predict(paths[0], probabilities=True).probabilities[0].shape == (70, 45, 2)
