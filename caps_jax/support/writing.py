"""The one way to write a file: whole, or not at all."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from caps_jax.support.errors import RunError
from caps_jax.support.settings import is_address

if TYPE_CHECKING:
    from PIL import Image

UNFINISHED = ".unfinished"  # begins a file's name until it is whole
LOCK = ".lock"


def writable(name: str) -> Path:
    """The path of a file that a command will write at its end, with its folder made."""
    if is_address(name):
        raise RunError(f"{name} is no local file, and only run folders can live at an address")
    path = Path(name).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    needed = [x for x in (path, not _is_device(path) and path.resolve().parent) if x and x.exists()]
    if path.is_dir() or not all(os.access(x, os.W_OK) for x in needed):
        raise RunError(f"{path} is no file that can be written")
    return path


def check_no_links(folder: Path) -> None:
    """Raises RunError if the folder holds a link, a pipe or a device, at any depth.

    A run or a sweep may come from someone else, and a link in it would send writes elsewhere.
    """
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink() or _is_device(path):
                raise RunError(
                    f"{path} is a link or a special file, which a run or a sweep may not hold: "
                    "remove it, or replace it with a copy of its contents"
                )


@contextlib.contextmanager
def replacing(path: Path, encoding: str | None = None) -> Iterator[IO[Any]]:
    """A file that takes the path's place if the block ends well. With an encoding it takes text."""
    text: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    mode, options = ("w", text) if encoding else ("wb", {})
    if _is_device(path):
        with path.open(mode, **options) as file:
            yield file
        return
    target = path.resolve()  # A link stays a link.
    unfinished = target.with_name(f"{UNFINISHED}-{secrets.token_hex(4)}")
    try:
        with unfinished.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, unfinished)
        unfinished.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(unfinished)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def write_together(contents: dict[Path, bytes]) -> None:
    """No file is replaced until all have been written."""
    with contextlib.ExitStack() as files:
        for path, content in contents.items():
            file = files.enter_context(replacing(path))
            file.write(content)
            file.flush()


def write_text(path: Path, text: str) -> None:
    with replacing(path, "utf-8") as file:
        file.write(text)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def write_png(path: Path, image: "Image.Image") -> None:
    with replacing(path) as file:
        image.save(file, "PNG")


def _is_device(path: Path) -> bool:
    """Such as a pipe or /dev/null, which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()
