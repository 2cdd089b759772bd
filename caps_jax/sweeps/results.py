"""A sweep's outcome: a row for each trial, and a ranking over seeds that ignores the test set."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

from caps_jax.support.errors import RunError
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.sweeps.trials import Trial

_SCORES = ("validation_accuracy", "validation_loss", "test_accuracy", "test_loss")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`scores` is empty for a trial that failed. `curve` has steps and validation accuracies."""

    name: str
    varied: dict[str, Any]
    failure: str | None
    scores: dict[str, float]
    curve: list[tuple[int, float]]

    @classmethod
    def of(cls, trial: Trial) -> "Outcome":
        folder = trial.run.folder
        if (result := folder.result()) is None:
            return cls(folder.path.name, trial.varied, folder.failure(), {}, [])
        lines = [line for line in folder.log.read() if "validation_accuracy" in line]
        last = next((line for line in lines if line["step"] == result["steps"]), {})
        if not (last | result).keys() >= {*_SCORES}:
            raise RunError(
                f"{folder.log.path} lacks the last validation: remove that trial's result.json, "
                "and it is scored again"
            )
        scores = {name: (last | result)[name] for name in _SCORES}
        lines = [line for line in lines if line is not last] + [scores | {"step": result["steps"]}]
        curve = [(line["step"], line["validation_accuracy"]) for line in lines]
        return cls(folder.path.name, trial.varied, None, scores, curve)


@dataclasses.dataclass(frozen=True)
class Rank:
    """The trials that differ only in their seed."""

    settings: dict[str, Any]
    outcomes: list[Outcome]

    @property
    def accuracies(self) -> list[float]:
        return [x.scores["validation_accuracy"] for x in self.outcomes if x.scores]

    @property
    def failed(self) -> int:
        return len(self.outcomes) - len(self.accuracies)


def ranking(outcomes: list[Outcome]) -> list[Rank]:
    """The best first. A mean that leaves out failed seeds would flatter, so those come last."""
    ranks: dict[tuple[Any, ...], Rank] = {}
    for outcome in outcomes:
        settings = {name: value for name, value in outcome.varied.items() if name != "seed"}
        ranks.setdefault(tuple(settings.values()), Rank(settings, [])).outcomes.append(outcome)
    return sorted(
        ranks.values(), key=lambda x: (x.failed > 0, -statistics.fmean(x.accuracies or [-1]))
    )


def table(ranks: list[Rank]) -> list[list[str]]:
    """With a row of headings. The spread is the standard deviation over seeds."""
    rows = [[*ranks[0].settings, "validation accuracy", "spread", "seeds", "failed"]]
    for rank in ranks:
        scores = rank.accuracies
        mean = f"{statistics.fmean(scores):.2%}" if scores else "-"
        spread = f"{statistics.stdev(scores):.2%}" if len(scores) > 1 else "-"
        rows.append([*map(str, [*rank.settings.values(), mean, spread, len(scores), rank.failed])])
    return rows


def as_text(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def write_csv(outcomes: list[Outcome], path: Path) -> None:
    with open_csv(path) as file:
        write_rows(file, [["trial", *outcomes[0].varied, "status", *_SCORES, "failure"]])
        for x in outcomes:
            status, scores = "finished" if x.scores else "failed", map(x.scores.get, _SCORES)
            write_rows(file, [[x.name, *x.varied.values(), status, *scores, x.failure]])
