"""A search on many devices, with made-up scores in place of training."""

import json
import math

import pytest

from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import current_versions
from caps_jax.sweeps.queue import Queue
from caps_jax.sweeps.space import Space
from caps_jax.sweeps.study import Study
from caps_jax.sweeps.trials import TrialPlanner
from tests import tiny


def distance(job):
    return abs(math.log10(job.config.learning_rate / 1e-2))


@pytest.mark.parametrize("devices", [8, 32])
def test_tpe_searches_on_any_number_of_devices(devices, tmp_path):
    space = Space(range=("learning_rate=1e-7:1:log",), search="tpe", draws=32)
    planner = TrialPlanner(tiny.SETTINGS, RunDir(tmp_path), tiny.mnist())
    queue = Queue([], Study(space, planner, planner.plan(space.trials({}))))
    distances, rounds = [], []
    while queue.has_more:
        jobs = [job for device in range(devices) if (job := queue.take(device))]
        for job in jobs:
            scores = {"validation_accuracy": 1 - distance(job) / 9, "validation_loss": 1}
            result = scores | {"steps": 6, "versions": current_versions()}
            (tmp_path / job.name).mkdir()
            (tmp_path / job.name / "result.json").write_text(json.dumps(result))
            queue.done(job.name)
        distances += map(distance, jobs)
        rounds.append(len(jobs))
    assert rounds == {8: [8, 8, 8, 8], 32: [10, 11, 11]}[devices]
    # Random draws would be 2.07 decades from the best rate, on average.
    assert sum(distances[-11:]) / 11 < 1.2


def test_a_read_only_study_leaves_its_journal_alone(tmp_path):
    space = Space(range=("learning_rate=1e-7:1:log",), search="tpe", draws=2)
    planner = TrialPlanner(tiny.SETTINGS, RunDir(tmp_path), tiny.mnist())
    planned = planner.plan(space.trials({}))
    (first,) = Study(space, planner, planned).propose(print)
    before = (tmp_path / "optuna.log").stat()
    assert [x.name for x in Study(space, planner, planned, read_only=True).proposed] == [first.name]
    after = (tmp_path / "optuna.log").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
