"""A run's scores with their intervals, for the terminal and for the report."""

from typing import Any

from caps_jax.reports.html import Html, tag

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
}
_MOST_CLASSES = 30


def score_lines(result: dict[str, Any], split: str) -> list[str]:
    """Nothing, for a result without the details."""
    lines = []
    for rows in _tables(result, split):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return lines and [*lines, ""]


def score_tables(result: dict[str, Any], meaning: str) -> list[Html]:
    def table(rows: list[list[str]]) -> Html:
        head = tag("tr", *(tag("th", x) for x in rows[0]))
        body = (
            tag("tr", tag("th", first), *(tag("td", x) for x in rest)) for first, *rest in rows[1:]
        )
        return tag("div", tag("table", head, *body, class_="scores"), class_="wide")

    groups = result.get("test_groups")
    units = f"the {groups:,} groups" if groups else "the images, which it takes for independent"
    text = (
        f"On {result['test_examples']:,} test images. In brackets are 95% intervals, from a "
        f"bootstrap of {units}. They do not cover the luck of the seed. {meaning}"
    )
    return [*map(table, _tables(result, "test")), tag("p", text, class_="faint")]


def _tables(result: dict[str, Any], split: str) -> list[list[list[str]]]:
    """The whole split's, and the classes'. Of many, those with the worst recall or Dice show."""
    if not (ends := result.get(f"{split}_intervals")):
        return []
    baseline, classes = result[f"{split}_baseline"], result[f"{split}_classes"]
    whole = [
        [split.capitalize(), *(_TITLES[x] for x in ends)],
        ["This model", *(_cell(x, result[f"{split}_{x}"], ends[x]) for x in ends)],
        [f"Always {baseline['answer'] or 'nothing'}", *(_cell(x, baseline[x]) for x in ends)],
    ]
    kinds = [*next(iter(classes.values()))["intervals"]]
    merit = "recall" if "recall" in kinds else kinds[0]
    worst = {*sorted(classes, key=lambda x: classes[x][merit] or 0)[:_MOST_CLASSES]}
    title = "Class" if len(worst) == len(classes) else f"The {len(worst)} worst classes"
    each = [
        [name, f"{x['examples']:,}", *(_cell(k, x[k], x["intervals"][k]) for k in kinds)]
        for name, x in classes.items()
        if name in worst
    ]
    return [whole, [[title, "Images", *(_TITLES[x] for x in kinds)], *each]]


def _cell(name: str, value: float | None, ends: list[float | None] | None = None) -> str:
    if value is None:
        return "-"
    scale, style, unit = (1, ".3f", "") if name in ("auroc", "dice", "iou") else (100, ".1f", "%")
    known = [f"{scale * x:{style}}" for x in ends or () if x is not None]
    return f"{scale * value:{style}}{unit}" + f" ({'-'.join(known)})" * bool(known)
