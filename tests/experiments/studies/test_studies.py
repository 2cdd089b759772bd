"""Every study runs, and chooses by validation alone."""

import importlib
import json

import numpy as np
import pytest
from PIL import Image

from caps_jax.models import saved
from experiments.data.dataset import Dataset, Split
from experiments.errors import RunError
from experiments.studies import contest, parts
from experiments.training.step import Learner
from tests import shapes, tiny

pytestmark = pytest.mark.slow

# Networks, and tables.
STUDIES = {
    "table": (6, 1),
    "multimnist": (3, 1),
    "affine": (5, 5),
    "viewpoint": (8, 2),
    "parts": (3, 2),
    "equivariance": (3, 6),
    "low_data": (6, 1),
}


@pytest.mark.parametrize("name", STUDIES)
def test_it_writes_tables_and_a_figure(name, tmp_path):
    study, folder = importlib.import_module(f"experiments.studies.{name}"), tmp_path / "study"
    np.savez(tmp_path / "views.npz", **shapes.views())
    own = {"dataset": str(tmp_path / "views.npz")} if name == "viewpoint" else {}
    study.main(study.Settings(size="tiny", seeds=1, workdir=str(folder), **own))
    result = json.loads((folder / "result.json").read_text())
    assert (len(result["networks"]), len(result["tables"])) == STUDIES[name]
    assert {(x["steps"], x["batch_size"]) for x in result["networks"].values()} == {(2, 8)}
    cells = [x for t in result["tables"] for row in t["rows"].values() for x in row.values()]
    assert np.shape(cells)[1] == 1 and np.isfinite(cells).all() and np.max(cells) <= 100
    assert np.asarray(Image.open(folder / "figure.png")).std() > 0


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "table.md").write_text("mine")
    with pytest.raises(RunError, match="is not empty"):
        parts.main(parts.Settings(size="tiny", workdir=str(tmp_path)))
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


def test_the_rate_and_the_early_stop_follow_validation(tmp_path):
    train = Split(*shapes.coloured(60, (8, 8)))
    misleading = train._replace(labels=(train.labels + 1) % 3)
    data = Dataset("shapes", tuple(shapes.COLOURS), train, train, misleading)
    settings = tiny.SETTINGS | {"stem": "downsampling", "steps": 40, "eval_limit": None}
    asked = contest.with_checkpoints(settings, 4), data, (1e-9, 3e-2, 1e30), 2, tmp_path, Learner
    runs = contest.tuned(*asked)
    assert [(x.config.learning_rate, x.config.seed) for x in runs] == [(3e-2, 0), (3e-2, 1)]
    assert len(list(tmp_path.glob("*/result.json"))) == 3
    assert saved.checkpoint_steps(runs[0].folder.path) == [0, 10, 20, 30, 40]

    scored_again = contest.accuracy(runs[0], contest.state_of(runs[0]), misleading)
    assert contest.error_on_test(runs[0]) == 1 - scored_again

    untrained = contest.accuracy(runs[0], contest.state_of(runs[0], 0), train)
    assert untrained < 0.7 < contest.last_validation(runs[0])
    early, late = (contest.stopped_at(runs[0], x) for x in (untrained + 1e-3, 0.999))
    assert early.step == 0 and contest.accuracy(runs[0], late, train) > 0.9

    before = tiny.contents(tmp_path)
    assert [x.folder.path for x in contest.tuned(*asked)] == [x.folder.path for x in runs]
    assert tiny.contents(tmp_path) == before
    with pytest.raises(RunError, match="a run diverged"):
        contest.tuned(asked[0], data, (1e30,), *asked[3:])
