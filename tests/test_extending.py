"""docs/extending.md runs as it is written, from a folder outside the package."""

import functools
import importlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import caps_jax
from caps_jax.runs import records
from caps_jax.training.planning import plan_run
from experiments import benchmark, export, predict, sweep, train
from tests import shapes, tiny

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
PARTS = {
    "function": {"routing": "sinkhorn:routing", "balancings": 3},
    "module": {"routing": "gated:Gated", "sharpness": 2, "hidden_caps": "3x4"},
    "rule": {"routing": "sharper:Sharper", "gain": 2},
    "stem": {"stem": "pooled:Stem", "width": 4, "drop": 0.5},
    "model": {"model": "rows:Rows", "dim": 4},
    "loss": {"loss": "focal:loss", "gamma": 1},
    "term": {"routing": "decisive:Routing", "penalty": 0.5},
    "optimizer": {"optimizer": "noisy:optimizer", "noise": 0.1},
    "augment": {"augment": "cutout:augment", "side": 3},
}
IMAGES, LABELS = shapes.coloured(60, (8, 8))
FLAGS = tiny.SETTINGS | {"dataset": "data.npz", "decoder": "none"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / f"{name}.py").write_text(text)
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=LABELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in FILES:
        sys.modules.pop(name, None)


def edit(name, old, new):
    Path(f"{name}.py").write_text(Path(f"{name}.py").read_text().replace(old, new))


def test_the_examples_are_short():
    assert [len(text.splitlines()) < 24 for text in FILES.values()] == [True] * len(PARTS)


@pytest.mark.parametrize(
    "block", re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL), ids=list(PARTS)
)
@pytest.mark.slow
def test_the_commands(block):
    for line in block.splitlines():
        short = tiny.FLAGS if re.search("mnist|sweep", line) else []
        quick = ["--noforward", "--noforms", "--rounds=1"] * ("benchmark" in line)
        process = tiny.python(*shlex.split(line)[1:], *short, *quick, devices=1)
        assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_the_example_in_python(monkeypatch, capsys):
    fit = caps_jax.fit
    monkeypatch.setattr("caps_jax.api.fit", lambda *x, **flags: fit(*x, **tiny.SETTINGS | flags))
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[-2:]), names)
    assert "{'test_accuracy': " in capsys.readouterr().out
    assert names["drawings"].shape == (5, 28, 28, 1)
    assert np.ptp(names["drawings"], axis=0).max() > 0


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.slow
def test_it_resumes_predicts_and_exports_but_only_on_trust(part, capsys):
    flags, run = FLAGS | PARTS[part] | {"workdir": "run"}, Path("run")
    train.main(flags)
    whole = caps_jax.load(run, trust_code=True)
    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints/6")
    train.main(flags)
    scores = caps_jax.load(run, trust_code=True).predict(IMAGES[:3]).lengths
    assert_array_equal(scores, whole.predict(IMAGES[:3]).lengths)
    capsys.readouterr()
    predict.main(predict.Settings(workdir="run", paths=("data.npz",), trust_code=True))
    assert_allclose(
        np.float32(capsys.readouterr().out.split()[1].split(",")[2:]), scores[0], 0, 1e-5
    )
    export.main(export.Settings(workdir="run", output="model", trust_code=True))
    exported = jax.export.deserialize(bytearray(Path("model").read_bytes()))
    assert_allclose(exported.call(np.float32(IMAGES[:3] / 255))[0], scores, atol=1e-5)

    module = next(iter(PARTS[part].values())).partition(":")[0]
    del sys.modules[module]
    for opening in (
        lambda: caps_jax.load(run),
        lambda: caps_jax.evaluate(run),
        lambda: predict.main(predict.Settings(workdir="run", paths=("data.npz",))),
        lambda: export.main(export.Settings(workdir="run", output="model")),
        lambda: plan_run(FLAGS | {"init_from": "run"}),
        lambda: plan_run(FLAGS | {"workdir": "run"}),
    ):
        with pytest.raises(ValueError, match="trust_code=True or --trust_code"):
            opening()
    assert module not in sys.modules


