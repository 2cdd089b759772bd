"""Every run and sweep that a release saved opens whole, predicts as it did, and resumes.

The folders in saved_runs/ are never written again. Each commands.json has the flags that made a
run, its folder, and what its release computed. Pictures are left out, and data paths are relative.

1/paper, 1/downsampling   Finished runs of release 0.1 on MNIST.
1/runs                    Runs of 0.1, most of them stopped halfway. Those whose data 0.1 read in
                          another way have only config.json and split.csv.
1/0.2/runs, 2/runs        Runs of 0.2 and of format 2, most of them without their last checkpoint.
                          The large efficient and cnn are at step 0, with weights that repeat.
2/0.3/runs                Runs of 0.3, stopped halfway, and a confirmed sweep.
3/runs                    Runs of format 3, stopped halfway.
"""

import collections
import csv
import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import caps_jax
from caps_jax.config import recipes
from caps_jax.data import load
from caps_jax.runs.description import differences, read_description
from caps_jax.runs.records import FORMAT_VERSION
from caps_jax.training.planning import plan_run
from experiments import sweep, train
from tests import saved_data, tiny

ROOT = Path(__file__).parent / "saved_runs"


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


FIRST = read(ROOT / "1/commands.json")
LATER = read(ROOT / "1/0.2/commands.json") | read(ROOT / "2/commands.json")
THIRD = read(ROOT / "2/0.3/commands.json")
PREDICTED = {f"0.3 {name}": x for name, x in THIRD["runs"].items()}
PREDICTED |= read(ROOT / "3/commands.json")
RUNS = {f"0.1 {name}": x for name, x in FIRST["runs"].items()} | LATER | PREDICTED
READ_OTHERWISE = {x["flags"]["dataset"]: x for x in FIRST["read_otherwise_today"]}
ON_MNIST = read(ROOT / "1/first_test_digit.json")


