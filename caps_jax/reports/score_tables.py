"""Formats a run's scores and their intervals, for the terminal and for the report."""

from typing import Any

from caps_jax.reports.html import Html, table_row, tag
from caps_jax.support.console import aligned

_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "auroc": "AUROC",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "dice": "Dice",
    "iou": "IoU",
    "pooled_dice": "Pooled Dice",
    "pooled_iou": "Pooled IoU",
    "miou": "mIoU",
}
_MAX_CLASSES = 30


def score_lines(result: dict[str, Any], split: str) -> list[str]:
    """Returns the tables as lines of text, or no lines if the result has no intervals."""
    lines = [line for rows in _tables(result, split) for line in ("", *aligned(rows))]
    return [*lines, ""] if lines else []


def score_tables(result: dict[str, Any], meaning: str) -> list[Html]:
    """Returns the test split's tables and a caption, which ends with `meaning`."""

    def table(rows: list[list[str]]) -> Html:
        body = (table_row([first], rest) for first, *rest in rows[1:])
        return tag("div", tag("table", table_row(rows[0]), *body, class_="scores"), class_="wide")

    groups = result.get("test_groups")
    units = f"the {groups:,} groups" if groups else "the images, which it takes for independent"
    text = (
        f"On {result['test_examples']:,} test images. In brackets are 95% intervals, from a "
        f"bootstrap of {units}. They do not cover the luck of the seed. {meaning}"
    )
    return [*map(table, _tables(result, "test")), tag("p", text, class_="faint")]


def _tables(result: dict[str, Any], split: str) -> list[list[list[str]]]:
    """Returns the overall table and the per-class one, which has at most the worst 30 classes."""
    if not (bounds := result.get(f"{split}_intervals")):
        return []
    baseline, classes = result[f"{split}_baseline"], result[f"{split}_classes"]
    overall = [
        [split.capitalize(), *(_TITLES[x] for x in bounds)],
        ["This model", *(_cell(x, result[f"{split}_{x}"], bounds[x]) for x in bounds)],
        [f"Always {baseline['answer'] or 'nothing'}", *(_cell(x, baseline[x]) for x in bounds)],
    ]
    metrics = [*next(iter(classes.values()))["intervals"]]
    sort_key = "recall" if "recall" in metrics else metrics[0]
    worst = {*sorted(classes, key=lambda x: classes[x][sort_key] or 0)[:_MAX_CLASSES]}
    title = "Class" if len(worst) == len(classes) else f"The {len(worst)} worst classes"
    per_class = [
        [name, f"{x['examples']:,}", *(_cell(k, x[k], x["intervals"][k]) for k in metrics)]
        for name, x in classes.items()
        if name in worst
    ]
    return [overall, [[title, "Images", *(_TITLES[x] for x in metrics)], *per_class]]


def _cell(name: str, value: float | None, bounds: list[float | None] | None = None) -> str:
    if value is None:
        return "-"
    scale, style, unit = (
        (1, ".3f", "") if name.endswith(("auroc", "dice", "iou")) else (100, ".1f", "%")
    )
    text = f"{scale * value:{style}}{unit}"
    interval = "-".join(f"{scale * x:{style}}" for x in bounds or () if x is not None)
    return f"{text} ({interval})" if interval else text