@pytest.mark.slow
def test_two_parts_keep_their_own_defaults_of_an_option_that_both_have():
    edit("pooled", "drop=0.1", "drop=0.1, balancings=5")
    train.main(FLAGS | {"routing": "sinkhorn:routing", "stem": "pooled:Stem", "workdir": "run"})
    options = json.loads(Path("run/config.json").read_text())["options"]
    assert (options["routing"]["balancings"], options["stem"]["balancings"]) == (2, 5)
    whole = tiny.weights("run", trust_code=True)
    Path("run/result.json").unlink()
    shutil.rmtree("run/checkpoints/6")
    train.main({"workdir": "run", "trust_code": True})
    assert_array_equal(tiny.weights("run", trust_code=True), whole)
    assert records.checkpoint_steps(Path("run")) == [3, 6]


@pytest.mark.slow
def test_changed_code_is_not_the_old_run():
    flags = FLAGS | PARTS["rule"]
    train.main(flags)
    before = plan_run(flags).config.workdir
    edit("sharper", "guide + ", "")
    with pytest.raises(ValueError, match="has changed since it was imported"):
        plan_run(flags)
    importlib.reload(sys.modules["sharper"])
    assert plan_run(flags).config.workdir != before
    with pytest.raises(ValueError, match="the source of sharper:Sharper has changed"):
        train.main(flags | {"workdir": before})
    with pytest.warns(UserWarning, match="has changed since it trained"):
        caps_jax.load(before, trust_code=True)


class Scaled:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, votes, iters):
        return caps_jax.squash(self.gain * votes.mean(1))


class Learnt(nnx.Module):
    def __call__(self, votes, iters):
        return votes.mean(1)


class LearntRule(caps_jax.RoutingRule):
    gain = nnx.Param(1.0)


class RuleThatMakesWeights(caps_jax.RoutingRule):
    def __init__(self):
        self.beta = nnx.Param(1.0)


@pytest.mark.parametrize(
    "routing", [Learnt(), LearntRule, RuleThatMakesWeights, Scaled(nnx.Param(1.0))]
)
def test_weights_that_no_layer_would_own_are_refused_and_not_frozen(routing):
    with pytest.raises(
        ValueError, match=r"would not be trained|return its weights from init_params"
    ):
        caps_jax.fit(routing=routing, **FLAGS)


@pytest.mark.parametrize("implementation", ["cpu:streamed", "cpu:projected", "xla:streamed"])
def test_a_rule_runs_on_the_kernels(implementation):
    from sharper import Sharper

    def as_function(votes, iters):
        logits = 0 * votes[..., 0]
        for _ in range(iters):
            parents = caps_jax.squash((jax.nn.softmax(logits)[..., None] * votes).sum(1))
            logits += 4 * (votes * parents[:, None]).sum(-1)
        return parents

    def gradient(routing):
        def loss(u):
            options = {"routing": routing, "implementation": implementation, "rngs": nnx.Rngs(0)}
            return caps_jax.DenseCaps(6, 4, 3, 5, **options)(u)[..., 0].sum()

        return jax.jit(jax.grad(loss))

    u = np.float32(np.random.default_rng(0).normal(size=(2, 6, 4)))
    assert ("@caps_" in gradient(Sharper).lower(u).as_text()) == implementation.startswith("cpu")
    assert_allclose(gradient(Sharper)(u), gradient(as_function)(u), rtol=1e-4, atol=1e-5)


