import dataclasses

import pytest

from caps_jax.config.defaults import choose_model
from caps_jax.config.settings import DATA, Config
from caps_jax.runs.description import Description, folder_name
from caps_jax.support.errors import RunError
from tests import tiny


@pytest.mark.parametrize(
    "bad",
    [
        {"routing_iters": 0},
        {"routing_iters": 10**9},
        {"eval_routing_iters": 1001},
        {"pixel_range": "9:1"},
        {"learning_rate": float("nan")},
        {"epochs": float("inf")},
        {"batch_size": -4},
        {"seed": 2**32},
        {"m_minus": 0.95},
        {"steps": 3, "epochs": 2},
        {"decoder_hidden": "512,,3"},
        {"implementation": "fast"},
        {"workdir": ""},
        {"workdir": "az://bucket/run"},
        {"workdir": "gs://"},
        {"workdir": "s3://bucket/../run"},
        {"dataset": "gs://bucket/photos"},
        {"init_from": "a", "continue_from": "b"},
        {"clip_norm": -1.0},
        {"average": 2.0},
        {"max_turn": -1.0},
        {"max_stretch": 1.0},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(RunError, match=f"--{next(iter(bad))} "):
        Config(**bad)


def test_the_default_is_one_whole_epoch():
    assert Config(batch_size=64).total_steps(tiny.mnist().train.size) == 860


def test_every_setting_that_matters_changes_the_default_folder():
    special = {
        "model": "deep",
        "task": "segmentation",
        "routing": "uniform",
        "loss": "spread",
        "decoder": "none",
        "decoder_hidden": "8",
        "hidden_caps": "4x4",
        "augment": "jax.random:permutation",
        "dtype": "bfloat16",
        "precision": "highest",
        "schedule": "exponential",
        "stem": "downsampling",
        "fill": "edge",
        "init_from": "other",
        "continue_from": "other",
        "optimizer": "sgd",
        "monitor": "loss",
        "class_weights": "balanced",
        "workdir": "elsewhere",
        "implementation": "xla",
    }

    def changed(name, value):
        if name in special:
            return special[name]
        return (value / 2 or 0.1) if isinstance(value, float) else (value or 0) + 1

    def path(**settings):
        return folder_name(Description.of(Config.of(choose_model(settings, {})), tiny.mnist()))

    settings = dataclasses.asdict(Config())
    del settings["options"]
    for name in (*DATA, "match"):
        del settings[name]  # These act through the data, or through other settings.
    owners = {"hidden_types": "matrix", "dropout": "cnn", "parameters": "matched_cnn"}
    usual = {name: {"model": owners[name]} if name in owners else {} for name in settings}
    usual |= {name: {"loss": "spread"} for name in ("spread_start", "spread_end")}
    usual |= {"fill": {"max_shift": 2}}
    paths = {k: path(**usual[k] | {k: changed(k, v)}) for k, v in settings.items()}
    unchanged = {name for name in paths if paths[name] == path(**usual[name])}
    assert unchanged == {
        "workdir",
        "implementation",
        "autotune",
        "log_every",
        "probe_every",
        "profile_steps",
        "checkpoint_every",
        "keep_checkpoints",
        "keep_every",
        "trust_code",
        "checkpoint_seconds",
        "steps_per_call",
        "eval_every",  # These two count where the best checkpoint is kept.
        "monitor",
        "finetune",  # These two count with a pretrained stem, as in test_stems.py.
        "finetune_rate",
    }
    assert len(set(paths.values())) == len(paths) - len(unchanged) + 1
