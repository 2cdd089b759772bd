"""Reads and writes the files of a folder in a bucket, in a crash-safe order."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore

from caps_jax.runs import records

# New contents by file name, or None for a file to delete.
Changes = dict[str, bytes | None]

_IN_CHECKPOINT = re.compile(rf"((?:.*/)?{records.CHECKPOINTS}/[^/]+)/(.+)")
_COMMIT_FILE = "about/metadata"  # A checkpoint is complete only if it has this file.
_DRIVERS = {"gs": "gcs", "s3": "s3"}
_RETRIES = {"max_retries": 5}  # half a minute in all
# After the first of these times, a request that has not ended is followed by a small one. If that
# gets no answer within the second, the server counts as silent.
_PATIENCE_SECONDS, _PROBE_SECONDS = 25, 15


class Bucket:
    """A folder in Google Cloud Storage or S3, reached through TensorStore.

    Each method raises OSError if the bucket cannot be used.
    """

    def __init__(self, address: str) -> None:
        scheme, _, rest = address.partition("://")
        bucket, _, folder = rest.partition("/")
        self._address, driver = address, _DRIVERS[scheme]
        self._spec: dict[str, Any] = {
            "driver": driver,
            "bucket": bucket,
            "path": folder and f"{folder}/",
            "context": {f"{driver}_request_retries": _RETRIES},
        }
        if driver == "s3":
            self._spec |= _s3_options()
            _replace_missing_aws_files()
        with self._as_os_error():
            self._store = tensorstore.KvStore.open(self._spec).result(_PATIENCE_SECONDS)

    def names(self) -> list[str]:
        """Lists the files at any depth, without unsafe paths and web consoles' placeholders."""
        with self._as_os_error():
            names = [key.decode() for key in self._wait(self._store.list())]
        return sorted(name for name in names if not {"", ".", ".."} & {*name.split("/")})

    def read(self, names: list[str]) -> list[bytes | None]:
        """Returns each file's content, or None for a missing one."""
        with self._as_os_error():
            results = [self._wait(x) for x in [self._store.read(name) for name in names]]
        return [x.value if x.state == "value" else None for x in results]

    def write(self, changes: Changes) -> None:
        with self._as_os_error():
            for stage in in_stages(changes):
                for write in [self._store.write(name, x) for name, x in stage.items()]:
                    self._wait(write)

    def _wait(self, request: Any) -> Any:
        """Returns a request's result. It may take any time, as long as the server answers."""
        while True:
            with contextlib.suppress(TimeoutError):
                return request.result(_PATIENCE_SECONDS)
            try:
                # A store of its own does not queue behind this one's transfers.
                probe = tensorstore.KvStore.open(self._spec).result(_PROBE_SECONDS)
                probe.read(records.CONFIG).result(_PROBE_SECONDS)
            except TimeoutError:
                if not request.done():
                    raise

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise OSError(f"cannot use {self._address} (the server does not answer)") from error
        except ValueError as error:  # The message ends in details such as [source locations='...'].
            cause = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split())[:400]
            raise OSError(f"cannot use {self._address} ({cause})") from error


def _s3_options() -> dict[str, Any]:
    """Returns the options that AWS's own tools take from the environment, and TensorStore not."""
    options = {
        "endpoint": os.environ.get("AWS_ENDPOINT_URL", "").rstrip("/"),
        "aws_region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
        # The search for other credentials would print an error for each kind that is absent.
        "aws_credentials": os.environ.get("AWS_ACCESS_KEY_ID") and {"type": "environment"},
    }
    return {name: value for name, value in options.items() if value}


def _replace_missing_aws_files() -> None:
    """AWS's library prints errors for each file that it lacks, but none for an empty one."""
    for variable, name in (("CONFIG", "config"), ("SHARED_CREDENTIALS", "credentials")):
        if not Path("~/.aws", name).expanduser().exists():
            os.environ.setdefault(f"AWS_{variable}_FILE", os.devnull)


def in_stages(changes: Changes) -> list[Changes]:
    """Splits the changes into stages, each of which must be complete before the next begins."""
    stages: dict[int, Changes] = {}
    for name, content in changes.items():
        stages.setdefault(_stage(name, content is None), {})[name] = content
    return [stages[n] for n in sorted(stages)]


def without_partial_checkpoints(names: list[str]) -> list[str]:
    """Drops the files of any checkpoint that was being written or deleted."""
    known = set(names)
    matches = ((name, _IN_CHECKPOINT.fullmatch(name)) for name in names)
    return [name for name, match in matches if not match or f"{match[1]}/{_COMMIT_FILE}" in known]


def _stage(name: str, is_removed: bool) -> int:
    """Returns a change's stage: data, then the files that mark it complete, then deletions.

    A best model is committed before the checkpoint that names it. A deleted checkpoint loses its
    commit file first, so that what is left of it counts as partial.
    """
    match = _IN_CHECKPOINT.fullmatch(name)
    is_commit = bool(match and match[2] == _COMMIT_FILE)
    if is_removed:
        return 6 if is_commit else 7
    if is_commit:
        return 3 if f"/{records.BEST_PREFIX}" in name else 4
    outcomes = dict.fromkeys((records.RESULT, records.FAILURE, records.PRUNED), 5)
    return ({records.ORIGIN: 0, records.CONFIG: 1} | outcomes).get(name, 2)
