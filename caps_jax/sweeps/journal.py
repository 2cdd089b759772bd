"""A sweep's optuna.log, which holds a study for each search and for each sweep that prunes."""

import json
import tempfile
import warnings
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

from caps_jax.support.errors import Damaged
from caps_jax.support.writing import write_together

FILE_NAME = "optuna.log"


class Journal:
    """The journal of a folder that has been claimed, or a temporary copy if it is `read_only`."""

    def __init__(self, folder: Path, read_only: bool) -> None:
        self._scratch = tempfile.TemporaryDirectory() if read_only else None
        stored = folder / FILE_NAME
        path = Path(self._scratch.name, FILE_NAME) if self._scratch else stored
        content = stored.read_bytes() if stored.exists() else b""
        whole_lines = content[: content.rfind(b"\n") + 1]  # A kill may have cut the last.
        silence_optuna()
        try:
            for line in whole_lines.splitlines():  # Optuna would pass over a bad one at the end.
                json.loads(line)
            write_together({path: whole_lines})  # A new file has no hard link to write through.
            self.storage = JournalStorage(JournalFileBackend(str(path), _NoLock(str(path))))
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            cure = "remove it, and the search begins again with the trials that have run"
            raise Damaged(stored, cure) from error
        self.was_empty = not whole_lines


class _NoLock(JournalFileOpenLock):
    """Replaces Optuna's lock file, which a kill would leave behind. The sweep has its own lock."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def silence_optuna() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
