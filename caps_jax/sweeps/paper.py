"""Writes a sweep's result as a table for a paper, in Markdown and in LaTeX."""

import re
from pathlib import Path

from caps_jax.support.console import printable
from caps_jax.support.writing import write_text
from caps_jax.sweeps.comparison import Comparison, Row
from caps_jax.sweeps.space import shown

_MINUS, _PLUS_MINUS, _NONE = "\N{MINUS SIGN}", "\N{PLUS-MINUS SIGN}", "\N{EN DASH}"
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the end of a row, it would start an optional argument.
    "*": "{*}",
    _MINUS: "$-$",
    _PLUS_MINUS: r"$\pm$",
    _NONE: "--",
}


def write_tables(folder: Path, comparison: Comparison) -> None:
    """Writes table.md and table.tex."""
    rows = [_header(comparison), *(_cells(comparison, row) for row in comparison.rows)]
    flags, caption = len(comparison.flag_names), _caption(comparison)
    write_text(folder / "table.md", _as_markdown(rows, flags, caption))
    write_text(folder / "table.tex", _as_latex(rows, flags, caption))


def _header(comparison: Comparison) -> list[str]:
    names = [name.replace("_", " ").capitalize() for name in comparison.flag_names]
    kind, colon, of_class = comparison.monitor.name.partition(":")
    score = f"{comparison.split.capitalize()} {kind.replace('_', ' ')}{colon}{of_class}"
    score += " (%)" if comparison.monitor.is_fraction else ""
    return [*names, score, "Difference (95% interval)", "Parameters", "Step (ms)"]


def _cells(comparison: Comparison, row: Row) -> list[str]:
    def number(value: float, sign: str = "") -> str:
        text = comparison.monitor.difference_in_words(abs(value))
        if float(text) == 0:  # What rounds to 0 has no sign.
            return text
        return (_MINUS if value < 0 else sign) + text

    rank, score, difference = row.rank, _NONE, _NONE
    if row.mean is not None:
        score = number(row.mean)
        score += "" if row.spread is None else f" {_PLUS_MINUS} {number(row.spread)}"
        if len(row.scores) < len(rank.outcomes):
            score += f" ({len(row.scores)} of {len(rank.outcomes)} runs)"
    if row.difference is not None and row is not comparison.rows[0]:
        difference = number(row.difference, "+")
        if row.interval:
            low, high = row.interval
            difference += f" ({number(low, '+')}, {number(high, '+')})"
    flags = [shown(rank.settings.get(name, _NONE)) for name in comparison.flag_names]
    parameters = f"{rank.parameters:,}" if rank.parameters else _NONE
    milliseconds = 1e3 * (rank.step_seconds or 0)
    decimals = 1 if milliseconds >= 10 else 2
    step = f"{milliseconds:,.{decimals}f}" if milliseconds else _NONE
    return [*flags, score, difference, parameters, step]


def _caption(comparison: Comparison) -> str:
    count = max(len(row.differences) for row in comparison.rows)
    units = f"{count} {'new ' if comparison.split == 'test' else ''}{comparison.unit}"
    sentences = [f"Mean and standard deviation over {units}{'s' if count != 1 else ''}."]
    sizes = {run.scores.get("test_examples") for run in comparison.outcomes} - {None}
    if comparison.split == "test" and len(sizes) == 1:
        sentences.append(f"Each run is tested on {sizes.pop():,} examples.")
    if comparison.method:
        sentences.append("Each method is at the setting that was best for it in validation.")
    if comparison.split == "validation" and len(comparison.rows) > 1:
        sentences.append("These scores also chose the settings, so the best are too high.")
    if any(row.interval for row in comparison.rows[1:]):
        sentences.append("Differences are from the first row.")
        sentences.append(f"Intervals cover the {comparison.unit}s and the scored examples.")
        if comparison.comparisons > 1:
            sentences.append(f"They are widened for {comparison.comparisons:,} comparisons.")
    return " ".join(sentences)


def _as_markdown(rows: list[list[str]], flags: int, caption: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_<>\[\]|$~&])", r"\\\1", _one_line(text))

    header, *body = ([escaped(cell) for cell in row] for row in rows)
    rule = ["---" if column < flags else "--:" for column in range(len(header))]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([*lines, "", caption, ""])


def _as_latex(rows: list[list[str]], flags: int, caption: str) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in _one_line(text))

    def heading(text: str, alignment: str) -> str:
        """A heading takes two lines, so that the table fits a page."""
        lines = re.split(r" (?=\()" if " (" in text else " ", text, maxsplit=1)
        stacked = r"\\".join(rf"\strut {escaped(line)}" for line in lines)
        return rf"\shortstack[{alignment}]{{{stacked}}}"

    alignments = "l" * flags + "r" * (len(rows[0]) - flags)
    header = " & ".join(map(heading, rows[0], alignments)) + r" \\"
    body = [" & ".join(map(escaped, row)) + r" \\" for row in rows[1:]]
    lines = [
        r"% This needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escaped(caption)}}}\smallskip",
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
