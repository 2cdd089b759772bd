"""A command replaces its own kind of earlier output, and nothing else."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caps_jax.runs.outputs import writable
from caps_jax.support.errors import RunError
from experiments import accelerator, benchmark, evaluate, export, fit_costs, predict
from tests import tiny


@pytest.fixture(autouse=True)
def folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "run")
    Image.fromarray(tiny.mnist().test.images[0, ..., 0]).save("digit.png")


def predicting(flag):
    return lambda x: predict.main(
        predict.Settings(workdir="run", paths=("digit.png",), **{flag: x})
    )


def timing(path):
    quick = {"batch_size": 2, "rounds": 1, "baselines": False, "forms": False, "forward": False}
    benchmark.main(benchmark.Settings(layer="8x4:3x4", json=path, **quick), {})


# Each command, with the name that it is given, and all the files that it writes.
COMMANDS = {
    "table": (predicting("output"), "a.csv"),
    "poses": (predicting("poses"), "a.npz"),
    "scores": (lambda x: evaluate.main({"workdir": "run", "json": x, "eval_limit": 9}), "a.json"),
    "export": (lambda x: export.main(export.Settings(workdir="run", output=x)), "a", "a.json"),
    "benchmark": (timing, "a.json", "a.png", "a.pdf"),
}
USERS_FILES = [
    b"path,label\ndigit.png,7\n",
    b"path,label,weight\ndigit.png,7,0.5\n",
    b"path,label,1,7\ndigit.png,7,0.900000,0.100000\n",
    b'{"test_loss": 1, "notes": "mine"}',
    b"[1, 2]",
    b"\xff\xfe\x00",
]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_is_never_replaced(name):
    command, *paths = COMMANDS[name]
    np.savez("data.npz", images=np.zeros(3), paths=["a"])
    for content in (*USERS_FILES, Path("data.npz").read_bytes(), Path("digit.png").read_bytes()):
        for path in map(Path, paths):
            path.write_bytes(content)
            with pytest.raises(RunError, match=f"would overwrite {path}, "):
                command(paths[0])
            assert path.read_bytes() == content
            path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_its_own_earlier_output_is_replaced(name):
    command, *paths = COMMANDS[name]
    command(paths[0])
    before = [Path(x).stat().st_ino for x in paths]
    for n, path in enumerate(paths):
        Path(f"link {n}").hardlink_to(path)
    command(paths[0])
    assert all(Path(x).stat().st_ino not in before for x in paths)
    for path in (Path(x) for x in paths if not x.endswith(".json")):
        path.write_text("Now it is mine")
        with pytest.raises(RunError, match="would overwrite"):
            command(paths[0])


def test_the_rarer_commands_keep_a_users_file_too():
    Path("report.md").write_text("My report")
    Path("a.json").write_text(json.dumps({"mine": 1}))
    with pytest.raises(RunError, match="would overwrite"):
        accelerator.main(accelerator.Settings(workdir="."))
    with pytest.raises(RunError, match="would overwrite"):
        fit_costs.main(fit_costs.Settings(output="a.json"))


@pytest.mark.parametrize("name", ["split.csv", "failure.json", "checkpoints/6/x.csv", "link.csv"])
def test_a_runs_own_names_are_kept_free(name):
    Path("link.csv").symlink_to("run/predictions.csv")
    with pytest.raises(RunError, match="one of a run's own files"):
        writable(name if name == "link.csv" else f"run/{name}", lambda _: True)
    assert writable("run/mine.csv", bool) and writable("split.csv", bool)
