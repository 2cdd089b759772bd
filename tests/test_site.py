"""The manual builds as a site, and its tour runs."""

import re
from pathlib import Path

import pytest

import caps_jax
from caps_jax.config.settings import FIELDS
from tests import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_site_builds_without_a_warning_and_has_every_export_and_flag(tmp_path):
    pytest.importorskip("sphinx")
    process = tiny.python(
        "-m", "sphinx", "-W", "-q", "-c", "docs", ".", tmp_path / "site", cwd=ROOT
    )
    assert process.returncode == 0, process.stderr
    reference = (tmp_path / "site/docs/reference.html").read_text(encoding="utf-8")
    assert {*re.findall(r'id="caps_jax\.(\w+)"', reference)} == {*caps_jax.__all__}
    assert "CapsNet(image_shape, num_classes, *, stem='paper'," in re.sub("<.*?>", "", reference)
    assert {*re.findall(r"--(?:\[no\])?(\w+)<", reference)} >= {*FIELDS, "grid", "scan", "poses"}
    assert "docs/tour.html" in (tmp_path / "site/index.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_tour_runs_and_is_saved_with_its_pictures(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    tour = nbformat.read(ROOT / "docs/tour.ipynb", 4)

    def pictures():
        outputs = (x for cell in tour.cells for x in cell.get("outputs", []))
        return sum("image/png" in x.get("data", {}) for x in outputs)

    saved = pictures()
    nbclient.NotebookClient(tour).execute(cwd=tmp_path, env=tiny.environment(devices=1))
    assert pictures() == saved == 7
