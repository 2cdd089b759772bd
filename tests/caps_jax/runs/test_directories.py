"""Folders that live in a store: the order of changes, and a real S3 server on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caps_jax
from caps_jax.runs import directories, stores
from caps_jax.runs.outputs import writable
from caps_jax.runs.stores import in_stages
from caps_jax.support.errors import RunError
from caps_jax.training.tracker import Tracker
from experiments import sweep
from tests import tiny

CHECKPOINT = ("about/metadata", "model/a", "optimizer/b")
USER, PASSWORD = "tester", "a test's secret"


class Objects:
    """A bucket whose writer is killed after so many changes."""

    def __init__(self, files, changes=10**9):
        self.files, self.changes = dict(files), changes

    def names(self):
        return sorted(self.files)

    def read(self, names):
        return [*map(self.files.get, names)]

    def write(self, changes):
        ordered = [item for stage in in_stages(changes) for item in stage.items()]
        changed = self.files | dict(ordered[: self.changes])
        self.files = {name: x for name, x in changed.items() if x is not None}


def run_at(step, **more):
    """A run's files. Each checkpoint names its best one."""
    folders = (f"checkpoints/{step}", f"checkpoints/best-{step}")
    files = {f"{x}/{name}": b"%d" % step for x in folders for name in CHECKPOINT}
    return files | {"config.json": b"", "metrics.jsonl": b"%d" % step} | more


@settings(max_examples=60)
@given(st.integers(0, 14), st.randoms())
def test_a_push_that_is_cut_anywhere_leaves_a_run_that_resumes(changes, random):
    old, new = run_at(3), run_at(6) | {"result.json": b""}
    items = [*(dict.fromkeys(old) | new).items()]
    random.shuffle(items)
    (store := Objects(old, changes)).write(dict(items))
    (copy := directories.RemoteDir("any", lambda _: store)).pull()
    names = sorted(x.relative_to(copy.path).as_posix() for x in tiny.files(copy.path))
    newest = max(int(x.name) for x in copy.path.glob("checkpoints/[0-9]*"))
    assert {*run_at(newest)} <= {*names}
    assert all(len([*x.glob("*/*")]) == 3 for x in copy.path.glob("checkpoints/*"))
    assert int((copy.path / "metrics.jsonl").read_bytes()) >= newest
    assert newest == 6 or "result.json" not in names
    store.changes = 10**9
    copy.push()
    assert store.names() == names


def test_the_newer_of_two_processes_wins():
    store = Objects(run_at(3))
    first, second = (directories.RemoteDir("any", lambda _: store) for _ in range(2))
    for copy, text in ((first, "first"), (second, "second")):
        copy.pull()
        copy.take_over()
        (copy.path / "metrics.jsonl").write_text(text)
    second.push()
    with pytest.raises(RunError, match="another process has taken any over"):
        first.push()
    assert store.files["metrics.jsonl"] == b"second"


def test_an_older_sweep_cannot_take_a_trial_from_a_newer_one():
    buckets = {"sweep": Objects({}), "sweep/trial": Objects(run_at(3))}
    older, newer = (directories.RemoteDir("sweep", buckets.get) for _ in range(2))
    older.take_over()
    newer.take_over()
    (trial := newer / "trial").pull()
    trial.take_over()
    with pytest.raises(RunError, match="another process has taken sweep over"):
        (older / "trial").take_over()
    (trial.path / "metrics.jsonl").write_text("newer")
    trial.push()
    assert buckets["sweep/trial"].files["metrics.jsonl"] == b"newer"


def test_a_remote_run_is_read_from_one_copy_until_it_changes(monkeypatch):
    store = Objects(run_at(3) | {"checkpoints/6/model/a": b"", "tensorboard/events": b""})
    monkeypatch.setattr(directories, "at", lambda x: directories.RemoteDir(x, lambda _: store))
    first = directories.readable("gs://lab/run")
    assert {x.as_posix() for x in tiny.contents(first)} == {*run_at(3)}
    assert directories.readable("gs://lab/run") == first
    store.files = run_at(6)
    assert (directories.readable("gs://lab/run") / "metrics.jsonl").read_bytes() == b"6"
    assert (first / "metrics.jsonl").read_bytes() == b"3"