def test_sinkhorns_routing_evens_out_the_loads_on_the_kernel_and_ignores_padding():
    from sinkhorn import routing

    options = {"routing": functools.partial(routing, balancings=20), "num_types": 4}
    layer = caps_jax.DenseCaps(
        12, 4, 3, 5, implementation="cpu:cached", **options, rngs=nnx.Rngs(0)
    )
    u, mask = np.float32(np.random.default_rng(0).normal(size=(2, 16, 4))), np.arange(16) < 12
    text = jax.jit(layer.__call__).lower(u, mask).as_text()
    assert "@caps_agreement" in text and "dot_general" not in text
    assert_allclose(jax.jit(layer.__call__)(u, mask), jax.jit(layer.__call__)(u[:, :12]), atol=1e-5)
    assert_allclose(jax.jit(layer.couplings)(u, mask).sum(2), np.full((3, 2, 3), 4), rtol=1e-2)


@pytest.mark.slow
def test_options_are_swept_beside_routings_that_lack_them(capsys):
    grid = ["routing=dynamic,sharper:Sharper", "gain=1,30"]
    sweep.main(FLAGS | {"workdir": "sweep", "grid": grid, "vote_scale": 1.0})
    assert "Trials: 3" in capsys.readouterr().out
    losses = {}
    for run in Path("sweep").glob("data-*"):
        config, result = (json.loads((run / f"{x}.json").read_text()) for x in ("config", "result"))
        losses[config.get("options", {}).get("routing", {}).get("gain")] = result["test_loss"]
    assert losses[None] == pytest.approx(losses[1], rel=1e-4) != losses[30]


@pytest.mark.parametrize("part", ["function", "module", "stem", "model"])
@pytest.mark.slow
def test_the_benchmark(part):
    (role, name), *options = PARTS[part].items()
    what = {"layer": "8x4:3x4"} if role == "routing" else {"workload": "step"}
    quick = {"batch_size": 4, "rounds": 1, "baselines": False, "json": "a.json"}
    benchmark.main(
        benchmark.Settings(**{role: name} | what | quick),
        dict(options[:1] if role == "routing" else options),
    )
    (workload,) = json.loads(Path("a.json").read_text())["workloads"].values()
    assert (workload.get("options") or workload["settings"])[options[0][0]] == options[0][1]
    assert all(x["median_ms"] for race in workload["races"] for x in race["results"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"routing": "absent:f"}, "cannot import absent:f"),
        ({"routing": "sinkhorn:absent"}, "sinkhorn has no function or class absent"),
        ({"routing": "ideas/sinkhorn.py"}, "or MODULE:NAME"),
        ({"routing": "pooled:Stem"}, "must take .num_children"),
        ({"routing": "pathlib:Path"}, "or a subclass of RoutingRule"),
        ({"routing": "sinkhorn:routing", "balancings": "many"}, "like its default 2"),
        ({"routing": "sinkhorn:routing", "balancin": 2}, "did you mean balancings"),
        ({"routing": "sinkhorn:routing", "leaky": True}, "has no leaky"),
        ({"routing": lambda votes, iters: votes}, r"must return \[B, J, O\]"),
        ({"routing": lambda votes, iters, seed=1: votes}, "seed of .* rename it"),
        ({"model": lambda shape, classes, rngs: None}, "must be an NNX module"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(ValueError, match=message):
        caps_jax.fit(**FLAGS | flags)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_code_that_needs_the_batch_size_is_told_the_cure():
    edit("rows", "*images.shape[:2]", "len(images), 8")
    train.main(FLAGS | PARTS["model"] | {"workdir": "run"})
    with pytest.raises(ValueError, match=r"write x.shape\[0\] for len"):
        export.main(export.Settings(workdir="run", output="model", trust_code=True))


@pytest.mark.slow
def test_a_model_that_sows_trains(tmp_path):
    class Sowing(nnx.Module):
        def __init__(self, image_shape, num_classes, *, rngs):
            self.linear = nnx.Linear(image_shape[2], num_classes, rngs=rngs)

        def __call__(self, images):
            self.sow(nnx.Intermediate, "colours", colours := images.mean((1, 2)))
            return self.linear(colours)

    flags = {"steps": 40, "learning_rate": 0.5, "batch_size": 8, "workdir": tmp_path / "run"}
    assert caps_jax.fit(shapes.coloured(), model=Sowing, **flags).result["test_accuracy"] == 1