def cases(names, *quick):
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in names]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The runs of all releases, which have over a thousand files, and one copy for all tests."""
    folder = tmp_path_factory.mktemp("saved") / "original"
    for runs in ("1/runs", "1/0.2/runs", "2/runs", "2/0.3/runs", "3/runs"):
        shutil.copytree(ROOT / runs, folder / "runs", dirs_exist_ok=True)
    shutil.copytree(ROOT / "1/runs/brackets", folder / RUNS["0.1 brackets"]["folder"])
    shutil.copytree(ROOT / "1/0.2/dino", folder / "dino")
    saved_data.write(folder)
    shutil.copytree(folder, folder.with_name("project"))
    return folder


def stamps(folder):
    """Returns the size and time of each file, by the run or the data that it belongs to."""
    found = collections.defaultdict(set)
    for path in (x for x in folder.rglob("*") if x.is_file()):
        parts, status = path.relative_to(folder).parts, path.stat()
        owner = Path(*parts[: 2 if parts[0] == "runs" else 1])
        found[owner].add((parts, status.st_size, status.st_mtime_ns))
    return found


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    """The folder in which the releases were run. They had one device, and the tests have four."""
    folder = original.with_name("project")
    wanted, found = stamps(original), stamps(folder)
    for name in {*wanted, *found}:  # Whatever an earlier test has changed is put back.
        if found[name] and found[name] != wanted[name]:
            (folder / name).rename(tmp_path / "_".join(name.parts))
        if wanted[name] and found[name] != wanted[name]:
            copy = shutil.copytree if (original / name).is_dir() else shutil.copy2
            copy(original / name, folder / name)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("parts", "more_parts"):
        sys.modules.pop(name, None)


@pytest.fixture
def other_defaults(monkeypatch):
    """As in a later release, whose recipes and image size have changed."""
    changed = {"learning_rate": 0.5, "routing_iters": 7, "conv_features": 3, "warmup": 0.9}
    for name, recipe in recipes.MODELS.items():
        defaults = recipe.defaults | changed
        monkeypatch.setitem(recipes.MODELS, name, dataclasses.replace(recipe, defaults=defaults))
    monkeypatch.setitem(recipes.WEIGHT_DECAYS, "adam", 0.3)
    monkeypatch.setattr(load, "DEFAULT_SIDE", 6)


def test_every_format_and_every_model_has_a_saved_run():
    configs = [read(path) for path in ROOT.rglob("runs/*/config.json")]
    assert {x["format_version"] for x in configs} == set(range(1, FORMAT_VERSION + 1))
    assert {x["model"] for x in configs} >= recipes.MODELS.keys()


def test_a_migrated_run_has_every_argument_of_its_network():
    for path in ROOT.rglob("runs/*/config.json"):
        network = read_description(path.parent).network
        if recipe := recipes.MODELS.get(network.model):
            missing = {*recipe.settings, *recipe.options} ^ network.arguments.keys()
            has_fixed_passes = network.arguments.get("routing") in (
                "self_attention",
                "self_routing",
            )
            assert missing == ({"routing_iters"} if has_fixed_passes else set()), path


@pytest.mark.parametrize("name", ON_MNIST)
def test_a_run_on_mnist_gives_the_outputs_that_it_gave_then(name):
    model = caps_jax.load(ROOT / "1" / name)
    output = model(tiny.mnist().test.images[0])
    assert model.class_names == tuple("0123456789")
    assert_allclose(output.lengths, ON_MNIST[name]["lengths"], rtol=1e-3)
    assert_allclose(output.reconstructions.sum(), ON_MNIST[name]["reconstruction_sum"], rtol=1e-5)


@pytest.mark.parametrize("name", ON_MNIST)
@pytest.mark.slow
def test_a_run_on_mnist_resumes_to_the_same_weights(name, tmp_path):
    copy = shutil.copytree(ROOT / "1" / name, tmp_path / "run")
    (copy / "result.json").unlink()
    shutil.rmtree(copy / "checkpoints/6")
    train.main({"workdir": str(copy)})
    assert_allclose(tiny.weights(copy), tiny.weights(ROOT / "1" / name), atol=1e-3)


@pytest.mark.parametrize(
    "name", cases((k for k, x in FIRST["runs"].items() if "outputs" in x), "scans")
)
@pytest.mark.filterwarnings("ignore:a 16-bit image")
def test_a_run_of_the_first_release_gives_the_outputs_that_it_gave_then(name, project):
    then = FIRST["runs"][name]
    model = caps_jax.load(then["folder"])
    image = model.prepare(f"{name}/a/00.png" if Path(name).is_dir() else saved_data.GREY[0])
    output = model.network(model.preprocess(image))
    found = output.poses if name == "transforming_autoencoder" else output.capsules
    assert_allclose(np.ravel(found), then["outputs"], rtol=1e-3, atol=1e-6)
    assert not model.decoding.jpeg_draft


@pytest.mark.parametrize("name", cases(LATER, "linear", "format 2"))
def test_a_later_run_gives_the_logits_that_it_gave_then(name, project, other_defaults):
    model = caps_jax.load(LATER[name]["folder"], trust_code=True)
    logits = nnx.jit(lambda model, x: model(x).logits)(model, model.prepare(saved_data.GREY[0]))
    assert_allclose(np.ravel(logits)[:24], LATER[name]["logits"], rtol=1e-3, atol=1e-5)
    assert model.decoding.jpeg_draft


@pytest.mark.parametrize("name", cases(PREDICTED, "0.3 series", "0.3 bands"))
def test_a_run_predicts_from_a_file_or_an_array_as_it_did(name, project, other_defaults):
    then = PREDICTED[name]
    arrays = {"series": saved_data.SERIES[:1], "floats": saved_data.GREY[:1] / 256}
    given = np.float32(arrays[then["input"]]) if then["input"] in arrays else then["input"]
    model = caps_jax.load(then["folder"], trust_code=True)
    if name.endswith("tiles"):
        found = np.ravel(model.predict(given, probabilities=True).probabilities[0])[:24]
    else:
        found = model.predict(given).lengths[0]
    assert_allclose(found, then["predicted"], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("name", cases(RUNS, "0.1 brackets", "format 2"))
def test_a_run_resumes_to_the_same_end_though_the_defaults_have_changed(
    name, project, other_defaults
):
    then = RUNS[name]
    folder = Path(then["folder"])
    config, curves = (folder / "config.json").read_bytes(), (folder / "metrics.jsonl").exists()
    first_line = tiny.metrics(folder)[0] if curves else None
    train.main(then["flags"] | {"workdir": then["folder"]} | model_flag(name))
    assert read(folder / "result.json")["test_loss"] == pytest.approx(then["test_loss"], rel=2e-3)
    assert (folder / "config.json").read_bytes() == config
    assert first_line in (None, tiny.metrics(folder)[0])


def model_flag(name):
    """The auto-encoder has a command of its own."""
    return {"model": "transforming_autoencoder"} if "autoencoder" in name else {}


@pytest.mark.parametrize("name", [x for x in RUNS if x != "0.1 scans"])
def test_its_command_finds_a_run_given_the_defaults_of_its_release(name, project):
    flags, folder = RUNS[name]["flags"] | model_flag(name), RUNS[name]["folder"]
    then = read_description(Path(folder))
    flags |= {x: then.training[x] for x in ("scale_input", "flip", "brightness", "contrast")}
    has_no_plain_background = name in ("unet", "segcaps")
    now_keeps_depth = flags.get("dataset") == "scans"
    could_hide_an_edit = name == "0.3 routing with weights"  # Its code is in two files.
    has_other_formula = name in ("0.1 matrix", "0.3 vb", "0.3 series")
    if has_no_plain_background or now_keeps_depth or could_hide_an_edit or has_other_formula:
        flags["workdir"] = folder
    plan = plan_run(flags)
    assert plan.config.workdir == folder
    assert differences(read_description(Path(folder)), plan.description) == {}


@pytest.mark.parametrize("name", LATER | PREDICTED)
def test_the_folder_alone_gives_the_whole_run(name, project, other_defaults):
    folder = RUNS[name]["folder"]
    plan = plan_run({"workdir": folder, "trust_code": True})
    assert differences(read_description(Path(folder)), plan.description) == {}


@pytest.mark.parametrize("name", ["speck", "scenes", "photos", "fewer"])
def test_a_run_gets_its_own_data_though_a_new_run_would_get_other(name, project):
    flags, folder = READ_OTHERWISE[name].values()
    then = read_description(Path(folder))
    assert differences(then, plan_run(flags | {"workdir": folder}).description) == {}
    assert differences(then, plan_run(flags).description)


@pytest.mark.parametrize(("name", "cause"), [("emnist", "transposed"), ("turned", "scrambled")])
def test_a_run_whose_files_were_misread_is_refused_with_the_cause(name, cause, project):
    flags, folder = READ_OTHERWISE[name].values()
    with pytest.raises(ValueError, match=f"release 0.1 .*{cause}.* --init_from={folder}"):
        train.main(flags | {"workdir": folder})


def test_a_run_is_not_scored_on_files_that_its_release_misread(project):
    """This run's data was named arrays."""
    Path("emnist").rename("arrays")
    with pytest.raises(ValueError, match="transposed"):
        caps_jax.evaluate(RUNS["0.1 capsnet"]["folder"], "arrays")


