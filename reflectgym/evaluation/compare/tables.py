"""A comparison as rows of text, Markdown, LaTeX and CSV."""

import csv
import io
import re
from dataclasses import astuple

from reflectgym.evaluation.compare.comparison import Comparison
from reflectgym.evaluation.compare.method_table import interval_cell, markdown_table, markdown_text
from reflectgym.evaluation.compare.seeds import Estimate

_ESTIMATES = ("mean", "iqm", "gain", "difference", "improvement")
_COUNTS = ("tasks", "n", "errors", "baseline", "runs_left_out")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX |= {'"': r"\texttt{\char34}", "`": r"\`{}", "\n": " ", "\r": " "}
_FORMULA_STARTS = ("=", "+", "-", "@")


def rows(comparison: Comparison) -> list[list[str]]:
    """A header and a row for each method. A column that nothing fills is left out."""
    versus = f"Against {comparison.baseline}"
    table = [["Method", "Seeds", "Mean", "IQM", "Over warm start", versus, "P(better)", "Verdict"]]
    table[0] += ["n", "Errors"]
    for method in comparison.methods:
        cells = [_cell(getattr(method, name), name in ("gain", "difference")) for name in _ESTIMATES]
        verdict = method.verdict if len(comparison.methods) > 1 else ""
        table.append(
            [method.label, str(len(method.runs)), *cells, verdict, str(method.n), str(method.errors)]
        )
    filled = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*filled, strict=True)]


def as_markdown(comparison: Comparison) -> str:
    header, *body = rows(comparison)
    table = [list(map(markdown_text, header)), *([markdown_text(label), *cells] for label, *cells in body)]
    notes = markdown_text(" ".join(comparison.notes)).replace("<", r"\<")
    return f"{markdown_table(table)}\n\n{notes}\n"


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
    writer.writerow(["method", "metric", "seeds", *columns, "verdict", *_COUNTS])
    for method in comparison.methods:
        estimates = (getattr(method, name) for name in _ESTIMATES)
        numbers = [number for one in estimates for number in (astuple(one) if one else ("", "", ""))]
        label, metric, baseline, left_out = map(
            _spreadsheet_text,
            (method.label, comparison.metric, comparison.baseline, "; ".join(comparison.left_out)),
        )
        counts = [comparison.tasks, method.n, method.errors, baseline, left_out]
        writer.writerow([label, metric, len(method.runs), *numbers, method.verdict, *counts])
    return text.getvalue()


def _cell(estimate: Estimate | None, signed: bool) -> str:
    return interval_cell(estimate.value, [estimate.low, estimate.high], "+" * signed) if estimate else ""


def _spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking the text for a formula."""
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def _latex(text: str) -> str:
    escaped = re.sub(r'[\\~^<>|&%$#_{}"`\n\r]', lambda found: _LATEX.get(found[0], "\\" + found[0]), text)
    # The end of the row before would take a leading [ or * for its own, and two hyphens would be a dash.
    return re.sub(r"^(?=\s*[\[*])|(?<=-)(?=-)", "{}", escaped)
