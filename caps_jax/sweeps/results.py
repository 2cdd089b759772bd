"""A sweep's outcome: a row for each trial, and a ranking over seeds that ignores the test set."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

from caps_jax.support.errors import RunError
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.sweeps.trials import Trial


def columns(names: tuple[str, ...]) -> list[str]:
    return [f"{split}_{name}" for split in ("validation", "test") for name in names]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A trial's `scores`, or none if it failed. `curve` has steps and the score that ranks it."""

    name: str
    varied: dict[str, Any]
    failure: str | None
    scores: dict[str, float]
    curve: list[tuple[int, float]]
    names: tuple[str, ...] = ("accuracy", "loss")  # of the task's scores

    @property
    def ranked_by(self) -> str:
        return f"validation_{self.names[0]}"

    @classmethod
    def of(cls, trial: Trial) -> "Outcome":
        folder, names = trial.run.folder, trial.run.program.learner.task.scores
        ranked_by = columns(names)[0]
        if (result := folder.result()) is None:
            return cls(folder.path.name, trial.varied, folder.failure(), {}, [], names)
        lines = [line for line in folder.log.read() if ranked_by in line]
        last = next((line for line in lines if line["step"] == result["steps"]), {})
        if not (last | result).keys() >= {*columns(names)}:
            raise RunError(
                f"{folder.log.path} lacks the last validation: remove that trial's result.json, "
                "and it is scored again"
            )
        scores = {name: (last | result)[name] for name in columns(names)}
        lines = [line for line in lines if line is not last] + [scores | {"step": result["steps"]}]
        curve = [(line["step"], line[ranked_by]) for line in lines]
        return cls(folder.path.name, trial.varied, None, scores, curve, names)


@dataclasses.dataclass(frozen=True)
class Rank:
    """The trials that differ only in their seed."""

    settings: dict[str, Any]
    outcomes: list[Outcome]

    @property
    def scores(self) -> list[float]:
        return [x.scores[x.ranked_by] for x in self.outcomes if x.scores]

    @property
    def failed(self) -> int:
        return len(self.outcomes) - len(self.scores)


def ranking(outcomes: list[Outcome]) -> list[Rank]:
    """The best first. A mean that leaves out failed seeds would flatter, so those come last."""
    ranks: dict[tuple[Any, ...], Rank] = {}
    for outcome in outcomes:
        settings = {name: value for name, value in outcome.varied.items() if name != "seed"}
        ranks.setdefault(tuple(settings.values()), Rank(settings, [])).outcomes.append(outcome)
    sign = 1 if _is_loss(outcomes[0]) else -1
    return sorted(
        ranks.values(),
        key=lambda x: (not x.scores, x.failed > 0, sign * statistics.fmean(x.scores or [0])),
    )


def table(ranks: list[Rank]) -> list[list[str]]:
    """The ranking, below a row of headings. The spread is the standard deviation over seeds."""
    first = ranks[0].outcomes[0]
    style = ".4f" if _is_loss(first) else ".2%"
    rows = [[*ranks[0].settings, first.ranked_by.replace("_", " "), "spread", "seeds", "failed"]]
    for rank in ranks:
        scores = rank.scores
        mean = f"{statistics.fmean(scores):{style}}" if scores else "-"
        spread = f"{statistics.stdev(scores):{style}}" if len(scores) > 1 else "-"
        rows.append([*map(str, [*rank.settings.values(), mean, spread, len(scores), rank.failed])])
    return rows


def as_text(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def write_csv(outcomes: list[Outcome], path: Path) -> None:
    names = columns(outcomes[0].names)
    with open_csv(path) as file:
        write_rows(file, [["trial", *outcomes[0].varied, "status", *names, "failure"]])
        for x in outcomes:
            status, scores = "finished" if x.scores else "failed", map(x.scores.get, names)
            write_rows(file, [[x.name, *x.varied.values(), status, *scores, x.failure]])


def _is_loss(outcome: Outcome) -> bool:
    """Whether the ranking is by a loss. Any other score is a share, of which more is better."""
    return outcome.ranked_by.endswith("loss")
