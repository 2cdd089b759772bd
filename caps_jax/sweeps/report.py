"""Writes a sweep's report.html, and the plots in it."""

import urllib.parse
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from caps_jax.reports.html import Html, page, picture, table_row, tag
from caps_jax.reports.pictures import drawing, save_figure
from caps_jax.runs import records
from caps_jax.support.writing import write_text
from caps_jax.sweeps import plots, tables
from caps_jax.sweeps.comparison import Comparison
from caps_jax.sweeps.results import Rank
from caps_jax.sweeps.trials import FAILED
from caps_jax.training.tracker import CURVE_EXAMPLES

_PLOTS = "differences", "curves", "scores", "importances"
_RELOAD_SECONDS = 30


class Comparisons(NamedTuple):
    """What a sweep has found.

    Attributes:
        ranking: All settings by their validation scores, the best first.
        methods: Under --compare, each method's best setting by its validation scores.
        confirmation: The test scores of --confirm.
    """

    ranking: Comparison
    methods: Comparison | None = None
    confirmation: Comparison | None = None

    @property
    def in_validation(self) -> Comparison:
        return self.methods or self.ranking

    @property
    def final(self) -> Comparison:
        return self.confirmation or self.in_validation


def write_report(
    path: Path, found: Comparisons, is_running: bool, reported: Collection[str] = ()
) -> None:
    """Writes report.html. Only a confirmation has test scores, so that no choice uses them.

    The page links to the reports of the trials whose names are `reported`.
    """
    body = [tag("p", "The sweep is still running.", class_="warning")] if is_running else []
    headings = {
        "Confirmed on the test split": found.confirmation,
        "Each method at its best setting": found.methods,
        "Ranking": found.ranking,
    }
    for heading, comparison in headings.items():
        if comparison:
            body += [tag("h2", heading), *_table(comparison, reported)]
    for rank in found.ranking.ranks:
        for outcome in (x for x in rank.outcomes if x.status == FAILED):
            line = f"{rank.label} failed in {outcome.name}: {outcome.reason}"
            body.append(tag("p", line, class_="warning"))
    for name in _PLOTS:  # They may be another command's.
        for suffix in (".png", ".pdf"):
            (path / name).with_suffix(suffix).unlink(missing_ok=True)
    with drawing():
        body += _plots(path, found)
    reload = _RELOAD_SECONDS if is_running else None
    title = f"Sweep of {len(found.ranking.outcomes)} trials"
    write_text(path / records.REPORT, page(title, *body, reload_seconds=reload))


def _plots(path: Path, found: Comparisons) -> list[Html]:
    def section(heading: str, caption: str, name: str, figure: Figure) -> list[Html]:
        plot = picture(save_figure(figure, path / name), heading)
        return [tag("h2", heading), tag("p", caption), plot]

    body = []
    shown = found.final if found.methods else found.ranking
    if any(row.interval for row in shown.rows[1:]):
        caption = "A row whose interval does not reach 0 can be told apart from the first."
        body += section("Differences", caption, "differences", plots.differences(shown))
    if any(outcome.curve for outcome in shown.outcomes):
        caption = (
            "A line is the mean of a setting's runs, in a band of one standard deviation. A dotted "
            f"one was pruned. Without --eval_every, at most {CURVE_EXAMPLES:,} examples are scored."
        )
        body += section("Scores by step", caption, "curves", plots.curves(shown))
    if any(rank.scores and rank.settings for rank in found.ranking.ranks):
        caption = "Each point is a trial. A cross marks one that was pruned, at its last score."
        body += section("Scores by flag", caption, "scores", plots.scores_by_flag(found.ranking))
    shares = plots.importances(found.ranking.ranks)
    if shares:
        caption = (
            "These are Optuna's PED-ANOVA importances: how much each flag sets the better half of "
            "the settings apart from all of them. They sum to 100%, even if the differences are "
            "only noise. A flag that does not act on every setting is left out."
        )
        body += section("Which flags matter", caption, "importances", plots.importance_bars(shares))
    return body


def _table(comparison: Comparison, reported: Collection[str]) -> list[Html]:
    heading, *cells = tables.cells(comparison)
    rows = (
        table_row([], [*texts, _links(row.rank, reported)])
        for texts, row in zip(cells, comparison.rows, strict=True)
    )
    table = tag("table", table_row([*heading, "report"]), *rows, class_="counts")
    caption = (
        "The spread is the standard deviation over the runs. The difference is from the first row, "
        f"paired by {comparison.unit}."
    )
    conclusion = tag("p", tag("strong", comparison.conclusion()))
    return [conclusion, tag("div", table, class_="wide"), tag("p", caption, class_="faint")]


def _links(rank: Rank, reported: Collection[str]) -> Html:
    names = (urllib.parse.quote(x.name) for x in rank.outcomes if x.name in reported)
    return Html(" ".join(tag("a", "open", href=f"{name}/{records.REPORT}") for name in names))
