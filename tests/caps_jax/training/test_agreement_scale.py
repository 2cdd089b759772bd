"""--agreement_scale is traced, and is all the same a part of the saved model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.config import user_code
from caps_jax.config.networks import network_spec
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import read_result
from caps_jax.sweeps import trials, workers
from caps_jax.training.step import without_traced_settings
from tests import tiny

STRONG = {"vote_scale": 3.0, "decoder": "none", "steps": 2}


def own_rule(votes, iters, agreement_scale=2.0):
    return agreement_scale * votes.mean(1)


def test_trials_share_a_step_and_each_has_its_own_scale(tmp_path, sweeps_on_one_device):
    planner = trials.TrialPlanner(tiny.SETTINGS | STRONG, RunDir(tmp_path))
    planned = planner.plan([{"agreement_scale": 1.0}, {"agreement_scale": 30.0}])
    assert workers.run_all(planned, workers.Devices(planner)) == []
    plain, scaled = (trial.run for trial in planned)
    assert plain.program is scaled.program
    assert [x.description.network.arguments["agreement_scale"] for x in (plain, scaled)] == [1, 30]
    assert (
        read_result(plain.folder.path)["test_loss"] != read_result(scaled.folder.path)["test_loss"]
    )
    assert tiny.metrics(scaled.folder.path)[-1]["agreement_scale"] == 30

    model, test = caps_jax.load(scaled.folder.path), scaled.scored("test")
    loss = caps_jax.margin_loss(model(test.images).lengths, np.eye(10)[test.labels]).mean()
    again = caps_jax.evaluate(scaled.folder.path, eval_limit=20)["test_loss"]
    assert_allclose([loss, again], read_result(scaled.folder.path)["test_loss"], rtol=1e-5)


@pytest.mark.slow
def test_a_learnt_scale_moves_and_is_saved(tmp_path):
    tiny.train(tmp_path, **STRONG, agreement_scale=10.0, learn_agreement_scale=True)
    learnt = caps_jax.load(tmp_path).network.classes.effective_scale()
    assert 1e-3 < abs(learnt - 10) < 0.2
    assert tiny.metrics(tmp_path)[-1]["agreement_scale"] == pytest.approx(learnt)


@pytest.mark.parametrize("routing", ["uniform", "max_min"])
def test_it_is_named_where_it_has_no_effect(routing):
    given = {"routing": routing, "agreement_scale": 10.0}
    assert tiny.plan(**given).notes[0].endswith("--agreement_scale")


def test_the_users_own_option_of_that_name_gets_the_number():
    name = user_code.register(own_rule)
    config = without_traced_settings(tiny.config(routing=name, agreement_scale=5.0))
    spec = network_spec(config, tiny.mnist())
    assert spec.options["routing"] == {"agreement_scale": 5.0}
    assert spec.arguments["agreement_scale"] == 1  # The layer does not apply it a second time.
