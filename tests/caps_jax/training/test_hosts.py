"""Two real processes, of two devices each, on this machine's loopback address."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from numpy.testing import assert_allclose

from caps_jax.support.errors import RunError
from caps_jax.training import caches, hosts
from caps_jax.training.hosts import Cluster
from tests import tiny

# Keeps the collectives on loopback, whatever the host's name stands for. Then it trains,
# and raises a signal in it before a given step.
LAUNCH = """
import functools, itertools, runpy, signal, sys
from jaxlib import _jax
from caps_jax.training.parallel import Steps

gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
number, step = int(sys.argv.pop(1)), int(sys.argv.pop(1))
train, count = Steps.train, itertools.count(1)

def interrupted(*args):
    if next(count) == step:
        signal.raise_signal(number)
    return train(*args)

Steps.train = interrupted
runpy.run_module("experiments.mnist", run_name="__main__")
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def pair(root, *flags, faults=((0, 0), (0, 0)), second=(), devices=(2, 2)):
    """Each process has a folder of its own, as on hosts that share no disk."""
    address = free_address()
    cluster = [f"--coordinator={address}", "--num_processes=2", "--peer_timeout=10"]

    def process(n):
        (root / str(n)).mkdir(exist_ok=True)
        arguments = [*tiny.FLAGS, *cluster, f"--process_id={n}", "--workdir=run", *flags]
        arguments += second if n else []
        return tiny.python(
            "-c", LAUNCH, *faults[n], *arguments, devices=devices[n], cwd=root / str(n)
        )

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(process, range(2)))


def assert_exit_codes(processes, *codes):
    assert tuple(x.returncode for x in processes) == codes, [x.stderr[-3000:] for x in processes]


