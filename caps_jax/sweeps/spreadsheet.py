"""results.csv: every trial in a sweep's folder, whichever command made it, the best first."""

from pathlib import Path

from caps_jax.models.saved import Description
from caps_jax.support.options import frozen
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.sweeps import folder
from caps_jax.sweeps.results import Outcome
from caps_jax.sweeps.space import sweepable
from caps_jax.sweeps.trials import FAILED, Trial
from caps_jax.training.config import FIELDS, model_settings
from caps_jax.training.identity import Settings
from caps_jax.training.planning import saved_runs


def write(path: Path, trials: list[Trial]) -> None:
    """It has a column for each setting that was varied, or that sets an earlier trial apart."""
    program, flags = trials[0].run.program, folder.record(path)["trials"]
    usual, rows, given = _described(trials[0].run.description), {}, {}
    for run in saved_runs(path):
        described, name = _described(run.description), run.path.name
        differing = {k: x for k, x in described.items() if x != usual.get(k, x)}
        given[name] = {k: frozen(x) for k, x in flags.get(name, differing).items()}
        rows[name] = described | given[name]
    named = sorted({name for each in given.values() for name in each})
    differ = [name for name in named if len({_value(x, name) for x in rows.values()}) > 1]
    varied = [*dict.fromkeys([*trials[0].varied, *differ])]
    scores = [f"{x}_{name}" for x in ("validation", "test") for name in program.learner.task.scores]
    outcomes = [Outcome.read(path / name, row, program.monitor) for name, row in rows.items()]
    with open_csv(path / "results.csv") as file:
        write_rows(file, [["trial", *varied, "status", *scores, "failure", "steps_taken"]])
        for x in sorted(outcomes, key=lambda outcome: outcome.order):
            settings = (_value(x.varied, name) for name in varied)
            ends = x.reason if x.status == FAILED else None, x.scores.get("steps")
            write_rows(file, [[x.name, *settings, x.status, *map(x.scores.get, scores), *ends]])


def _described(description: Description) -> Settings:
    training = {name: x for name, x in description.training.items() if name in FIELDS}
    return sweepable(training | model_settings(description))


def _value(settings: Settings, name: str) -> object:
    """A setting that config.json leaves out has its default."""
    return settings.get(name, FIELDS[name].default if name in FIELDS else None)
