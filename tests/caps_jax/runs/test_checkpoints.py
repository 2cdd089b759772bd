"""A run loads wherever it was saved, and never with other values than it was saved with."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caps_jax
from caps_jax.config import user_code
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.models.network import Network
from caps_jax.runs import checkpoints
from caps_jax.runs.description import Description, OwnCode

ODD = st.lists(
    st.sampled_from([*"[]*?{}%#&:;'\"\\ ~$.\r\n\x1bé猫\udcff", "a", "[v2]", "%20", "gs:"]),
    min_size=1,
).map("".join)
WEIGHTS = {"read_out": {"kernel": np.float32(np.random.default_rng(0).random((50, 60)))}}


class Tiny(Network):
    def __init__(self, image_shape, *, rngs):
        self.image_shape = tuple(image_shape)
        self.read_out = nnx.Linear(50, 60, use_bias=False, rngs=rngs)


def save(run, names=("a", "b")):
    split = Split(np.zeros((2, 2, 2, 1), np.uint8), np.arange(2))
    data = Dataset("blank", tuple(names), split, split, split)
    name = user_code.register(Tiny)
    code = {name: user_code.source_digest(name)}, OwnCode({}, "", "")
    description = Description.of(Config(model=name), data).with_code(*code)
    run.mkdir(parents=True)
    (run / "config.json").write_text(json.dumps(description.to_json()))
    checkpoints.save(run, 1, {"training_seconds": 1.5}, model=WEIGHTS)
    return run


@settings(max_examples=15)
@given(
    st.lists(ODD.filter(lambda x: x.strip(".")), min_size=1, max_size=2), st.lists(ODD, min_size=2)
)
@example(["project [v2]", "run"], ["a", "b\r"])
@example(["a.orbax-checkpoint-tmp-1"], ["a", "b"])
def test_any_path_and_any_class_names(tmp_path_factory, folders, names):
    run = save(tmp_path_factory.mktemp("odd").joinpath(*(x[:40] for x in folders)), names)
    model = caps_jax.load(run, trust_code=True)
    assert model.class_names == tuple(names)
    assert_array_equal(model.network.read_out.kernel[...], WEIGHTS["read_out"]["kernel"])


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    run, rng, refused = save(tmp_path / "run"), np.random.default_rng(0), 0
    largest = max(run.rglob("d/*"), key=lambda path: path.stat().st_size)
    whole = largest.read_bytes()
    for place in rng.integers(len(whole), size=8):
        largest.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            (kernel,) = jax.tree.leaves(caps_jax.load(run, trust_code=True))
            assert_array_equal(kernel, WEIGHTS["read_out"]["kernel"])
        except ValueError as error:
            refused += "is damaged" in str(error)
    assert refused >= 6


def test_without_a_checksum_nan_is_still_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(WEIGHTS, "read_out", {"kernel": np.full((50, 60), np.nan, np.float32)})
    about = shutil.copytree(save(tmp_path / "a"), tmp_path / "b") / "checkpoints/1/about/metadata"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"checksums": None}))
    with pytest.raises(ValueError, match="not finite"):
        caps_jax.load(tmp_path / "b", trust_code=True)
