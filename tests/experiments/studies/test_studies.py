"""Every study runs, and chooses by validation alone."""

import importlib
import json

import numpy as np
import pytest
from PIL import Image

from caps_jax.data.dataset import Dataset, Split
from caps_jax.runs import records
from caps_jax.runs.description import read_description
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from experiments.studies import multimnist, parts, study, tuning
from tests import shapes, tiny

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

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sweeps_on_one_device")]


@pytest.mark.parametrize("name", STUDIES)
def test_it_writes_tables_and_a_figure(name, tmp_path):
    module, folder = importlib.import_module(f"experiments.studies.{name}"), tmp_path / "study"
    np.savez(tmp_path / "views.npz", **shapes.views())
    own = {"dataset": str(tmp_path / "views.npz")} if name == "viewpoint" else {}
    own |= {"trunks": "own"} if hasattr(module, "heads") else {}
    module.main(module.Settings(size="tiny", seeds=1, workdir=str(folder), **own))
    result = json.loads((folder / "result.json").read_text())
    assert (len(result["networks"]), len(result["tables"])) == STUDIES[name]
    assert {(x["steps"], x["batch_size"]) for x in result["networks"].values()} == {(2, 8)}
    cells = [x for t in result["tables"] for row in t["rows"].values() for x in row.values()]
    assert np.shape(cells)[1] == 1 and np.isfinite(cells).all() and np.max(cells) <= 100
    assert np.asarray(Image.open(folder / "figure.png")).std() > 0


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("multimnist", {"trunks": "paper", "heads": "scaled", "decoder": True}),
        ("more_objects", {"trunks": "deep", "heads": "max-min"}),
    ],
)
def test_heads_on_one_trunk(name, flags, tmp_path):
    module = importlib.import_module(f"experiments.studies.{name}")
    module.main(module.Settings(size="tiny", seeds=1, workdir=str(tmp_path), **flags))
    (table,) = json.loads((tmp_path / "result.json").read_text())["tables"]
    assert ",".join(table["rows"]) == flags["heads"] and flags["trunks"] in table["title"]


def test_the_curve_over_scales_changes_the_scale_alone(tmp_path):
    flags = {"size": "tiny", "seeds": 1, "steps": 3, "learning_rate": 0.02, "trunks": "paper"}
    multimnist.main(multimnist.Settings(workdir=str(tmp_path), **flags))
    errors, curve = json.loads((tmp_path / "result.json").read_text())["tables"]
    assert [*errors["rows"]] == ["plain", "uniform", "dynamic", "scaled", "max-min"]
    assert [*curve["rows"]["paper trunk"]] == ["1", "3", "10", "30", "100", "learnt"]
    runs = [read_description(x.parent).settings() for x in tmp_path.glob("*/config.json")]
    dynamic = [x for x in runs if x.get("routing") == "dynamic"]
    scales = sorted((x.pop("learn_agreement_scale"), x.pop("agreement_scale")) for x in dynamic)
    assert scales == [*((False, x) for x in (1, 3, 10, 30, 100)), (True, 10)]
    assert dynamic == [dynamic[0]] * 6


def test_flags_set_the_length_and_the_rate(tmp_path):
    settings = study.Settings(
        size="tiny", seeds=1, steps=3, learning_rate=0.02, workdir=str(tmp_path)
    )
    train = Split(*shapes.coloured(24, (8, 8)))
    data = Dataset("shapes", tuple(shapes.COLOURS), train, train, train)
    shared = tiny.SETTINGS | {"stem": "downsampling", "steps": 40}
    with study.open_study("shapes", settings) as it:
        [(_, run)] = it.compare({"capsules": {}}, shared, data, stoppable=True)
        it.table("Error").add("capsules", "test", tuning.error_on_test(run))
    budget = json.loads((tmp_path / "result.json").read_text())["networks"]["capsules"]
    assert (budget["steps"], budget["learning_rate"], budget["rates_tried"]) == (3, 0.02, [0.02])
    assert records.checkpoint_steps(run.folder.path) == [0, 1, 2, 3]


