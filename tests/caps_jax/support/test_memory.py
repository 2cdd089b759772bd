import platform
from pathlib import Path

import pytest

from caps_jax.support import memory
from tests import tiny

# The second large block costs no page faults if the first one's memory was kept.
_FAULTS = """
import resource, sys, threading
import numpy as np
import caps_jax
from experiments import command
from caps_jax.support import memory

def twice():
    np.ones(2**24).sum()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    np.ones(2**24).sum()
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

def main(_):
    memory.make_room(*((1, 4) if caller == "large step" else (1, 100)))
    thread = threading.Thread(target=twice)
    thread.start()
    thread.join()

caller = sys.argv.pop()
main(None) if caller == "library" else command.run_on_flags([], main)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize("caller", ["command", "large step", "library"])
@pytest.mark.slow
def test_a_command_keeps_freed_memory_and_the_library_changes_nothing(caller):
    process = tiny.python("-c", _FAULTS, caller)
    assert (int(process.stdout) < 32) == (caller == "command"), process.stderr


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("0::/", "memory.max"),
        ("3:cpu:/a\n2:blkio,memory:/docker/x", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_cgroups_cap_is_seen(groups, file, tmp_path, monkeypatch):
    for name, text in {
        "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        f"sys/fs/cgroup/{file}": "1000\n",
        "proc/self/cgroup": groups,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    read = Path.read_text
    with monkeypatch.context() as patch:  # The folder stands for the root.
        patch.setattr(Path, "read_text", lambda x, **y: read(tmp_path / x.relative_to("/"), **y))
        found = memory.host_bytes()
    assert found == 1000
