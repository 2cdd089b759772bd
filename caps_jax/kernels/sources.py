"""Names the compiled library after its C++ sources, so that a stale build is never loaded.

setup.py runs this file before the package is importable, so it may use only the standard library.
"""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent / "cpp"


def library_name() -> str:
    """Returns the library's file name, without its suffix."""
    return "_cpu_" + _digest([*FOLDER.glob("*.cc"), *FOLDER.glob("*.h")])


def package_digest() -> str:
    """Returns a hash of the package's source files."""
    return _digest(
        [*FOLDER.iterdir(), *FOLDER.parent.glob("gpu/cuda/*"), *FOLDER.parents[1].rglob("*.py")]
    )


def _digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:12]