@pytest.mark.slow
def test_two_processes_match_one_and_resume_after_one_is_killed(finished, tmp_path):
    killed = pair(tmp_path, faults=[(0, 0), (int(signal.SIGKILL), 5)])
    assert killed[1].returncode == -signal.SIGKILL
    assert killed[0].returncode in (1, -signal.SIGABRT)  # The latter is JAX's, for lost heartbeats.
    first, second = pair(tmp_path)
    assert_exit_codes([first, second], 0, 0)
    assert "Devices: 4 x cpu in 2 processes." in first.stdout
    assert "at step 3 of 6" in first.stdout
    assert "accuracy" not in second.stdout + second.stderr
    assert not list((tmp_path / "1").iterdir())
    run = tmp_path / "0/run"
    assert tiny.metrics(run) == [pytest.approx(x, rel=1e-5) for x in tiny.metrics(finished)]
    assert_allclose(tiny.weights(run), tiny.weights(finished), atol=1e-5)
    result = json.loads((run / "result.json").read_text())
    assert (result["test_examples"], result["devices"]) == (20, 4)
    (run / "result.json").unlink()
    assert tiny.train(run)["test_loss"] == pytest.approx(result["test_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_stops_both(tmp_path):
    flags = "--steps=30", "--checkpoint_every=100"
    assert_exit_codes(pair(tmp_path, *flags, faults=[(0, 0), (int(signal.SIGTERM), 2)]), 143, 143)
    assert (tmp_path / "0/run/checkpoints/20").exists()


@pytest.mark.slow
def test_processes_with_other_settings_are_refused(tmp_path):
    processes = pair(tmp_path, second=["--seed=1"])
    assert_exit_codes(processes, 1, 1)
    assert "the processes differ" in processes[0].stderr
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.slow
def test_processes_with_unequal_devices_are_refused(tmp_path):
    processes = pair(tmp_path, devices=(2, 1))
    assert_exit_codes(processes, 1, 1)
    assert "equally many devices in each process, and these have 2, 1" in processes[0].stderr


@pytest.mark.slow
def test_a_process_that_waits_for_its_peer_says_so_and_can_be_stopped(tmp_path):
    flags = f"--coordinator={free_address()}", "--num_processes=2", "--process_id=0"
    command = sys.executable, "-m", "experiments.mnist", *flags
    with subprocess.Popen(command, env=tiny.environment(), cwd=tmp_path, stdout=-1) as process:
        try:
            assert b"for all 2 processes to join 127.0.0.1:" in process.stdout.readline()
            time.sleep(2)  # By now it is inside JAX's own wait.
            process.terminate()
            assert process.wait(timeout=60) == 143
        finally:
            process.kill()


def test_a_port_that_is_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = {"coordinator": address, "num_processes": 2, "process_id": 0}
        with pytest.raises(RunError, match=f"cannot listen on {address}"), hosts.connected(flags):
            pass


@pytest.mark.slow
def test_a_pod_without_the_flag_is_refused(tmp_path):
    """On a pod, JAX has several processes though `jax.distributed` was never started."""
    on_pod = (
        "import jax, runpy; jax.process_count = lambda: 2; runpy.run_module(%r, None, '__main__')"
    )
    for module, cure in (
        ("experiments.mnist", "add --distributed"),
        ("experiments.sweep", "--ray"),
    ):
        process = tiny.python("-c", on_pod % module, cwd=tmp_path)
        assert (process.returncode, cure in process.stderr) == (1, True), process.stderr
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("platform", "processes", "is_sweep", "is_kept"),
    [
        ("gpu", 1, True, True),
        ("gpu", 2, False, False),
        ("tpu", 2, False, True),
        ("tpu", 1, True, False),
    ],
)
def test_programs_are_cached_only_where_that_is_safe(
    platform, processes, is_sweep, is_kept, monkeypatch, tmp_path
):
    changed = {}
    config = SimpleNamespace(values={"jax_compilation_cache_dir": None}, update=changed.__setitem__)
    fake = SimpleNamespace(
        config=config, default_backend=lambda: platform, process_count=lambda: processes
    )
    monkeypatch.setattr(caches, "jax", fake)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caches.keep_compiled_programs(None, is_sweep)
    kept = {
        "jax_compilation_cache_dir": str(tmp_path / "caps_jax"),
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    assert changed == (kept if is_kept else {})


def test_no_cache_is_kept_where_a_file_is_in_the_way(tmp_path):
    (tmp_path / "file").touch()
    assert caches._can_write(tmp_path / "new" / "cache")
    assert not caches._can_write(tmp_path / "file" / "cache")


def test_each_instruction_set_has_a_cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(caches, "_CPU_INFO", info := tmp_path / "cpuinfo")
    folders = [caches._default_folder(False)]
    for text in ("cpu MHz: 1\nflags : avx2", "cpu MHz: 2\nflags : avx2", "flags : avx2 avx512f"):
        info.write_text(text)
        folders.append(caches._default_folder(False))
    unknown, narrow, again, wide = folders
    assert unknown is None and narrow == again != wide


@pytest.mark.slow
def test_another_seed_compiles_nothing_anew(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    kept = []
    for seed in (0, 1):
        flags = *tiny.FLAGS, f"--seed={seed}"
        process = tiny.python("-m", "experiments.mnist", *flags, devices=1, cwd=tmp_path)
        assert process.returncode == 0 and "cpu_aot_loader" not in process.stderr, process.stderr
        kept.append({*tmp_path.glob("cache/caps_jax/cpu-*/*")})
    assert kept[0] == kept[1] != set()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"coordinator": "127.0.0.1:1"}, "give all of"),
        ({"coordinator": "127.0.0.1", "num_processes": 2, "process_id": 0}, "must be HOST:PORT"),
        ({"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 2}, "must be below"),
    ],
)
def test_an_incomplete_cluster_is_refused(flags, message):
    with pytest.raises(RunError, match=message):
        Cluster(**flags)


@pytest.mark.slow
def test_a_trace_and_a_compilation_cache_are_written(tmp_path):
    flags = "--profile_steps=2", "--compilation_cache=cache", "--workdir=run", "--decoder=none"
    process = tiny.python("-m", "experiments.mnist", *tiny.FLAGS, *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert list(tmp_path.glob("run/tensorboard/plugins/profile/*/*.xplane.pb"))
    assert list(tmp_path.glob("cache/*"))


@pytest.mark.slow
def test_one_process_races_for_both(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    first, second = pair(tmp_path, "--autotune", "--implementation=cpu")
    assert_exit_codes([first, second], 0, 0)
    assert 'Chose "cpu:' in first.stdout
    assert [len([*(tmp_path / n).glob("cache/caps_jax/routing/*")]) for n in "01"] == [1, 0]
    assert_allclose(tiny.weights(tmp_path / "0/run"), tiny.weights(finished), atol=1e-4)
