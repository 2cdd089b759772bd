"""What a study measures: percentages, one for each seed, in rows and columns."""

import dataclasses
import statistics
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Table:
    """A study's scores. If its columns are values of an `axis`, it is drawn as curves."""

    title: str
    axis: str | None = None
    rows: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)

    def add(self, row: str, column: object, fraction: float) -> None:
        """The next seed's value."""
        cells = self.rows.setdefault(row, {})
        cells.setdefault(str(column), []).append(round(100 * float(fraction), 4))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for cells in self.rows.values() for column in cells))

    def as_markdown(self) -> str:
        """Means, and standard deviations over the seeds."""
        heading = f"{self.title} (%)" + (f", by {self.axis}" if self.axis else "")
        rows = [
            [name, *(_summary(cells.get(column, [])) for column in self.columns)]
            for name, cells in self.rows.items()
        ]
        return markdown([[heading, *self.columns], *rows])


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row has the headings. Columns line up, for a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def _summary(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.2f}{spread}" if values else "-"
