import re
from pathlib import Path

import numpy as np

import caps_jax

PAGE = (Path(__file__).parents[1] / "docs/library.md").read_text(encoding="utf-8")


def test_the_library_page_names_every_export():
    assert [name for name in caps_jax.__all__ if f"`{name}" not in PAGE] == []


def test_its_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(example, names)
    assert np.isfinite(names["loss"])
