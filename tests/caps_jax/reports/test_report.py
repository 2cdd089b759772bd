"""The pictures stay small, and take any name."""

import csv
import io
import json

import numpy as np
import pytest
from flax import nnx

from caps_jax import DenseDecoder
from caps_jax.reports import curves, html, reconstructions
from caps_jax.support import console, writing
from tests import tiny


@pytest.mark.parametrize(("name", "shown"), [("cat\r", r"cat\r"), ("\x1b[2J\0", r"\x1b[2J\x00")])
def test_control_characters_stay_text(name, shown, capsys):
    writing.write_rows(file := io.StringIO(newline=""), [[name, "b"]])
    assert [*csv.reader(io.StringIO(file.getvalue(), newline=""))] == [[shown, "b"]]
    console.say(name)
    assert capsys.readouterr().out == f"{shown}\n"
    assert html.tag("p", name) == f"<p>{shown}</p>"
    assert reconstructions.legible(name, "class 0")[0] == shown


def test_a_name_is_drawn_only_in_a_font_that_has_it():
    text, font = reconstructions.legible("猫", "class 0")
    missing = bytes(font.getmask("\U0010fffd"))
    assert text in ("猫", "class 0")
    assert all(bytes(font.getmask(letter)) != missing for letter in text)


def test_perturbations_do_not_grow_with_the_capsule_or_the_image():
    decoder = DenseDecoder(2, 8192, (224, 112, 3), hidden=(2,), rngs=nnx.Rngs(0))
    drawn = reconstructions.perturb(decoder, np.zeros((2, 8192)), np.array([0.1, 0.9]))
    assert (drawn.shape, drawn.dtype) == ((32, 11, 48, 24, 3), np.uint8)


def test_a_lost_log_gives_an_empty_plot():
    assert curves.plot_curves([], 100).axes == []


def test_curves_are_smoothed_and_by_epoch():
    log = [{"step": 10 * n, "loss": n % 2, "learning_rate": n % 2} for n in range(1, 201)]
    losses, rates = curves.plot_curves(log, 100).axes
    assert (losses.get_xlabel(), losses.lines[0].get_xdata()[-1]) == ("epoch", 20)
    assert np.ptp(losses.lines[0].get_ydata()[5:]) < 0.2 < np.ptp(rates.lines[0].get_ydata())


@pytest.mark.parametrize(("later", "has_passed"), [(0.1, True), (0.8, False)])
def test_a_warning_that_has_passed_says_so(later, has_passed, copy):
    log = [{"step": n, "margin_loss": 0.81 if n <= 3 else later} for n in range(1, 7)]
    log.append({"step": 3, "warning": "stuck"})
    (copy / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in log))
    for name in ("result.json", "report.html"):
        (copy / name).unlink()
    tiny.train(copy)
    page = (copy / "report.html").read_text("utf-8")
    assert ('<p class="warning">Step 3: stuck</p>' in page) != has_passed
    assert ("A warning of step 3 has passed" in page) == has_passed
