"""The command, in processes of its own."""

import json
import signal

import pytest
from numpy.testing import assert_array_equal

import caps_jax
from tests import tiny

# Dies with the checkpoint of step 6 written, but not yet declared whole.
KILLED_IN_A_SAVE = """
import runpy, signal
import orbax.checkpoint as ocp

finalize = ocp.CompositeCheckpointHandler.finalize

def die(self, folder):
    if folder.name.startswith("6"):
        signal.raise_signal(signal.SIGKILL)
    finalize(self, folder)

ocp.CompositeCheckpointHandler.finalize = die
runpy.run_module("experiments.mnist", run_name="__main__")
"""

LOAD = """
import json, sys
import caps_jax
from caps_jax.data.load import load

model = caps_jax.load(sys.argv[1])
print(json.dumps([model.class_names, model(load("mnist").test.images[:4]).lengths.tolist()]))
"""


@pytest.mark.slow
def test_the_same_command_resumes_after_a_kill_in_a_save(finished, tmp_path):
    killed = tiny.python("-c", KILLED_IN_A_SAVE, *tiny.FLAGS, cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = tiny.python("-m", "experiments.mnist", *tiny.FLAGS, cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout.startswith('Devices: 4 x cpu. Back end: "cpu"\n')
    assert "at step 3 of 6" in resumed.stdout
    assert all(word in resumed.stderr for word in ("loss", "accuracy", "images/s", "left"))
    (run,) = (tmp_path / "runs").iterdir()
    assert_array_equal(tiny.weights(run), tiny.weights(finished))
    assert tiny.metrics(run) == tiny.metrics(finished)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["3", "6"]


@pytest.mark.slow
def test_a_new_process_loads_the_model_from_the_folder_alone(finished):
    process = tiny.python("-c", LOAD, finished, devices=1)
    assert process.returncode == 0, process.stderr
    names, lengths = json.loads(process.stdout)
    assert names == list("0123456789")
    assert_array_equal(lengths, caps_jax.load(finished)(tiny.mnist().test.images[:4]).lengths)


@pytest.mark.parametrize("flag", ["--routing_iters=0", "--routing_iters=2.5"])
def test_a_bad_flag_gets_one_line(flag, tmp_path):
    process = tiny.python("-m", "experiments.mnist", flag, cwd=tmp_path)
    (line,) = process.stderr.splitlines()
    assert "routing_iters" in line
    assert (process.returncode, process.stdout) == (1, "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("first", ["", "# A comment\r\n"])
def test_a_flag_file_may_begin_with_a_byte_order_mark(first, tmp_path):
    (tmp_path / "a.flags").write_text(f"{first}--routing_iters=0\r\n", encoding="utf-8-sig")
    process = tiny.python("-m", "experiments.mnist", "--flagfile=a.flags", cwd=tmp_path)
    assert process.stderr.count("\n") == 1 and "routing_iters must" in process.stderr
