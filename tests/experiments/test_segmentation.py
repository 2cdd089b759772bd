"""A segmentation run does all that any run does."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn import metrics

import caps_jax
from caps_jax.data.dataset import fingerprints
from caps_jax.layers import shared_conv_caps
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from experiments import export, predict, sweep, train
from tests import shapes, tiny

IMAGES, MASKS = shapes.blobs(40, classes=3)
VALUES = np.uint8([0, 100, 200])


class Pixelwise(nnx.Module):
    def __init__(self, image_shape, num_classes, *, rngs):
        self.linear = nnx.Linear(image_shape[2], num_classes, rngs=rngs)

    def __call__(self, images):
        return self.linear(images)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shapes.write_pairs(tmp_path_factory.mktemp("pairs"), IMAGES, VALUES[MASKS])


@pytest.fixture(scope="module")
def learnt(data, tmp_path_factory):
    """The user's own model, which has learnt to tell each pixel by its colour."""
    flags = {"steps": 60, "learning_rate": 0.5, "crop": 8, "max_turn": 30, "flip": True}
    flags["ignore_value"] = 255
    workdir = tmp_path_factory.mktemp("learnt")
    return caps_jax.fit(data, task="segmentation", model=Pixelwise, workdir=workdir, **flags)


def write_masks(run, output, *paths):
    given = {"workdir": str(run.path), "output": output and str(output), "trust_code": True}
    predict.main(predict.Settings(paths=tuple(map(str, paths)), **given))


def test_it_learns_and_reports(learnt):
    assert learnt.result["test_dice"] == learnt.result["test_iou"] == 1
    assert learnt.result["test_baseline"]["dice"] < 0.1
    page = (learnt.path / "report.html").read_text()
    assert "The worst" in page and "The best" in page and page.count("Dice 1.000") == 6


def test_other_data_is_scored_by_the_values_in_its_masks(learnt):
    swapped = np.uint8([0, 200, 100])[MASKS]
    scores = [
        caps_jax.evaluate(learnt.path, (IMAGES, x), trust_code=True, keep_copies=True)
        for x in (VALUES[MASKS], swapped)
    ]
    assert [(x["test_dice"], x["test_examples"]) for x in scores] == [(1, 40), (0, 40)]
    assert (
        caps_jax.evaluate(learnt.path, trust_code=True)["test_loss"] == learnt.result["test_loss"]
    )


def test_other_data_is_read_as_the_runs_was_and_without_what_trained_it(learnt):
    void = np.where(MASKS == 2, 255, VALUES[MASKS]).astype(np.uint8)
    scores = caps_jax.evaluate(learnt.path, (IMAGES, void), trust_code=True)
    assert [scores[f"test_{x}"] for x in ("dice", "examples", "copies")] == [1, 10, 30]
    trained = np.isin(fingerprints(IMAGES), np.load(learnt.path / "fingerprints.npz")["train"])
    with pytest.raises(RunError, match=r"all these images.* have trained .* --keep_copies"):
        caps_jax.evaluate(learnt.path, (IMAGES[trained], void[trained]), trust_code=True)


def test_scores_are_taken_at_each_masks_own_size(tmp_path):
    """The network sees an eighth of each side, where most of these specks are gone."""
    images, masks = IMAGES.repeat(8, 1).repeat(8, 2), np.zeros((40, 96, 128), np.uint8)
    for n, mask in enumerate(masks):
        mask[n : n + 2, n : n + 2] = 255
    flags = {"model": Pixelwise, "task": "segmentation", "image_size": 16, "steps": 30}
    flags |= {"loss": "cross_entropy", "learning_rate": 0.5, "workdir": tmp_path / "run"}
    run = caps_jax.fit((images, masks), **flags)
    assert not np.any(run.model.predict(images).masks)
    assert [run.result[x] for x in ("test_dice", "validation_dice", "test_pooled_dice")] == [0] * 3
    assert run.result["test_classes"]["255"]["examples"] == run.result["test_examples"] == 6
    masks[0, 0, 0] = 0  # The network cannot see this change, but the scores could.
    with pytest.raises(RunError, match="the masks differ"):
        caps_jax.fit((images, masks), **flags)


@pytest.mark.parametrize("background", [255, "none"])
def test_the_background_is_kept_with_the_run(background, tmp_path):
    """The objects are black, and the masks are twice as large as the network's images."""
    images, masks = (x.repeat(2, 1).repeat(2, 2) for x in shapes.blobs(40))
    flags = {"model": Pixelwise, "task": "segmentation", "image_size": 16, "steps": 60}
    flags |= {"learning_rate": 0.5, "workdir": tmp_path, "background": background}
    run = caps_jax.fit((images, 255 - 255 * masks), **flags)
    assert run.model.class_names == (("0", "255") if background == "none" else ("255", "0"))
    assert run.result["test_baseline"]["dice"] == pytest.approx(
        11 / 23 if background == "none" else 2 / 13
    )
    images, masks = (x.repeat(2, 1).repeat(2, 2) for x in shapes.blobs(10, seed=1))
    scores = caps_jax.evaluate(run.path, (images, 255 - 255 * masks), trust_code=True)
    written = np.array(run.model.class_names, int)[np.array(run.model.predict(images).masks)]
    expected = metrics.jaccard_score(masks.ravel(), written.ravel() == 0, average="macro")
    assert 0.9 < scores["test_miou"] == pytest.approx(expected)


