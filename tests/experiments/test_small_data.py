"""From a CSV with groups and uneven classes to scores, folds and pictures."""

import csv
import html
import re

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from sklearn import metrics

import caps_jax
from caps_jax.models.own import OwnModel
from caps_jax.serving import regions
from experiments import predict, sweep
from tests import shapes

FLAGS = {"conv_features": 4, "primary_types": 2, "class_dim": 4, "decoder": "none"}
FLAGS |= {"batch_size": 8, "steps": 30, "image_size": 8, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    """Pairs of copies of one picture. Its class is "=rare" in a quarter, and does not show."""
    folder, rows = tmp_path_factory.mktemp("small"), [("path", "label", "group")]
    noise = np.random.default_rng(0).integers(256, size=(80, 12, 12, 3), dtype=np.uint8)
    for n in range(160):
        Image.fromarray(noise[n // 2] // 64).save(folder / f"{n}.png")
        rows.append((f"{n}.png", "usual" if n // 2 % 4 else "=rare", n // 2))
    with (folder / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "list.csv"


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.slow
def test_the_scores_follow_from_the_predictions_and_lead_the_report(listing, tmp_path, capsys):
    run = caps_jax.fit(listing, workdir=tmp_path, monitor="recall:=rare", **FLAGS)
    result, out = run.result, capsys.readouterr().out
    assert (
        out.index("=rare 30/4/6, usual 90/12/18")
        < out.index("--class_weights=balanced")
        < out.index("Starting")
    )
    assert (result["test_groups"], result["validation_recall:=rare"]) == (12, 0)
    assert result["test_accuracy"] == result["test_baseline"]["accuracy"] == 0.75

    header, *rows = rows_of(tmp_path / "predictions.csv")
    assert header == ["example", "label", "prediction", "'=rare", "usual"]
    _, labels, answers, *lengths = zip(*rows, strict=True)
    assert result["test_balanced_accuracy"] == metrics.balanced_accuracy_score(labels, answers)
    rare, usual = np.float64(np.float32(lengths))
    assert result["test_auroc"] == pytest.approx(
        metrics.roc_auc_score(labels, usual / (rare + usual))
    )

    page = html.unescape((tmp_path / "report.html").read_text())
    places = [
        page.index(x)
        for x in ("Balanced accuracy", "Always usual", "no probability", "<h2>Errors", "<h2>Curves")
    ]
    assert places == sorted(places)
    errors = page[places[3] : page.index("<h2>Confusion")]
    assert "6 test images are wrong" in errors
    assert len(pictures := re.findall('src="(.*?)"', errors)) == len({*pictures}) == 3

    settings = predict.Settings(
        workdir=str(tmp_path),
        paths=(str(listing.parent / "0.png"),) * 2,
        regions=str(tmp_path / "maps"),
    )
    predict.main(settings)
    assert sorted(x.name for x in (tmp_path / "maps").iterdir()) == [
        "0.png-2.regions.png",
        "0.png.regions.png",
    ]


@pytest.mark.slow
def test_folds_are_ranked_as_one_setting_and_weights_balance_the_answers(listing, tmp_path, capsys):
    flags = FLAGS | {"dataset": str(listing), "workdir": str(tmp_path), "steps": 60}
    flags["scale_input"] = False  # Scaled up, the noise would be learnt by heart.
    sweep.main(flags | {"folds": 2, "class_weights": "balanced", "monitor": "loss"})
    lines = capsys.readouterr().out.splitlines()
    (command,) = (line for line in lines if line.startswith("python -m experiments.train"))
    assert "--fold" not in command
    header, *rows = rows_of(tmp_path / "results.csv")
    losses = [float(row[header.index("validation_loss")]) for row in rows]
    assert lines[-1] == (
        f"Over 2 folds, the setting has a mean validation loss of {np.mean(losses):.4f}, with a "
        f"standard deviation of {np.std(losses, ddof=1):.4f}."
    )
    names, *joined = rows_of(tmp_path / "fold_predictions.csv")
    assert names == ["fold", "example", "label", "prediction", "'=rare", "usual"]
    tested = [x[0] for x in rows_of(tmp_path / rows[0][0] / "predictions.csv")[1:]]
    assert sorted([*tested, *(x[1] for x in joined)]) == sorted(f"{n}.png" for n in range(160))
    for row in rows:
        is_right = [x[2] == x[3] for x in joined if x[0] == row[header.index("fold")]]
        assert np.mean(is_right) == pytest.approx(float(row[header.index("validation_accuracy")]))
    again = caps_jax.evaluate(tmp_path / rows[0][0], split="validation")
    assert again["validation_loss"] == pytest.approx(losses[0], rel=1e-5)
    # With nothing to see, even classes give equal lengths. Unweighted, they are 0.42 and 0.79.
    lengths = np.float32([x[3:] for x in rows_of(tmp_path / rows[0][0] / "predictions.csv")[1:]])
    assert abs(np.diff(lengths.mean(0))) < 0.18


def test_the_regions_that_make_an_answer_are_found():
    class Corner(nnx.Module):
        def __call__(self, x):
            return x[:, :6, 18:].mean((1, 2)) * np.float32([[1, 0, 0]])

    image = shapes.coloured(1, (24, 24))[0][0]
    image[:6, 18:] = 255
    model = caps_jax.TrainedModel(OwnModel(Corner(), (24, 24, 3), 3), "abc")
    found = regions.evidence(model, image, 50)
    assert found[:3, 9:].min() > 0 == abs(found[5:]).max() == abs(found[:, :7]).max()
    assert np.unravel_index(found.argmax(), found.shape) == (1, 10)
