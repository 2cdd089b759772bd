"""Writes files atomically, so that a crash or a full disk never leaves a partial file."""

import contextlib
import csv
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from caps_jax.support.console import printable

TEMPORARY_PREFIX = ".unfinished"  # A file has such a name until it is completely written.
CSV_ENCODING = "utf-8-sig"  # Without a byte-order mark, Excel garbles accents.

# A cell that starts with one of these is escaped with an apostrophe. So is one that starts with an
# apostrophe already, so that the escaping can be undone.
_FORMULA_STARTS = ("=", "+", "-", "@", "'")


@contextlib.contextmanager
def replacing(path: Path, encoding: str | None = None) -> Iterator[IO[Any]]:
    """Yields a temporary file, which replaces `path` if the block ends without an error.

    The file takes text if an encoding is given, and otherwise bytes.
    """
    text: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    mode, options = ("w", text) if encoding else ("wb", {})
    if is_special_file(path):  # A pipe or a device must be written to, and not replaced.
        with path.open(mode, **options) as file:
            yield file
        return
    target = path.resolve()  # If the user names a link, it stays a link.
    temporary = target.with_name(f"{TEMPORARY_PREFIX}-{secrets.token_hex(4)}")
    try:
        with temporary.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # The target may not exist yet.
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        # The message should name the user's path, and not the temporary file.
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = str(path)
            del error.filename2
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_together(contents: dict[Path, bytes]) -> None:
    """Writes several files, and replaces none of them until all have been written."""
    with contextlib.ExitStack() as files:
        for path, content in contents.items():
            file = files.enter_context(replacing(path))
            file.write(content)
            file.flush()  # A full disk must fail here, before any file is replaced.
            if not is_special_file(path):
                os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path, "utf-8") as file:
        file.write(text)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def write_png(path: Path, image: Any) -> None:
    """Writes a Pillow image."""
    with replacing(path) as file:
        image.save(file, "PNG")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with replacing(path, CSV_ENCODING) as file:
        write_rows(file, rows)


def write_rows(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)


def escape_cell(value: object) -> object:
    """Escapes text so that a spreadsheet takes it neither for a formula nor for a row's end."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def is_special_file(path: Path) -> bool:
    """Returns whether the path is a pipe or a device such as /dev/null."""
    return path.exists() and not path.is_file() and not path.is_dir()
