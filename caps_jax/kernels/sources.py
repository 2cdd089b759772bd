"""Names the compiled library after its C++ sources, so that a stale build is never loaded.

setup.py runs this file before the package can be imported: it needs the standard library alone.
"""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent / "cpp"


def library_name() -> str:
    """The library's file name, without its suffix."""
    files = sorted([*FOLDER.glob("*.cc"), *FOLDER.glob("*.h")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return f"_cpu_{digest.hexdigest()[:12]}"
