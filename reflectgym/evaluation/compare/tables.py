"""The outcome of a comparison, and its table as text, Markdown, LaTeX and CSV."""

import csv
import io
from dataclasses import astuple, dataclass

from reflectgym.evaluation.compare.formats import aligned, latex_text, spreadsheet_text
from reflectgym.evaluation.compare.groups import ComparedRun
from reflectgym.evaluation.compare.set_table import SetTable
from reflectgym.evaluation.report.cells import interval_cell, markdown_table, markdown_text
from reflectgym.evaluation.seeds import Estimate

_ESTIMATES = ("mean", "iqm", "gain", "difference", "improvement")
_COUNTS = ("tasks", "n", "errors", "baseline", "runs_left_out", "correction")


@dataclass(frozen=True)
class Method:
    """One row of a comparison: the runs that differ in their seed alone."""

    label: str
    """Its `name`, or else the settings that set it apart."""
    runs: list[ComparedRun]
    """Its runs, in the order of their seeds."""
    mean: Estimate
    """The mean over seeds and tasks."""
    iqm: Estimate
    """The interquartile mean of the runs' scores."""
    gain: Estimate | None
    """RL's own gain, over the stage just before it, where every run has that stage's scores."""
    difference: Estimate | None
    """Its mean less the baseline's. The baseline has None."""
    improvement: Estimate | None
    """The probability that one of its runs beats one of the baseline's."""
    verdict: str
    """`better`, `worse`, `can't tell`, `too few seeds` or `baseline`."""
    n: int
    """How many episodes have the metric, over all its seeds."""
    errors: int
    """How many episodes failed."""
    corrected: bool
    """Whether its runs had on-policy correction, which is supervised."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """Methods ranked by a metric. It prints as a table with its notes, and renders in a notebook."""

    metric: str
    """The metric that ranks the methods."""
    baseline: str
    """The label of the method that the others are set against."""
    methods: list[Method]
    """The methods, with the best first."""
    notes: list[str]
    """What a reader of the table must know, such as that there are too few seeds."""
    tasks: int
    """How many tasks every run played."""
    left_out: list[str]
    """Each run that has no score, with the reason."""
    sets: SetTable | None = None
    """Where the tasks are of several sets, each method's score on each, and their unweighted average."""

    def rows(self) -> list[list[str]]:
        """A header and a row for each method. A column that nothing fills is left out."""
        versus = f"Against {self.baseline}"
        table = [["Method", "Seeds", "Mean", "IQM", "Gain of RL", versus, "P(better)", "Verdict"]]
        table[0] += ["Correction", "n", "Errors"]
        any_corrected = any(method.corrected for method in self.methods)
        for method in self.methods:
            cells = [_cell(getattr(method, name), name in ("gain", "difference")) for name in _ESTIMATES]
            verdict = method.verdict if len(self.methods) > 1 else ""
            corrected = ("yes" if method.corrected else "no") if any_corrected else ""
            counts = [str(method.n), str(method.errors)]
            table.append([method.label, str(len(method.runs)), *cells, verdict, corrected, *counts])
        filled = [column for column in zip(*table, strict=True) if any(column[1:])]
        return [list(row) for row in zip(*filled, strict=True)]

    def as_text(self, width: int = 1000) -> str:
        """The table in aligned columns, and then its notes.

        Args:
            width: The most characters in a line of the table. Cells are folded to fit.
        """
        parts = [*aligned(self.rows(), width), *self.notes]
        return "\n".join([*parts, self.sets.as_text(width)] if self.sets else parts)

    def as_markdown(self) -> str:
        """The table and its notes, as in `comparison.md`."""
        header, *body = self.rows()
        table = [
            list(map(markdown_text, header)),
            *([markdown_text(label), *cells] for label, *cells in body),
        ]
        notes = markdown_text(" ".join(self.notes)).replace("<", r"\<")
        return f"{markdown_table(table)}\n\n{notes}\n"

    def as_latex(self) -> str:
        """The table with its notes as the caption. It needs the LaTeX package booktabs."""
        rows = self.rows()
        header, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in rows)
        lines = [
            r"\begin{table}\centering\small",
            rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
            rf"\caption{{{latex_text(' '.join(self.notes))}}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def as_csv(self) -> str:
        """The table with each number unrounded, in a cell of its own."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        columns = [name + end for name in _ESTIMATES for end in ("", "_low", "_high")]
        writer.writerow(["method", "metric", "seeds", *columns, "verdict", *_COUNTS])
        for method in self.methods:
            estimates = (getattr(method, name) for name in _ESTIMATES)
            numbers = [number for one in estimates for number in (astuple(one) if one else ("", "", ""))]
            label, metric, baseline, left_out = map(
                spreadsheet_text, (method.label, self.metric, self.baseline, "; ".join(self.left_out))
            )
            counts = [self.tasks, method.n, method.errors, baseline, left_out, method.corrected]
            writer.writerow([label, metric, len(method.runs), *numbers, method.verdict, *counts])
        return text.getvalue()

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_markdown_(self) -> str:
        return self.as_markdown() + (f"\n{self.sets.as_markdown()}" if self.sets else "")


def _cell(estimate: Estimate | None, signed: bool) -> str:
    return interval_cell(estimate.value, [estimate.low, estimate.high], "+" * signed) if estimate else ""
