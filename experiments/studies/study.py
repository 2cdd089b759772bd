"""What all studies share: their flags, the networks that they compare, and their files."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from caps_jax.data.dataset import Dataset
from caps_jax.runs.directories import RunDir
from caps_jax.runs.records import FORMAT_VERSION
from caps_jax.support.console import say
from caps_jax.support.settings import PATH, POSITIVE, Checked, between, one_of, setting
from caps_jax.support.writing import write_json, write_png, write_text
from caps_jax.sweeps import folder, workers
from caps_jax.tasks.task import Task
from caps_jax.training import hosts
from caps_jax.training.run import Run
from experiments.studies import tuning
from experiments.studies.report import Table, budget_table, draw_study

Arms = dict[str, dict[str, Any]]  # Maps the name of each compared network to its settings.

ARMS: Arms = {"capsules": {}, "uniform": {"routing": "uniform"}, "CNN": {"model": "matched_cnn"}}

_ALL_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_RATES = {"tiny": (3e-3,), "small": _ALL_RATES, "full": _ALL_RATES}
_NETWORKS: Arms = {
    "tiny": {"conv_features": 4, "primary_types": 2, "primary_dim": 2, "class_dim": 4}
    | {"hidden_types": 2, "decoder_hidden": "4", "batch_size": 8},
    "small": {"conv_features": 64, "primary_types": 8, "decoder_hidden": "128,256"},
    "full": {},
}


class Size(NamedTuple):
    """What a --size means in a study of digits: the training settings, and the digits to score."""

    training: dict[str, Any]
    validation: int
    test: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    size: str = setting(
        "small",
        "The study's size: small for a CPU, full for an accelerator, or tiny as a quick check.",
        one_of(*_NETWORKS),
    )
    seeds: int = setting(3, "The number of runs of each network.", between(1, 100))
    steps: int | None = setting(None, "The steps in each run, overriding --size.", POSITIVE)
    learning_rate: float | None = setting(None, "A fixed rate, instead of tuning.", POSITIVE)
    workdir: str | None = setting(None, "The study's folder. By default runs/NAME-SIZE.", PATH)


class Study:
    """Gathers a study's runs, tables and example images."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.path = Path(settings.workdir or f"runs/{name}-{settings.size}").expanduser()
        self.network = _NETWORKS[settings.size]
        self.examples: dict[str, np.ndarray] = {}
        self._tables: dict[tuple[str, str | None], Table] = {}
        self._budgets: dict[str, dict[str, Any]] = {}

    def compare(
        self,
        arms: Arms,
        shared: dict[str, Any],
        dataset: Dataset,
        task: type[Task] | None = None,
        case: str = "",
        stoppable: bool = False,
    ) -> list[tuple[str, Run]]:
        """Trains or loads each arm, and returns its name with each seed's run.

        `stoppable` runs keep the checkpoints that `tuning.early_stopped_state` chooses from.
        """
        flags, results = self.settings, []
        rates = (flags.learning_rate,) if flags.learning_rate else _RATES[flags.size]
        shared = shared | {"steps": flags.steps or shared["steps"]}
        if stoppable:
            shared = tuning.with_checkpoints(shared)
        for arm, own in arms.items():
            name = f"{case}: {arm}" if case else arm
            say(f"\n== {name}")
            runs, tried = tuning.tune_rate(
                shared | own, dataset, rates, flags.seeds, self.path, task
            )
            self._budgets[name] = _budget(runs) | {"rates_tried": tried}
            results += [(arm, run) for run in runs]
        return results

    def table(self, title: str, axis: str | None = None) -> Table:
        return self._tables.setdefault((title, axis), Table(title, axis))

    def write(self) -> None:
        tables, devices = list(self._tables.values()), jax.devices()
        result = {
            "format_version": FORMAT_VERSION,
            "study": self.name,
            "size": self.settings.size,
            "seeds": self.settings.seeds,
            "devices": f"{len(devices)} x {devices[0].device_kind}",
            "networks": self._budgets,
            "tables": [dataclasses.asdict(table) for table in tables],
        }
        text = "\n\n".join([budget_table(self._budgets), *(x.as_markdown() for x in tables)])
        write_json(self.path / "result.json", result, None)
        write_text(self.path / "table.md", text + "\n")
        write_png(self.path / "figure.png", draw_study(tables, self.examples))
        say(f"\n{text}\n\nFiles are in {self.path}")


@contextlib.contextmanager
def open_study(name: str, settings: Settings) -> Iterator[Study]:
    """Locks the study's folder, yields the study, and then writes its results."""
    study = Study(name, settings)
    directory = RunDir(study.path)
    folder.check_contents(directory)
    workers.start_alone(hosts.Cluster())
    with folder.claimed(directory):
        yield study
        study.write()


def _budget(runs: list[Run]) -> dict[str, Any]:
    config, program = runs[0].config, runs[0].program
    return {
        "parameters": program.parameters,
        "steps": program.total_steps,
        "batch_size": config.batch_size,
        "learning_rate": config.learning_rate,
        "runs": [run.folder.path.name for run in runs],
    }
