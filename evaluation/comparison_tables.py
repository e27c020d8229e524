"""A comparison as rows of text, Markdown, LaTeX and CSV."""

import csv
import io
import re
from dataclasses import astuple

from reflectgym.evaluation.comparison import Comparison
from reflectgym.evaluation.method_table import interval_cell, markdown_table
from reflectgym.evaluation.seeds import Estimate

_ESTIMATES = ("mean", "iqm", "gain", "difference", "improvement")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}


def rows(comparison: Comparison) -> list[list[str]]:
    """A header and a row for each method. A column that nothing fills is left out."""
    versus = f"Against {comparison.baseline}"
    table = [["Method", "Seeds", "Mean", "IQM", "Over warm start", versus, "P(better)", "Verdict"]]
    for method in comparison.methods:
        cells = [_cell(getattr(method, name), name in ("gain", "difference")) for name in _ESTIMATES]
        verdict = method.verdict if len(comparison.methods) > 1 else ""
        table.append([method.label, str(len(method.runs)), *cells, verdict])
    filled = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*filled, strict=True)]


def as_markdown(comparison: Comparison) -> str:
    return f"{markdown_table(rows(comparison))}\n\n{' '.join(comparison.notes)}\n"


def as_latex(comparison: Comparison) -> str:
    """It needs the package booktabs."""
    header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows(comparison))
    lines = [
        r"\begin{table}\centering\small",
        rf"\begin{{tabular}}{{l{'r' * (len(rows(comparison)[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
        rf"\caption{{{_latex(' '.join(comparison.notes))}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(comparison: Comparison) -> str:
    """Numbers stand in full, each in a cell of its own."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    columns = [name + end for name in _ESTIMATES for end in ("", "_low", "_high")]
    writer.writerow(["method", "metric", "seeds", *columns, "verdict"])
    for method in comparison.methods:
        estimates = (getattr(method, name) for name in _ESTIMATES)
        numbers = [number for one in estimates for number in (astuple(one) if one else ("", "", ""))]
        # A label starts with a name or a setting's key, so no spreadsheet takes it for a formula.
        writer.writerow([method.label, comparison.metric, len(method.runs), *numbers, method.verdict])
    return text.getvalue()


def _cell(estimate: Estimate | None, signed: bool) -> str:
    return interval_cell(estimate.value, [estimate.low, estimate.high], "+" * signed) if estimate else ""


def _latex(text: str) -> str:
    return re.sub(r"[\\~^<>|&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), text)
