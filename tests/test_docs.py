"""The manual's code runs as it is written."""

import json
import re
import shlex
import shutil
import statistics
from pathlib import Path

import jax
import numpy as np
import pytest

import caps_jax
from caps_jax.runs.description import differences, read_description
from caps_jax.training.planning import plan_run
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


def anchors(path):
    prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


def test_links_lead_somewhere():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = path.read_text(encoding="utf-8")
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            assert not anchor or anchor in anchors(target), (path, name, anchor)


def test_the_build_notes_name_files_that_exist():
    for name in re.findall(r"`([\w./]+(?:\.py|/))`", page("../BUILD_NOTES.md")):
        folders = ROOT, ROOT / "caps_jax", ROOT / "caps_jax/data"
        assert name == "wheelhouse/" or any((x / name).exists() for x in folders), name


def mean_in_study(study, table, row, column):
    """Returns the mean over the seeds of one cell in a study's stored result."""
    tables = json.loads((RESULTS / f"{study}.json").read_bytes())["tables"]
    (found,) = (x for x in tables if x["title"] == table and not x["axis"])
    return statistics.fmean(found["rows"][row][column])


_MATCHED = "Accuracy when matched, on the paper's trunk"
_SHUFFLED = "AUROC of intact against shuffled"
_SHIFT = "Variance of the shift that poses explain"


@pytest.mark.parametrize(
    ("cell", "claim"),
    [
        (("table", "Test error", "3 iterations, reconstruction", "MNIST"), "{:.2f}% with it"),
        (("table", "Test error", "3 iterations", "MNIST"), "{:.2f}% without it"),
        (("table", "Test error", "CNN", "MNIST"), "{:.2f}% for a CNN"),
        (
            ("deep/multimnist", "Test error, on the deep trunk", "dynamic", "exact pair"),
            "{:.2f}% of pairs wrong",
        ),
        (("longer/multimnist", "Test error", "capsules", "exact pair"), "{:.2f}% of pairs wrong"),
        (("longer/multimnist", "Test error", "uniform", "exact pair"), "{:.2f}% with equal"),
        (("longer/multimnist", "Test error", "CNN", "exact pair"), "CNN gets {:.2f}%"),
        (
            ("more_objects", "All digits right, on the deep trunk", "dynamic", "two"),
            "{:.0f}% right, against",
        ),
        (("affine", _MATCHED, "dynamic", "affNIST-style"), "{:.0f}% right against"),
        (("affine", _MATCHED, "plain", "affNIST-style"), "{:.0f}% on the paper's trunk"),
        (("parts", _SHUFFLED, "capsules", "lead"), "AUROC of {:.1f}%"),
        (("parts", _SHUFFLED, "CNN", "lead"), "a CNN, with {:.1f}%"),
        (("equivariance", _SHIFT, "capsules", "16 numbers"), "{:.0f}% of a shift"),
        (("equivariance", _SHIFT, "CNN", "16 numbers"), "features explain {:.0f}%"),
    ],
)
def test_a_claim_is_what_its_study_wrote(cell, claim):
    assert claim.format(mean_in_study(*cell)) in page("results.md")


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
    command = command.split("python -m ")[0]
    flags = dict(re.findall(r"--(\w+)=(\S+)", command))
    then = read_description(folder).settings()
    assert flags and all(x == str(then[k]).removesuffix(".0") for k, x in flags.items())
    assert "--flip --" in command and then["flip"]
    assert "--noscale_input" in command and not then["scale_input"]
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