def test_a_run_without_a_path_reads_data_of_its_name_as_it_did(project):
    """Release 0.1 took the top folders for the classes, whatever was in them."""
    for name in "abc":
        for n, path in enumerate(sorted(Path("photos", name).iterdir())):
            (folder := Path("elsewhere/photos", name, f"site {n % 2}")).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(path, folder)
    shutil.copytree("elsewhere/photos", "other")
    folder = RUNS["0.1 photos"]["folder"]
    with pytest.raises(ValueError, match="either could be the classes"):
        caps_jax.evaluate(folder, "other")
    assert caps_jax.evaluate(folder, "elsewhere/photos", keep_copies=True)["test_examples"] == 30


def test_continuing_with_another_crop_is_refused(project):
    with pytest.raises(ValueError, match=r"needs the same network.*image_shape"):
        plan_run({"continue_from": LATER["finished"]["folder"], "steps": 9, "crop": 4})


def assert_same_results(path, then, count):
    """Compares a results.csv with the release's, in its first trials by name."""
    now = Path(path).read_text("utf-8-sig").splitlines()
    ours, theirs = ({row["trial"]: row for row in csv.DictReader(x)} for x in (now, then))
    assert (len(ours), len(ours.keys() & theirs.keys())) == (len(theirs), count)
    for name in ours.keys() & theirs.keys():
        assert ours[name]["status"] == theirs[name]["status"]
        found, expected = (float(x[name]["validation_loss"] or 0) for x in (ours, theirs))
        assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_a_sweep_of_the_first_release_is_resumed(project, capsys):
    sweep.main(FIRST["sweep"]["flags"])
    assert "Trials: 3, of which 1 are left" in capsys.readouterr().out
    assert_same_results("runs/sweep/results.csv", FIRST["sweep"]["results"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("defaults", [None, "other_defaults"])
def test_a_search_is_resumed(defaults, project, capsys, sweeps_on_one_device, request):
    """Its last trial had not been proposed, and so gets a new name."""
    if defaults:
        request.getfixturevalue(defaults)
    then = read(ROOT / "1/0.2/sweep.json")
    sweep.main(then["flags"])
    assert "Trials: 4, of which 2 are left" in capsys.readouterr().out
    assert_same_results("runs/search/results.csv", then["results"], 3)


@pytest.mark.slow
def test_a_confirmed_sweep_is_recalled_whole(project, capsys, sweeps_on_one_device, other_defaults):
    then = THIRD["sweep"]
    sweep.main(then["flags"])
    assert "Trials: 4, of which 0 are left" in capsys.readouterr().out
    assert_same_results("runs/confirmed/results.csv", then["results"], 8)
    for name in ("comparison", "confirmed"):
        now, before = tiny.table(Path(f"runs/confirmed/{name}.csv")), csv.DictReader(then[name])
        assert [(x["power"], x["mean"]) for x in now] == [(x["power"], x["mean"]) for x in before]


@pytest.mark.slow
def test_a_finished_run_is_scored_again(project, other_defaults):
    scores = caps_jax.evaluate(LATER["finished"]["folder"])
    assert scores["test_loss"] == pytest.approx(LATER["finished"]["test_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_run_of_the_first_release_is_scored_again_and_trained_further(project):
    then = RUNS["0.1 brackets"]
    folder, source = then["folder"], then["flags"]["dataset"]
    result = caps_jax.fit(source, workdir=folder).result
    assert caps_jax.evaluate(folder, source)["test_loss"] == pytest.approx(result["test_loss"])
    other = saved_data.GREY[:2], ["0", "1"]
    with pytest.raises(ValueError, match=r"keeps no record of its training images.*--keep_copies"):
        caps_jax.evaluate(folder, other)
    assert caps_jax.evaluate(folder, other, keep_copies=True)["test_examples"] == 2
    more = caps_jax.fit(source, continue_from=folder, steps=result["steps"] + 1)
    assert more.result["steps"] == result["steps"] + 1


def test_a_run_gets_its_data_though_a_new_run_would_be_refused(project):
    """Its groups are the same, but a second column now seems to name patients."""
    then = LATER["format 2"]
    Path("listed.csv").write_text(Path("listed.csv").read_text().replace("group", "patient"))
    with pytest.raises(ValueError, match="--group_column=patient"):
        plan_run(then["flags"])
    plan = plan_run({"workdir": then["folder"]})
    assert differences(read_description(Path(then["folder"])), plan.description) == {}
    assert "A new run would be refused, since some examples share their patient" in plan.notes[0]
