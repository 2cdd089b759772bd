"""The plots of a sweep. Names stand on the vertical axis or in a legend, so none collide."""

import collections
import inspect
import statistics
import textwrap
from numbers import Real
from typing import Any

import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caps_jax.support.console import printable
from caps_jax.sweeps.comparison import Comparison, Row
from caps_jax.sweeps.journal import silence_optuna
from caps_jax.sweeps.results import Rank
from caps_jax.sweeps.space import shown
from caps_jax.sweeps.trials import FINISHED, PRUNED, UNFINISHED

_WIDTH = 6.5  # inches, which is the text of a page
_MARKERS = "osD^vPX<"  # The first settings have a colour and a marker each. The others are grey.
_MAX_DIFFERENCES = 20
_FEW_VALUES = 6  # A flag with no more values than this has a tick for each.
_LABEL_LETTERS, _LEGEND_LETTERS = 36, 80


def differences(comparison: Comparison) -> Figure:
    """Plots each row's difference from the first, with its interval."""
    rows = [(n, row) for n, row in enumerate(comparison.rows) if row.differences][:_MAX_DIFFERENCES]
    labels = [_wrapped(_label(comparison, row), _LABEL_LETTERS) for _, row in rows]
    figure = Figure(figsize=(_WIDTH, 0.8 + _height_of(labels)), layout="constrained")
    axes = figure.add_subplot()
    scale = 100 if comparison.monitor.is_fraction else 1
    axes.axvline(0, color="0.3", linewidth=0.8)
    for y, (place, row) in enumerate(rows):
        if row.interval:
            axes.plot(np.multiply(scale, row.interval), [y, y], color=_style(place)["color"])
        axes.plot(scale * (row.difference or 0), y, **_style(place))
    _name_rows(axes, labels)
    first = "the baseline" if comparison.method else "the best"
    unit = ", in points" if scale > 1 else ""
    label = f"{comparison.score_name} less that of {first}{unit}\nwith its 95% interval"
    axes.set_xlabel(_plain(label))
    axes.grid(axis="x", alpha=0.3)
    return figure


def curves(comparison: Comparison) -> Figure:
    """Plots each setting's mean validation score by step, in a band of one standard deviation."""
    rows = [(n, row) for n, row in enumerate(comparison.rows) if _mean_curve(row.rank).size]
    labels = {
        n: _wrapped(_label(comparison, row), _LEGEND_LETTERS) for n, row in rows[: len(_MARKERS)]
    }
    columns = max(1, _LEGEND_LETTERS // (10 + max(map(len, labels.values()))))
    legend_height = 0.7 * _height_of([*labels.values()]) / columns
    figure = Figure(figsize=(_WIDTH, 3.4 + legend_height), layout="constrained")
    axes, lines = figure.add_subplot(xlabel="step"), {}
    for place, row in reversed(rows):  # The first are drawn last, and so lie on top.
        steps, means, spreads = _mean_curve(row.rank)
        style, is_pruned = _style(place), row.rank.count(PRUNED)
        (lines[place],) = axes.plot(steps, means, linestyle=":" if is_pruned else "-", **style)
        if place in labels:
            band = means - spreads, means + spreads
            axes.fill_between(steps, *band, color=style["color"], alpha=0.2, linewidth=0)
    shown_lines = [lines[place] for place in labels]
    figure.legend(
        shown_lines, labels.values(), loc="outside upper center", ncols=columns, frameon=False
    )
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    _label_score(axes.yaxis, comparison)
    axes.grid(alpha=0.3)
    return figure


def scores_by_flag(comparison: Comparison) -> Figure:
    """Plots each trial's validation score against each flag that acts on it."""
    ended = [x for x in comparison.outcomes if x.status in (FINISHED, PRUNED) and x.has_score]
    values = {
        name: _distinct([x.varied[name] for x in ended if name in x.varied])
        for name in comparison.flag_names
    }
    values = {name: distinct for name, distinct in values.items() if distinct}
    labels = {k: [_wrapped(shown(x), _LABEL_LETTERS) for x in xs] for k, xs in values.items()}
    heights = [
        2.2 if _is_scale(values[name]) else 0.3 + _height_of(labels[name]) for name in values
    ]
    figure = Figure(figsize=(_WIDTH, 0.6 + sum(heights) + 0.3 * len(heights)), layout="constrained")
    panels = figure.subplots(len(values), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, distinct) in zip(panels, values.items(), strict=True):
        for outcome in ended:
            if name in outcome.varied:
                value = outcome.varied[name]
                y = value if _is_scale(distinct) else distinct.index(value)
                marker = "x" if outcome.status == PRUNED else "o"
                axes.plot(outcome.score, y, marker, color="0.25", markersize=4, alpha=0.6)
        if not _is_scale(distinct):
            _name_rows(axes, labels[name])
        elif distinct[0] > 0 and distinct[-1] >= 10 * distinct[0]:
            axes.set_yscale("log")
        axes.set_title(name, loc="left", size="medium")
        axes.grid(alpha=0.3)
    _label_score(panels[-1].xaxis, comparison)
    return figure


def importance_bars(shares: dict[str, float]) -> Figure:
    figure = Figure(figsize=(_WIDTH, 0.7 + 0.35 * len(shares)), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1.1), xticks=[], xlabel="share of the importance")
    bars = axes.barh(list(reversed(shares)), list(reversed(shares.values())))
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    return figure


