"""Builds the manual as a site: `sphinx-build -W -c docs . site`, from the project's folder.

The README is the front page, and its table of pages is the menu. The two directives here fill the
reference from the docstrings and from the declarations of the flags.
"""

import html
import importlib
import inspect
import re
import shutil
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.inspect import signature, stringify_signature

import caps_jax
from caps_jax.config.parts import option_flags
from experiments import command, train

project = "caps_jax"
release = caps_jax.__version__
root_doc = "README"
_NOT_IN_MENU = ("caps_jax/data/mnist_files/CREDIT",)
include_patterns = ["*.md", "docs/*.md", "docs/*.ipynb", *(f"{x}.md" for x in _NOT_IN_MENU)]
exclude_patterns = [".*", "build", "runs", "site"]  # These are not even searched.
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"
html_theme = "furo"
html_title = f"caps_jax {release}"
html_show_copyright = False
autodoc_typehints = "none"  # The docstrings give shapes, which say more.
autodoc_preserve_defaults = True
myst_heading_anchors = 3
napoleon_use_ivar = True
napoleon_use_param = False
nb_execution_mode = "off"  # The tour is saved with its pictures, and a test runs it.
smartquotes = False  # It would turn the two hyphens of a flag into a dash.


class Api(SphinxDirective):
    """Documents the export on each line. Its public methods follow a colon."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        lines = []
        for name, _, methods in (line.partition(": ") for line in self.content):
            export = getattr(caps_jax, name)
            lines += [
                f".. auto{'class' if isinstance(export, type) else 'function'}:: caps_jax.{name}",
                "",
            ]
            for method in methods.split(", ") if methods else []:
                kind = "property" if isinstance(getattr(export, method), property) else "method"
                lines += [f"   .. auto{kind}:: {method}", ""]
        return self.parse_text_to_nodes("\n".join(["```{eval-rst}", *lines, "```"]))


class Flags(SphinxDirective):
    """Lists a command's flags, with a table for each topic."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        module = importlib.import_module(f"experiments.{self.arguments[0]}")
        declared = getattr(module, "FLAGS", None) or [module.Settings]
        classes = [x for x in declared if module is train or x not in train.FLAGS]
        flags = [flag for cls in classes for flag in command.flags_of(cls)]
        if module is train:
            flags += command.flags_of_options(option_flags([]))
        lines = []
        for topic, group in command.by_topic(flags).items():
            lines += ["", f"| {topic} | |", "|---|---|"]
            lines += [f"| `{x.spelling}` | {_as_markdown(x.help)} |" for x in group]
        return self.parse_text_to_nodes("\n".join(lines))


def _as_markdown(text: str) -> str:
    return re.sub(r"--\w+", r"`\g<0>`", re.sub(r"[|*]", r"\\\g<0>", html.escape(text, False)))


def _add_menu(app: Sphinx, name: str, source: list[str]) -> None:
    if name == root_doc:
        pages = re.findall(r"^\| \[(.+?)\]\(([\w./-]+)\) \|", source[0], re.MULTILINE)
        entries = [f"{title} <{Path(path).with_suffix('').as_posix()}>" for title, path in pages]
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *entries, "```"])
    elif name in _NOT_IN_MENU:
        source[0] = "---\norphan: true\n---\n" + source[0]


def _mark_formulas(app: Sphinx, what: str, name: str, obj: Any, _: Any, lines: list[str]) -> None:
    """Makes a literal block of the indented lines after a sentence that ends in a colon."""
    for n, (line, blank, after) in enumerate(zip(lines, lines[1:], lines[2:], strict=False)):
        if line.endswith(":") and not blank and after.startswith("    "):
            lines[n] += ":"
    lines[:] = [x if x.startswith("    ") else x.replace("|", r"\|") for x in lines]


def _constructor(app: Sphinx, what: str, name: str, obj: Any, *_: Any) -> tuple[str, None] | None:
    """Gives a class the signature of its `__init__`, which the metaclass of NNX hides."""
    if what != "class" or not inspect.isfunction(obj.__init__):
        return None
    found = signature(obj.__init__, bound_method=True)
    text = stringify_signature(found, show_annotation=False, show_return_annotation=False)
    return re.sub(r"<class '([\w.]+)'>", r"\1", text), None


def _copy_front_page(app: Sphinx, error: Exception | None) -> None:
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.add_directive("api", Api)
    app.add_directive("flags", Flags)
    app.connect("source-read", _add_menu)
    app.connect("autodoc-process-docstring", _mark_formulas, priority=400)  # before napoleon
    app.connect("autodoc-process-signature", _constructor)
    app.connect("build-finished", _copy_front_page)
