"""The pictures stay small, and take any name."""

import csv
import io
from types import SimpleNamespace

import numpy as np
import pytest
from flax import nnx

from caps_jax import DenseDecoder
from caps_jax.reports import curves, html, lettering, perturbations, report
from caps_jax.support import console, spreadsheet


@pytest.mark.parametrize(("name", "shown"), [("cat\r", r"cat\r"), ("\x1b[2J\0", r"\x1b[2J\x00")])
def test_control_characters_stay_text(name, shown, capsys):
    spreadsheet.write_rows(file := io.StringIO(newline=""), [[name, "b"]])
    assert [*csv.reader(io.StringIO(file.getvalue(), newline=""))] == [[shown, "b"]]
    console.say(name)
    assert capsys.readouterr().out == f"{shown}\n"
    assert html.tag("p", name) == f"<p>{shown}</p>"
    assert lettering.legible(name, "class 0")[0] == shown


def test_a_name_is_drawn_only_in_a_font_that_has_it():
    text, font = lettering.legible("猫", "class 0")
    missing = bytes(font.getmask("\U0010fffd"))
    assert text in ("猫", "class 0")
    assert all(bytes(font.getmask(letter)) != missing for letter in text)


def test_perturbations_do_not_grow_with_the_capsule_or_the_image():
    decoder = DenseDecoder(2, 8192, (224, 112, 3), hidden=(2,), rngs=nnx.Rngs(0))
    drawn = perturbations.perturb(decoder, np.zeros((2, 8192)), np.array([0.1, 0.9]))
    assert (drawn.shape, drawn.dtype) == ((32, 11, 48, 24, 3), np.uint8)


def test_curves_are_smoothed_and_by_epoch(monkeypatch):
    monkeypatch.setattr(curves, "figure_to_picture", lambda figure: figure)
    log = [{"step": 10 * n, "loss": n % 2, "learning_rate": n % 2} for n in range(1, 201)]
    losses, rates = curves.plot_curves(log, 100).axes
    assert (losses.get_xlabel(), losses.lines[0].get_xdata()[-1]) == ("epoch", 20)
    assert np.ptp(losses.lines[0].get_ydata()[5:]) < 0.2 < np.ptp(rates.lines[0].get_ydata())


@pytest.mark.parametrize(("later", "has_passed"), [(0.1, True), (0.8, False)])
def test_a_warning_that_has_passed_says_so(later, has_passed):
    log = [{"step": n, "margin_loss": 0.81 if n <= 60 else later} for n in range(1, 99)]
    found = SimpleNamespace(log=[*log, {"step": 60, "warning": "stuck"}])
    assert len(report._warnings(found)) == 1 - has_passed
    assert ("has passed" in "".join(report._warnings(found, passed=True))) == has_passed
