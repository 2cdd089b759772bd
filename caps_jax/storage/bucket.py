"""A folder in Google Cloud Storage or S3, by TensorStore, which Orbax brings."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import tensorstore

from caps_jax.storage.stores import Changes, Store, in_stages

_DRIVERS = {"gs": "gcs", "s3": "s3"}
_RETRIES = {"max_retries": 5}  # half a minute in all


class Bucket(Store):
    def __init__(self, address: str) -> None:
        self._address, (scheme, _, rest) = address, address.partition("://")
        (bucket, _, folder), driver = rest.partition("/"), _DRIVERS[scheme]
        spec: dict[str, Any] = {
            "driver": driver,
            "bucket": bucket,
            "path": folder and f"{folder}/",
            "context": {f"{driver}_request_retries": _RETRIES},
        }
        if driver == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            spec["endpoint"] = endpoint.rstrip("/")
        with self._as_os_error():
            self._store = tensorstore.KvStore.open(spec).result()

    def names(self) -> list[str]:
        """Without the empty objects that consoles make for folders, or names that lead outside."""
        with self._as_os_error():
            names = [key.decode() for key in self._store.list().result()]
        return sorted(name for name in names if not {"", ".", ".."} & {*name.split("/")})

    def read(self, names: list[str]) -> list[bytes | None]:
        with self._as_os_error():
            results = [x.result() for x in [self._store.read(name) for name in names]]
        return [x.value if x.state == "value" else None for x in results]

    def write(self, changes: Changes) -> None:
        with self._as_os_error():
            for stage in in_stages(changes):
                for write in [self._store.write(name, x) for name, x in stage.items()]:
                    write.result()

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # It ends in pairs such as [source locations='...'].
            cause = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split())[:400]
            raise OSError(f"cannot use {self._address} ({cause})") from error
