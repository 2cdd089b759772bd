"""Writes a run's files in the background, so that its devices need not wait for a disk."""

import concurrent.futures
import contextvars
from collections.abc import Callable
from typing import Any


class Writer:
    """Does its jobs in order, in a thread. After a failure it does none, and each call raises."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "writer")
        self._failure: BaseException | None = None

    def submit(
        self, job: Callable[..., object], *arguments: Any
    ) -> concurrent.futures.Future[None]:
        self._raise_failure()
        return self._thread.submit(contextvars.copy_context().run, self._do, job, arguments)

    def finally_do(self, job: Callable[[], object]) -> None:
        """Adds a job that is done even after a failure."""
        self._thread.submit(job)

    def wait(self) -> None:
        self.submit(tuple).result()
        self._raise_failure()

    def close(self) -> None:
        """Waits for the jobs, and raises nothing."""
        self._thread.shutdown()

    def _do(self, job: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            if self._failure is None:
                job(*arguments)
        except BaseException as error:
            self._failure = error

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