def test_each_mask_has_its_images_name_and_size(learnt, tmp_path):
    (tmp_path / "new/deep").mkdir(parents=True)
    Image.fromarray(IMAGES[0]).save(tmp_path / "new/a.b.bmp")
    turned = Image.Exif()
    turned[274] = 6
    Image.fromarray(np.rot90(IMAGES[1])).resize((60, 48), 0).save(
        tmp_path / "new/deep/c.jpg", exif=turned
    )
    for _ in range(2):  # Its own masks are replaced, and are no inputs.
        write_masks(learnt, tmp_path / "new/out", tmp_path / "new")
    found = {x.relative_to(tmp_path / "new/out").as_posix(): x for x in tmp_path.rglob("*.png")}
    assert found.keys() == {"a.b.png", "deep/c.png"}
    assert_array_equal(Image.open(found["a.b.png"]), VALUES[MASKS[0]])
    large = np.asarray(Image.open(found["deep/c.png"]))
    assert large.shape == (60, 48) and np.mean(large[2::5, 1::3] == VALUES[MASKS[1]]) > 0.97
    assert_array_equal(learnt.model.predict(IMAGES[:3]).masks, MASKS[:3])


def test_no_file_of_the_users_is_overwritten(learnt, data, tmp_path):
    before = tiny.contents(data)
    for folder in ("masks", "images"):
        with pytest.raises(RunError, match="would overwrite"):
            write_masks(learnt, data / folder, data / "images")
    with pytest.raises(RunError, match="would share a mask"):
        write_masks(learnt, tmp_path, data / "images", data / "masks")
    with pytest.raises(RunError, match="give --output=FOLDER"):
        write_masks(learnt, None, data / "images")
    assert tiny.contents(data) == before and not tiny.contents(tmp_path)


def test_the_task_and_the_model_imply_each_other(data):
    flags = {"dataset": str(data)}
    a, b = (plan_run(flags | x) for x in ({"task": "segmentation"}, {"model": "segcaps"}))
    assert a.description == b.description
    with pytest.raises(RunError, match="takes --model=segcaps or unet, not cnn"):
        plan_run(flags | {"task": "segmentation", "model": "cnn"})
    with pytest.raises(RunError, match="mnist has no masks"):
        plan_run({"dataset": "mnist", "model": "unet"})
    for more in (flags | {"model": "unet", "loss": "margin"}, {"dataset": "mnist", "loss": "dice"}):
        with pytest.raises(RunError, match=r"--loss must be one of .*cross_entropy"):
            train.main(more)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [{"model": "segcaps", "routing_iters": 2, "decoder": "dense"}, {"model": "unet"}]
)
def test_it_sweeps_resumes_and_exports(model, data, tmp_path, sweeps_on_one_device, monkeypatch):
    # Then the larger maps form their votes again for the gradient, as those of large images do.
    monkeypatch.setattr(shared_conv_caps, "_REMAT_THRESHOLD", 3000)
    flags = model | {"dataset": str(data), "steps": 4, "log_every": 1, "checkpoint_every": 2}
    flags |= {"keep_checkpoints": 2}
    sweep.main(flags | {"grid": ("seed=0,1",), "workdir": str(tmp_path / "sweep")})
    with (tmp_path / "sweep/results.csv").open(encoding="utf-8-sig") as file:
        first, second = sorted(csv.DictReader(file), key=lambda row: row["seed"])
    assert first["validation_loss"] != second["validation_loss"] and first["test_dice"]

    # A trial has one device, and the lone run that resumes it has four.
    trial = tmp_path / "sweep" / first["trial"]
    run = shutil.copytree(trial, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    (run / "result.json").unlink()
    train.main(flags | {"workdir": str(run)})
    resumed, whole = ([x["loss"] for x in tiny.metrics(y) if "loss" in x] for y in (run, trial))
    assert_allclose(resumed, whole, rtol=1e-3)
    assert json.loads((run / "result.json").read_text())["devices"] == 4

    images = np.float32(IMAGES[:5] / 255)
    expected = nnx.jit(lambda model: model(images).probabilities)(caps_jax.load(run))
    export.main(export.Settings(workdir=str(run), output=str(tmp_path / "model.jax")))
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert_allclose(exported.call(images)[0], expected, atol=1e-4)
    pytest.importorskip("jax2onnx")
    export.main(export.Settings(workdir=str(run), output=str(tmp_path / "model.onnx")))
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(None, {"images": images})[0], expected, atol=1e-4)
