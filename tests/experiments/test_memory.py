import platform

import pytest

from tests import tiny

# The second large block costs no page faults if the first one's memory was kept.
_FAULTS = """
import resource, sys, threading
import numpy as np
import caps_jax
from experiments import command

def twice():
    np.ones(2**24).sum()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    np.ones(2**24).sum()
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

def main(_):
    thread = threading.Thread(target=twice)
    thread.start()
    thread.join()

command.run_on_flags([], main) if sys.argv.pop() == "command" else main(None)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize("caller", ["command", "library"])
@pytest.mark.slow
def test_a_command_keeps_freed_memory_and_the_library_changes_nothing(caller):
    process = tiny.python("-c", _FAULTS, caller)
    assert (int(process.stdout) < 32) == (caller == "command"), process.stderr
