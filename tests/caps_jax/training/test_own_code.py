"""A run is never recalled for code that has changed."""

import dataclasses
import functools
import sys
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import caps_jax
from caps_jax.config import user_code
from tests import tiny

FILE = """
import caps_jax
{imports}

def routing(votes, iters):
    {inner_import}
    return caps_jax.squash({gain} * votes.mean(1))
"""
HELPER = "gain = 2.0\nTABLE = {'gain': 2.0}\n\ndef get():\n    return 2.0\n"


def folder_of(routing):
    name = routing if isinstance(routing, str) else user_code.register(routing)
    return tiny.plan(routing=name, decoder="none").config.workdir


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Returns a function that forgets the user's modules, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("mine", "lib", "lib.helper"):
            sys.modules.pop(name, None)

    Path("lib").mkdir()
    yield forget
    forget()


@pytest.mark.parametrize(
    ("imports", "inner_import", "gain"),
    [
        ("import lib.helper", "", "lib.helper.get()"),
        ("", "from lib import helper", "helper.get()"),
        ("from lib.helper import gain", "", "gain"),
        ("from lib.helper import TABLE", "", "TABLE['gain']"),
        ("import importlib", "", "importlib.import_module('lib.' + 'helper').gain"),
        ("import runpy", "", "runpy.run_path('lib/helper.py')['gain']"),
    ],
)
def test_an_edit_to_any_file_that_the_code_uses_gives_a_new_run(
    imports, inner_import, gain, restart
):
    Path("mine.py").write_text(FILE.format(imports=imports, inner_import=inner_import, gain=gain))
    folders = []
    for text in (HELPER, f"# A comment.\n\n{HELPER}", HELPER.replace("2.0", "3.0")):
        Path("lib/helper.py").write_text(text)
        restart()
        folders.append(folder_of("mine:routing"))
    assert folders[0] == folders[1] != folders[2]


def test_code_in_a_notebook_counts_with_all_that_it_uses():
    def folder(gain=2, other=0, sign=""):
        cell = f"""
import caps_jax
other = {other}
class Helper:
    _gain = {gain}
def routing(votes, iters):
    return caps_jax.squash({sign}Helper._gain * votes.mean(1))
"""
        exec(cell, scope := {"__name__": "__main__"})
        return folder_of(scope["routing"])

    assert folder() == folder(other=1)
    assert len({folder(), folder(gain=3), folder(sign="-")}) == 3


class Scaled:
    def __init__(self, gain):
        self.gain, self.lock = gain, threading.Lock()

    def __call__(self, votes, iters):
        return caps_jax.squash(getattr(self.gain, "gain", self.gain) * votes.mean(1))


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: object

    def route(self, votes, iters):
        return caps_jax.squash(self.gain * votes.mean(1))


def rule_with(value):
    class Rule(caps_jax.RoutingRule):
        def output(self, sums):
            return value * sums

    return Rule


def table_with(value):
    """One entry of a large array differs."""
    table = np.ones((1, 1, 1, 5000), np.float32)
    table[..., 2500] = value
    return lambda votes, iters: (votes.mean(1)[..., None] * table).mean(-1)


WAYS_TO_HOLD = {
    "an instance": Scaled,
    "a method": lambda x: Slotted(x).route,
    "a partial": lambda x: functools.partial(Scaled(x)),
    "an object in it": lambda x: Scaled(types.SimpleNamespace(gain=x)),
    "a class in a function": rule_with,
    "a large array": table_with,
}


@pytest.mark.parametrize("make", WAYS_TO_HOLD.values(), ids=WAYS_TO_HOLD)
def test_objects_that_differ_only_in_their_state_are_other_runs(make):
    first, other, again = (folder_of(make(x)) for x in (10.0, 0.5, 10.0))
    assert first == again != other


@pytest.mark.slow
def test_a_new_process_finds_the_same_run(restart):
    Path("mine.py").write_text(FILE.format(imports="", inner_import="", gain="sum({2.0, 3.0})"))
    script = "from tests import tiny; print(tiny.plan(routing='mine:routing').config.workdir)"
    printed = {tiny.python("-c", script, devices=count).stdout for count in (1, 4)}
    assert printed == {f"{tiny.plan(routing='mine:routing').config.workdir}\n"}


@pytest.mark.slow
def test_opening_a_run_warns_if_an_array_that_its_network_reads_has_changed(restart):
    text = FILE.format(
        imports="import numpy as np; G = np.load('g.npy')", inner_import="", gain="G"
    )
    Path("mine.py").write_text(text)
    np.save("g.npy", np.float32(2))
    tiny.train("run", routing="mine:routing")
    restart()
    with warnings.catch_warnings(action="error", category=UserWarning):
        caps_jax.load("run", trust_code=True, routing_iters=1)
    np.save("g.npy", np.float32(3))
    restart()
    with pytest.warns(UserWarning, match="a value that mine:routing reads has changed"):
        caps_jax.load("run", trust_code=True)
