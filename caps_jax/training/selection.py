"""Which validation scores are better, and the best that a run has had."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from caps_jax.support.errors import RunError
from caps_jax.training.config import Config

Scores = dict[str, float]


class Monitor(NamedTuple):
    """The score that choices are made by. Of a loss less is better, and of any other more."""

    name: str

    @classmethod
    def of(cls, config: Config, names: Sequence[str]) -> Self:
        if config.monitor not in (None, *names):
            raise RunError(f"--monitor must be one of {', '.join(names)}, got {config.monitor!r}")
        return cls(config.monitor or names[0])

    @property
    def sign(self) -> int:
        return -1 if self.name.endswith("loss") else 1

    @property
    def column(self) -> str:
        """Its name in result.json and in the log."""
        return f"validation_{self.name}"

    def merit(self, scores: Scores) -> tuple[float, float]:
        """More is better. The loss breaks a tie."""
        return self.sign * scores[self.name], -scores["loss"]

    def in_words(self, value: float) -> str:
        return f"{value:.4f}" if self.sign < 0 else f"{value:.2%}"


@dataclasses.dataclass(frozen=True)
class Best:
    """A run's best validation, its weights and statistics then, and the validations since."""

    step: int
    scores: Scores
    model: Any
    misses: int = 0

    def as_json(self) -> dict[str, Any]:
        return {"step": self.step, "scores": self.scores, "misses": self.misses}
