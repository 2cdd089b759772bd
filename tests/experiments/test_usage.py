"""--help, and the package's place beside a user's own files."""

import numpy as np
import pytest

from caps_jax.config.recipes import MODELS as RECIPES
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.training.planning import plan_run
from experiments import command
from tests import shapes, tiny


def test_the_common_flags_come_first():
    process = tiny.python("-m", "experiments.sweep", "--help")
    lines = process.stdout.splitlines()
    topics = [line for line in lines if line.endswith(":") and line[0] != " "]
    assert (process.returncode, topics[:4]) == (0, ["Common:", "Trials:", "Data:", "Network:"])
    assert lines[lines.index("Common:") + 1].startswith("  --grid ")


@pytest.mark.parametrize("model", RECIPES)
def test_a_default_is_shown_only_if_it_always_applies(model):
    make = shapes.blobs if RECIPES[model].network.task == "segmentation" else shapes.coloured
    split = Split(*make(36, (64, 64)))
    grey = split._replace(images=np.ascontiguousarray(split.images[..., :1]))
    flags = (x for x in command.flags_of(Config) if "unless the data" not in str(x.default))
    shown = {x.name: x.default for x in flags if x.default is not None}
    for name, data in (("mnist", grey), ("photos", split), ("tfds:smallnorb", grey)):
        for routing in ({}, {"routing": "inverted_attention"} if model == "capsnet" else {}):
            dataset = Dataset(name, tuple("abc"), data, data, data)
            config = plan_run({"dataset": name, "model": model} | routing, dataset).config
            assert {k: getattr(config, k) for k in shown} == shown | {"dataset": name}


def test_a_users_own_experiments_folder_is_not_hidden(tmp_path):
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/mine.py").write_text("import experiments.train\nprint('mine')")
    assert tiny.python("-m", "experiments.mine", cwd=tmp_path).stdout == "mine\n"


@pytest.mark.parametrize("name", ["mnist", "sweep", "benchmark", "evaluate", "predict", "export"])
def test_help_loads_none_of_the_slow_libraries(name):
    process = tiny.python("-X", "importtime", "-m", f"experiments.{name}", "--help")
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "flax" in loaded
    assert not {"matplotlib", "optuna", "orbax", "scipy.ndimage", "tensorboardX"} & loaded


def test_training_leaves_pytorch_alone_and_importable(tmp_path):
    (tmp_path / "torch.py").write_text("print('PyTorch')\nTensor = object")
    code = "import caps_jax.api, caps_jax.sweeps.sweep; print('ours'); import torch"
    assert tiny.python("-c", code, cwd=tmp_path).stdout.split() == ["ours", "PyTorch"]
