"""Failures that a user can put right. A command prints them as one line."""


class RunError(Exception):
    """Its message names the cause and, where there is one, the cure."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code

    @property
    def is_stop(self) -> bool:
        """Whether a signal asked for it."""
        return self.exit_code > 128


def one_line(error: Exception) -> str:
    """The start of another library's message."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]