def test_arms_in_one_folder_keep_their_own_settings(tmp_path):
    """The second arm's flags all agree with the first one's run, and yet it is not that run."""
    train = Split(*shapes.coloured(24, (8, 8)))
    data = Dataset("shapes", tuple(shapes.COLOURS), train, train, train)
    shared = tiny.SETTINGS | {"stem": "downsampling", "steps": 2}
    arms = {"changed": {"routing": "uniform", "m_plus": 0.8, "decoder": "none"}, "usual": {}}
    settings = study.Settings(size="tiny", seeds=1, learning_rate=0.02, workdir=str(tmp_path))
    runs = dict(study.Study("shapes", settings).compare(arms, shared, data))
    assert (runs["usual"].config.routing, runs["usual"].config.m_plus) == ("dynamic", 0.9)
    for name, own in arms.items():
        alone = plan_run(shared | own | {"learning_rate": 0.02}, data)
        assert read_description(runs[name].folder.path) == alone.description


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "table.md").write_text("mine")
    with pytest.raises(RunError, match="is not empty"):
        parts.main(parts.Settings(size="tiny", workdir=str(tmp_path)))
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "rates, tried",
    [
        ((1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 3e-2, 1e30, 1e31), slice(3, 8)),
        ((1e-9, 1e-8, 3e-2, 1e28, 1e29, 1e30, 1e31, 1e32, 1e33), slice(1, 6)),
    ],
)
def test_the_search_goes_on_until_the_best_rate_is_between_worse_ones(rates, tried, tmp_path):
    train = Split(*shapes.coloured(60, (8, 8)))
    data = Dataset("shapes", tuple(shapes.COLOURS), train, train, train)
    settings = tiny.SETTINGS | {"stem": "downsampling", "steps": 40, "eval_limit": None}
    [run], seen = tuning.tune_rate(settings, data, rates, 1, tmp_path)
    assert (run.config.learning_rate, tuple(seen)) == (3e-2, rates[tried])
    assert len(list(tmp_path.iterdir())) == len(seen)


def test_the_rate_and_the_early_stop_follow_validation(tmp_path):
    train = Split(*shapes.coloured(60, (8, 8)))
    misleading = train._replace(labels=(train.labels + 1) % 3)
    data = Dataset("shapes", tuple(shapes.COLOURS), train, train, misleading)
    settings = tiny.SETTINGS | {"stem": "downsampling", "steps": 40, "eval_limit": None}
    asked = tuning.with_checkpoints(settings, 4), data, (1e-9, 3e-2, 1e30), 2, tmp_path
    runs, _ = tuning.tune_rate(*asked)
    assert [(x.config.learning_rate, x.config.seed) for x in runs] == [(3e-2, 0), (3e-2, 1)]
    assert len(list(tmp_path.glob("*/result.json"))) == 3
    assert records.checkpoint_steps(runs[0].folder.path) == [0, 10, 20, 30, 40]

    scored_again = tuning.accuracy(runs[0], runs[0].saved_state(), misleading)
    assert tuning.error_on_test(runs[0]) == 1 - scored_again

    untrained = tuning.accuracy(runs[0], runs[0].saved_state(0), train)
    assert untrained < 0.7 < tuning.final_validation_accuracy(runs[0])
    early, late = (tuning.early_stopped_state(runs[0], x) for x in (untrained + 1e-3, 0.999))
    assert early.step == 0 and tuning.accuracy(runs[0], late, train) > 0.9

    before = tiny.contents(tmp_path)
    assert [x.folder.path for x in tuning.tune_rate(*asked)[0]] == [x.folder.path for x in runs]
    assert tiny.contents(tmp_path) == before
    with pytest.raises(RunError, match="a run diverged"):
        tuning.tune_rate(asked[0], data, (1e30,), *asked[3:])
