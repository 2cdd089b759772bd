import platform
import resource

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
        "slurm/job/step/memory.max": "max\n",
        file: "1000\n",
        "cgroup": groups,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.host_bytes() == 1000


def test_ulimits_cap_is_seen_without_the_addresses_that_are_only_reserved(tmp_path, monkeypatch):
    (tmp_path / "statm").write_text("300 100 0 0 0 150 0")
    caps = {resource.RLIMIT_AS: (2**24, 2**24), resource.RLIMIT_DATA: (resource.RLIM_INFINITY,) * 2}
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", caps.get)
    assert memory.host_bytes() == 2**24 - 200 * resource.getpagesize()
    caps[resource.RLIMIT_AS] = (2**24 + 200 * resource.getpagesize(),) * 2
    assert memory.room_for_step(2**23) == 2**23 // 2 // 4  # for two steps, on each of four devices
