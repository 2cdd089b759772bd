"""Sweeps on real Ray nodes, in an empty network namespace. `tests/ray_cluster.py` runs them."""

import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

from caps_jax.runs import records
from tests import tiny

# The namespace of processes ends all of Ray's when the script ends.
NAMESPACE = "unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"


def assert_same_results(first, second):
    ours, theirs = ({x["trial"]: x for x in tiny.table(y / "results.csv")} for y in (first, second))
    assert ours.keys() == theirs.keys()
    for name, row in ours.items():
        assert [row[x] for x in ("status", "steps_taken")] == [
            theirs[name][x] for x in ("status", "steps_taken")
        ]
        for score in ("validation_loss", "test_loss"):
            assert_allclose(float(row[score] or 0), float(theirs[name][score] or 0), rtol=1e-5)
    return sorted(row["status"] for row in ours.values())


@pytest.mark.ray
def test_sweeps_on_ray_give_the_results_of_one_machine(tmp_path):
    script = 'ip link set lo up && exec "$0" -m tests.ray_cluster "$1"'
    command = *NAMESPACE, "sh", "-c", script, sys.executable, tmp_path
    process = subprocess.run(command, env=tiny.environment(), capture_output=True, timeout=1200)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert process.returncode == 0, (process.stderr.decode()[-3000:], logs)

    assert assert_same_results(tmp_path / "ray", tmp_path / "alone") == ["finished"] * 4
    assert logs["ray"].splitlines()[-1] == logs["alone"].splitlines()[-1]
    steps = [line for line in (tmp_path / "steps").read_text().splitlines() if "/ray/" in line]
    # Each trial pauses at steps 3 and 6, and the lost one went on from its checkpoint.
    assert len(steps) == len({*steps}) == 4 * 2
    assert "Ray: trials run on 2 x CPU" in logs["ray"]

    assert "Ray: trials run on 1 x TPU" in logs["stopped"]
    (trial,) = (x.parent for x in tmp_path.glob("stopped/*/config.json"))
    assert 3 < records.checkpoint_steps(trial)[-1] < 3000
    assert [x["status"] for x in tiny.table(tmp_path / "stopped/results.csv")] == ["unfinished"]

    assert f"cannot see {tmp_path}/own/sweep" in logs["hidden"].splitlines()[-1]
    searches = tmp_path / "search", tmp_path / "search alone"
    assert assert_same_results(*searches) == ["finished", "pruned"]
