"""What a sweep does with its trials' scores while it runs. Here it is nothing; see `study.py`."""

from collections.abc import Callable

from caps_jax.sweeps.trials import Trial


class Search:
    """Runs the planned trials to their ends, and no others.

    Attributes:
        is_pruning: If so, a trial that has been pruned is done.
        proposed: The trials that it had proposed when the same command was last run.
    """

    def __init__(self, is_pruning: bool = False) -> None:
        self.is_pruning = is_pruning
        self.proposed: list[Trial] = []

    @property
    def trials_to_come(self) -> int:
        return 0

    def propose(self, say: Callable[[str], None]) -> list[Trial] | None:
        """The trials of one more setting, or None if there are no more."""
        return None

    def turn(self, trial: Trial) -> int:
        """Trials of a lower turn go first."""
        return 0

    def judged_steps(self, trial: Trial) -> tuple[int, ...]:
        return ()

    def prunes(self, trial: Trial, step: int, score: float) -> bool:
        """Takes the validation score at one of the `judged_steps`."""
        return False

    def verdict(self, trial: Trial) -> tuple[str, str] | None:
        """A status and its reason, if the trial need not be run."""
        return None

    def settle(self, trial: Trial) -> None:
        """Takes a trial that is done."""

    def save(self, at_once: bool = False) -> None:
        """Sends its records to where the sweep lives, if it is time to."""