def test_a_silent_server_is_given_up_and_was_asked_in_the_users_region(
    monkeypatch, tmp_path, capfd
):
    monkeypatch.setattr(stores, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(stores, "_PROBE_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name, value in aws_variables(f"127.0.0.1:{server.getsockname()[1]}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_REGION", "eu-north-1")
        with pytest.raises(OSError, match=r"s3://lab/run \(the server does not answer"):
            stores.Bucket("s3://lab/run").names()
        with server.accept()[0] as connection:
            assert b"/eu-north-1/s3/aws4_request" in connection.recv(2**16)
    assert not capfd.readouterr().err


def test_other_addresses_are_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: caps_jax.fit("absent", workdir="az://a/b"),
        lambda: caps_jax.load("https://a/b"),
    ):
        with pytest.raises(ValueError, match="gs://BUCKET/FOLDER or s3://BUCKET/FOLDER"):
            call()
    with pytest.raises(RunError, match="no local file"):
        writable("gs://bucket/scores.json", bool)
    assert not [*tmp_path.iterdir()]


def aws_variables(address):
    return {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """MinIO, with the bucket s3://lab. CI names the program, and then it must be there."""
    if not (minio := os.environ.get("CAPS_JAX_MINIO") or shutil.which("minio")):
        pytest.skip("MinIO is not installed")
    (disk := tmp_path_factory.mktemp("minio") / "disk" / "lab").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    keys = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(disk.parents[1])}
    command = [minio, "server", "--quiet", "--address", address, disk.parent]
    with (
        subprocess.Popen(command, env=keys | quiet) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in aws_variables(address).items():
            patch.setenv(name, value)
        try:
            while server.poll() is None and not is_ready(address):
                time.sleep(0.1)
            yield "s3://lab"
        finally:
            server.kill()


def is_ready(address):
    try:
        return requests.get(f"http://{address}/minio/health/cluster", timeout=5).ok
    except requests.ConnectionError:
        return False


@pytest.mark.slow
def test_runs_and_sweeps_go_on_from_a_bucket(s3, finished, tmp_path, monkeypatch, capsys):
    """Every command has a new working copy, as on a machine with an empty disk."""
    monkeypatch.chdir(tmp_path)
    run, record = f"{s3}/my runs/ü", Tracker.record
    with monkeypatch.context() as patch, pytest.raises(RunError, match="saved at step"):
        patch.setattr(
            Tracker, "record", lambda *x: signal.raise_signal(signal.SIGTERM) or record(*x)
        )
        tiny.train(run)
    result = tiny.train(run)
    assert f"Resuming {run} at step 3 of 6" in capsys.readouterr().out
    assert_array_equal(tiny.weights(run), tiny.weights(finished))
    assert tiny.metrics(directories.readable(run)) == tiny.metrics(finished)
    assert tiny.train(run) == result
    names = stores.Bucket(run).names()
    assert {x.split("/")[1] for x in names if x.startswith("checkpoints/")} == {"3", "6"}
    assert "report.html" in names
    with pytest.raises(RunError, match="is not empty and holds no run"):
        tiny.train(f"{s3}/my runs")
    with pytest.raises(OSError, match="cannot use s3://absent/run"):
        tiny.train("s3://absent/run")

    flags = tiny.SETTINGS | {"workdir": f"{s3}/sweep", "search": "tpe", "range": ("m_plus=0.7:1",)}
    for draws in (1, 2):
        sweep.main(flags | {"draws": draws})
    assert "Trials: 2, of which 1 are left" in capsys.readouterr().out
    (table,) = stores.Bucket(f"{s3}/sweep").read(["results.csv"])
    assert table.count(b"finished") == 2
    assert not [*tmp_path.iterdir()]
