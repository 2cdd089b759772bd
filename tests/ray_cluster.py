"""Runs sweeps on real Ray nodes, and kills one of them. Its argument is an empty folder.

Ray probes a public address to learn its own, so this refuses to run unless loopback is the only
network. `tests/experiments/test_ray.py` starts it in such a namespace.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests import tiny

# With a file called "hold" in the folder, a trial stands still after its checkpoint of step 3.
ROUTING = """
import os, pathlib, time
import caps_jax
from caps_jax.training.tracker import Tracker

after_step = Tracker.after_step

def held(tracker, step, *args, **options):
    after_step(tracker, step, *args, **options)
    root = tracker.run.folder.path.parents[1]
    with (root / "steps").open("a") as log:
        print(tracker.run.folder.path, step, file=log)
    if step == 3 and (root / "hold").exists():
        tracker.run.wait()
        (root / f"held-{os.getpid()}").touch()
        while (root / "hold").exists():
            time.sleep(0.1)

Tracker.after_step = held

def mine(votes, iters):
    return caps_jax.route_votes(votes, iters=iters)
"""
FLAGS = [*tiny.FLAGS, "--routing=my_routing:mine", "--grid=routing_iters=1,3", "--grid=seed=0,1"]
SEARCH = ["--search=tpe", "--draws=2", "--range=learning_rate=1e-9:0.01:log", "--draw_seed=1"]
SEARCH += [*tiny.FLAGS, "--prune", "--monitor=loss", "--steps=20"]


def start(root, name, *flags, workdir=None):
    """The command runs in a folder that no node can see, as on a disk that is not shared."""
    script = 'mount -t tmpfs none own && cp code/* own && cd own && exec "$@"'
    sweep = sys.executable, "-m", "experiments.sweep", f"--workdir={workdir or root / name}"
    with (root / f"{name}.log").open("a") as log:
        command = "unshare", "--mount", "sh", "-c", script, "sh", *sweep, *flags
        return subprocess.Popen(command, cwd=root, stdout=log, stderr=log)


def wait_until_held(root, sweep, count):
    while len([*root.glob("held-*")]) < count:
        assert sweep.poll() is None
        time.sleep(0.1)


def main(root):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ.update(tiny.environment(devices=1), RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_worker_niceness="0")  # Other tests would starve Ray's workers.
    from ray.cluster_utils import Cluster

    (root / "own").mkdir()
    (root / "code").mkdir()
    (root / "code/my_routing.py").write_text(ROUTING)
    alone = start(root, "alone", *FLAGS)
    small = {"object_store_memory": 2**28}
    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False} | small)
    try:
        on_ray = f"--ray={cluster.address}"
        assert alone.wait() == 0

        # The second node joins late, and is killed while both are in the middle of a trial.
        (root / "hold").touch()
        sweep = start(root, "ray", *FLAGS, on_ray)
        wait_until_held(root, sweep, 1)
        node = cluster.add_node(num_cpus=1, **small)
        wait_until_held(root, sweep, 2)
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=1, **small)
        time.sleep(5)  # A worker outlives its node by a moment.
        (root / "hold").unlink()
        assert sweep.wait() == 0

        # From here on there is an accelerator, in name only, which takes all trials.
        cluster.add_node(num_cpus=0, resources={"TPU": 1}, **small)
        (root / "hold").touch()
        sweep = start(root, "stopped", *FLAGS, "--steps=3000", on_ray)
        wait_until_held(root, sweep, 3)
        sweep.send_signal(signal.SIGTERM)
        (root / "hold").unlink()
        assert sweep.wait() == 143

        assert start(root, "hidden", *FLAGS, on_ray, workdir="sweep").wait() == 1

        searches = start(root, "search alone", *SEARCH), start(root, "search", *SEARCH, on_ray)
        assert [x.wait() for x in searches] == [0, 0]
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