def importances(ranks: list[Rank]) -> dict[str, float]:
    """Returns each flag's importance, or nothing if there are too few flags or settings.

    The method goes by the order of the settings alone, so pruned and failed ones count too.
    A flag that does not act on every setting is left out.
    """
    ended = [rank for rank in ranks if not rank.count(UNFINISHED)]
    names = [name for name in ranks[0].settings if all(name in x.settings for x in ended)]
    values = {name: _distinct([x.settings[name] for x in ended]) for name in names}
    values = {name: x for name, x in values.items() if len(x) > 1}
    if len(values) < 2 or len(ended) < 4:
        return {}
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(x) - 1)
        if _is_scale(x)
        else optuna.distributions.CategoricalDistribution(range(len(x)))
        for name, x in values.items()
    }
    silence_optuna()
    study = optuna.create_study()
    for place, rank in enumerate(ended):
        params = {name: x.index(rank.settings[name]) for name, x in values.items()}
        trial = optuna.trial.create_trial(params=params, distributions=distributions, value=place)
        study.add_trial(trial)
    method: Any = optuna.importance.PedAnovaImportanceEvaluator
    is_new = "target_quantile" in inspect.signature(method).parameters
    quantile = "target_quantile" if is_new else "baseline_quantile"  # Optuna 4
    return optuna.importance.get_param_importances(study, evaluator=method(**{quantile: 0.5}))


def _label(comparison: Comparison, row: Row) -> str:
    return shown(row.rank.settings[comparison.method]) if comparison.method else row.rank.label


def _mean_curve(rank: Rank) -> np.ndarray:
    """Returns the steps, and the mean and the standard deviation over the runs at each.

    A step counts only if as many runs have it as have the last, so that the mean does not jump.
    """
    by_step = collections.defaultdict(list)
    for outcome in rank.outcomes:
        for step, score in outcome.curve:
            by_step[step].append(score)
    points = [
        (step, statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else 0)
        for step, scores in sorted(by_step.items())
        if len(scores) >= len(by_step[max(by_step)])
    ]
    return np.array(points).T


def _style(place: int) -> dict[str, Any]:
    if place >= len(_MARKERS):
        return {"color": "0.7", "marker": ".", "linewidth": 0.8}
    colour = f"C{place if place < 7 else place + 1}"  # C7 is skipped, since it is grey.
    return {"color": colour, "marker": _MARKERS[place], "markersize": 4, "linewidth": 1.2}


def _label_score(axis: Axis, comparison: Comparison) -> None:
    axis.set_label_text(_plain(f"validation {comparison.monitor.name}"))
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if comparison.monitor.is_fraction:
        axis.set_major_formatter(PercentFormatter(1))


def _name_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def _height_of(labels: list[str]) -> float:
    """Returns the inches that evenly spaced labels need."""
    return len(labels) * (0.12 + 0.18 * max(len(label.splitlines()) for label in labels))


def _wrapped(text: str, letters: int) -> str:
    return _plain(textwrap.fill(text, letters, max_lines=4, placeholder="..."))


def _plain(text: str) -> str:
    """Keeps Matplotlib from reading a user's text as a formula."""
    return printable(text).replace("$", r"\$")


def _distinct(values: list[Any]) -> list[Any]:
    return sorted(set(values), key=lambda x: (0, x) if isinstance(x, Real) else (1, str(x)))


def _is_scale(distinct: list[Any]) -> bool:
    return len(distinct) > _FEW_VALUES and isinstance(distinct[-1], Real)
