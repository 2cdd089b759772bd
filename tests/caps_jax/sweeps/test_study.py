"""A search on many devices, with made-up scores in place of training."""

import json
import math

import optuna
import pytest
from optuna.trial import TrialState, create_trial

from caps_jax.runs import records
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import current_versions
from caps_jax.support.errors import RunError
from caps_jax.sweeps.queue import Queue
from caps_jax.sweeps.space import Space
from caps_jax.sweeps.study import next_params, open_studies
from caps_jax.sweeps.trials import TrialPlanner
from tests import tiny


def distance(job):
    return abs(math.log10(job.config.learning_rate / 1e-2))


def studies(folder, draws, read_only=False, **flags):
    space = Space(range=("learning_rate=1e-7:1:log",), search="tpe", draws=draws, **flags)
    planner = TrialPlanner(tiny.SETTINGS, RunDir(folder), tiny.mnist())
    return open_studies(space, planner, planner.plan(space.trials({})), read_only)


def search(folder, devices, draws, **flags):
    """Returns the jobs of each round."""
    queue, rounds = Queue([], studies(folder, draws, **flags)), []
    while queue.has_more:
        rounds.append([job for device in range(devices) if (job := queue.take(device))])
        for job in rounds[-1]:
            scores = {"validation_accuracy": 1 - distance(job) / 9, "validation_loss": 1}
            result = scores | {"test_loss": 1, "steps": 6, "versions": current_versions()}
            (folder / job.name).mkdir()
            (folder / job.name / "config.json").write_text(json.dumps(job.description.to_json()))
            (folder / job.name / "result.json").write_text(json.dumps(result))
            queue.done(job.name)
    return rounds


@pytest.mark.parametrize("devices", [8, 32])
def test_tpe_searches_on_any_number_of_devices(devices, tmp_path):
    jobs = search(tmp_path, devices, 32)
    rounds, distances = [*map(len, jobs)], [distance(job) for round_ in jobs for job in round_]
    assert rounds == {8: [8, 8, 8, 8], 32: [10, 11, 11]}[devices]
    # Random draws would be 2.07 decades from the best rate, on average.
    assert sum(distances[-11:]) / 11 < 1.2


def test_each_method_gets_the_same_number_of_draws(tmp_path):
    rounds = search(tmp_path, 3, 4, grid=("routing=dynamic,uniform",), compare="routing")
    routings = [job.config.routing for jobs in rounds for job in jobs]
    assert sorted(routings) == ["dynamic"] * 4 + ["uniform"] * 4


@pytest.mark.parametrize("diverged", [{"state": TrialState.FAIL}, {"value": -math.inf}])
def test_diverged_trials_attract_no_proposals(diverged):
    """Release 0.3 stored them with a value."""
    space = {"rate": optuna.distributions.FloatDistribution(1e-6, 1e2, log=True)}

    def trial(rate, **outcome):
        return create_trial(params={"rate": rate}, distributions=space, **outcome)

    pruned = {"state": TrialState.PRUNED, "intermediate_values": {15: 0.5}}
    history = [trial(x, **diverged) for x in (20, 60)]
    history += [trial(x, **pruned) for x in (1e-5, 1e-4, 3e-4)]
    history += [trial(x, state=TrialState.RUNNING) for x in (2e-6, 1e-3, 1e-2, 3e-2, 0.1)]
    rates = [next_params(history, space, "maximize", seed, 10)["rate"] for seed in range(50)]
    assert not any(rate > 5 for rate in rates)  # Random draws would give 8.


def test_resuming_reads_each_trial_a_fixed_number_of_times(tmp_path, monkeypatch):
    def reads(draws):
        search(folder := tmp_path / str(draws), 8, draws)
        paths, read = [], records.read_record
        with monkeypatch.context() as patch:
            patch.setattr(records, "read_record", lambda x: paths.append(x) or read(x))
            assert not Queue([], studies(folder, draws)).has_more
        return len(paths)

    for name in ("8", "32"):
        (tmp_path / name).mkdir()
    assert 32 <= reads(32) <= 4 * reads(8)


def test_a_damaged_trial_or_journal_is_refused_by_name(tmp_path):
    ((job, _),) = search(tmp_path, 2, 2)
    for path in (tmp_path / job.name / "config.json", tmp_path / "optuna.log"):
        whole = path.read_bytes()
        path.write_bytes(whole[:40] + b"\n" + whole[90:])
        with pytest.raises(RunError, match=f"{path.name} is damaged"):
            studies(tmp_path, 3)
        path.write_bytes(whole)
    (study,) = studies(tmp_path, 3)
    assert study.trials_to_come == 1


def test_a_read_only_study_leaves_its_journal_alone(tmp_path):
    ((first,),) = search(tmp_path, 1, 1)
    before = (tmp_path / "optuna.log").stat()
    (study,) = studies(tmp_path, 2, read_only=True)
    assert [x.name for x in study.proposed] == [first.name]
    after = (tmp_path / "optuna.log").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
