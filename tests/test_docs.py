"""The manual's code runs as it is written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import caps_jax
from caps_jax.runs.description import differences, read_description
from caps_jax.training.planning import plan_run
from experiments.studies.report import Table, budget_table
from tests import shapes, tiny

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language, heading=None):
    """The code of a page, or of one of its sections."""
    text = page(name).split(f"## {heading}\n")[1].split("\n## ")[0] if heading else page(name)
    return "".join(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL))


def run_commands(text, folder):
    for line in text.replace("\\\n", "").splitlines():
        process = tiny.python(*shlex.split(line, comments=True)[1:], devices=1, cwd=folder)
        assert process.returncode == 0, process.stderr


def test_the_readme_is_short():
    assert len(page("../README.md").split()) <= 700


def test_links_lead_somewhere():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), (path, target)


@pytest.mark.parametrize(("folder", "seeds"), [("", 3), ("own/", 3), ("longer/", 1), ("deep/", 1)])
def test_the_tables_are_what_the_studies_wrote(folder, seeds):
    """Curves are left to the pictures."""
    text, files = page("results/tables.md"), sorted(RESULTS.glob(f"{folder}*.json"))
    pictures = re.findall(rf"!\[.*\]\({folder}(\w+)\.png\)", text)
    assert [x.stem for x in files] == sorted(pictures)
    assert files
    for path in files:
        result = json.loads(path.read_bytes())
        assert (result["study"], result["size"], result["seeds"]) == (path.stem, "small", seeds)
        assert budget_table(result["networks"]) in text
        for table in result["tables"]:
            assert table["axis"] or Table(**table).as_markdown() in text


@pytest.mark.parametrize(
    ("name", "place", "more", "pages"),
    [
        ("headline", 1, "", ["results.md", "../README.md"]),
        ("headline/seed-1", 1, " --seed=1", ["results.md", "../README.md"]),
        ("headline/first", 2, "", ["results.md"]),
    ],
)
def test_a_headline_run_is_what_its_command_gave(name, place, more, pages):
    folder = RESULTS / name
    result = json.loads((folder / "result.json").read_bytes())
    command = blocks("results.md", "bash").split("python -m ")[place] + more
    flags = {k: json.loads(x) for k, x in re.findall(r"--(\w+)=(\S+)", command)}
    plan = plan_run(flags | {"dataset": "mnist"})
    assert differences(read_description(folder), plan.description) == {}
    assert (result["parameters"], result["test_examples"]) == (8_215_568, 10_000)
    assert all(f"{1 - result['test_accuracy']:.2%} test error" in page(x) for x in pages)


def test_the_run_on_cifar_is_what_its_command_gave():
    folder, command = RESULTS / "cifar10", blocks("results.md", "bash").split("--dataset=cifar/")[1]
    flags = dict(re.findall(r"--(\w+)=(\S+)", command.split("python -m ")[0]))
    then = read_description(folder).settings()
    assert flags and all(x == str(then[k]).removesuffix(".0") for k, x in flags.items())
    error = 1 - json.loads((folder / "result.json").read_bytes())["test_accuracy"]
    assert f"{error:.2%} test error" in page("results.md")


def test_the_example_of_sharding():
    names = {"jax": jax, "jnp": jax.numpy, "caps_jax": caps_jax}
    exec(blocks("library.md", "python", "Sharding"), names)
    assert names["v"].sharding.shard_shape(names["v"].shape) == (8, 10, 16)


@pytest.mark.slow
def test_the_guide_to_the_library():
    """Chance is 0.5 and 0.1."""
    names = {"__name__": __name__}
    with jax.numpy_rank_promotion("allow"):
        exec(blocks("library.md", "python"), names)
    assert np.isfinite(names["loss"])
    assert names["accuracy"] > 0.9 and names["recall"] > 0.7


@pytest.mark.slow
def test_getting_started(tmp_path, capsys):
    """The tour runs a sweep, so this has the rest, with fewer steps."""
    exec(blocks("getting-started.md", "python", "Try a trained model"), {})
    assert capsys.readouterr().out.startswith("1 [")
    own = "Benchmark your own routing"
    (tmp_path / "cosine.py").write_text(blocks("getting-started.md", "python", own))
    (tmp_path / "small.flags").write_text("\n".join(tiny.FLAGS))
    commands = blocks("getting-started.md", "bash", own).replace("batch16", "batch16 --rounds=1")
    run_commands(commands, tmp_path)
    assert (tmp_path / "runs/benchmark.png").exists()


@pytest.mark.slow
def test_the_guide_to_signals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("signals.md", "python"), names)
    assert names["run"].result["test_accuracy"] == 1


@pytest.mark.slow
def test_the_guide_to_ones_own_images(tmp_path, monkeypatch, capsys):
    """A few steps of a small network stand in for the pretrained one."""
    names = ("crack", "free", "uneven")
    folder = shapes.write_folders(tmp_path / "tiles", *shapes.coloured(60, (8, 8)), names)
    rows = (f"{x.relative_to(folder)},{x.parent.name},{x.stem}\n" for x in folder.glob("*/*"))
    (folder / "tiles.csv").write_text("path,label,group\n" + "".join(rows))
    shutil.copy(folder / "crack/000.png", tmp_path / "new.jpg")
    small = "--conv_features=8 --steps=20 --batch_size=8 --decoder=none"
    text = re.sub(r"--stem=\S+", small, blocks("data.md", "bash", "A worked example"))
    run_commands(text.replace("--folds=5", "--folds=2").replace("capsnet,", ""), tmp_path)
    assert (tmp_path / "model.jax").exists()
    monkeypatch.chdir(tmp_path)
    exec(blocks("runs.md", "python"), {})
    assert capsys.readouterr().out == "crack\n"


@pytest.mark.slow
def test_the_guide_to_sweeps(tmp_path, monkeypatch, capsys, sweeps_on_one_device):
    monkeypatch.chdir(tmp_path)
    exec(blocks("sweeps.md", "python").replace("steps=200", f"**{tiny.SETTINGS}"), {})
    assert "Over 3 seeds, the baseline routing=dynamic" in capsys.readouterr().out.splitlines()[-1]
