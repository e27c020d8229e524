"""The table of a paper on search agents: each method's score on each set, and their unweighted average."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reflectgym.envs.qa.sets import heading
from reflectgym.evaluation import seeds
from reflectgym.evaluation.compare.formats import aligned, latex_text, spreadsheet_text
from reflectgym.evaluation.report.cells import markdown_table, markdown_text
from reflectgym.evaluation.seeds import Estimate

_METRICS = {"em": "Exact match", "f1": "F1"}


@dataclass(frozen=True)
class SetScores:
    """One method's row."""

    label: str
    seeds: int
    sets: dict[str, Estimate]
    average: Estimate
    scored: dict[str, int]
    """How many episodes of each set have a score, over all seeds."""


@dataclass(frozen=True)
class SetTable:
    """Methods by sets. Its text forms are in percent, as papers give them, and its CSV is from 0 to 1."""

    metric: str
    tasks: dict[str, int]
    """How many tasks of each set every run played."""
    methods: list[SetScores]
    notes: list[str]

    def as_text(self, width: int = 1000) -> str:
        """The table in aligned columns, and then its notes."""
        return "\n".join([*aligned(self._rows(), width), self.notes[0]])

    def as_markdown(self) -> str:
        """The table and its notes, as in `sets.md`."""
        header, *body = self._rows()
        rows = [list(map(markdown_text, header)), *([markdown_text(name), *cells] for name, *cells in body)]
        notes = markdown_text(" ".join(self.notes)).replace("<", r"\<")
        return f"{markdown_table(rows)}\n\n{notes}\n"

    def as_latex(self) -> str:
        """The table with its notes as the caption. It needs the LaTeX package booktabs."""
        header, counts, *body = (list(map(latex_text, row)) for row in self._rows())
        rows = [_latex_row(header), _latex_row(counts, small=True), r"\midrule"]
        rows += [_latex_row(row, small=bool(index % 2)) for index, row in enumerate(body)]
        lines = [
            r"\begin{table*}\centering\small\setlength{\tabcolsep}{3pt}",
            rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}",
            *(r"\toprule", *rows, r"\bottomrule", r"\end{tabular}"),
            rf"\caption{{{latex_text(' '.join(self.notes))}}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"

    def as_csv(self) -> str:
        """A line for each method and set, unrounded. The average's has no set."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(["method", "metric", "seeds", "set", "mean", "low", "high", "tasks", "n"])
        for method in self.methods:
            start = [spreadsheet_text(method.label), spreadsheet_text(self.metric), method.seeds]
            for name, score in method.sets.items():
                counts = [self.tasks[name], method.scored[name]]
                writer.writerow([*start, spreadsheet_text(name), *astuple(score), *counts])
            totals = [sum(self.tasks.values()), sum(method.scored.values())]
            writer.writerow([*start, "", *astuple(method.average), *totals])
        return text.getvalue()

    def _rows(self) -> list[list[str]]:
        """The headings and the sets' sizes, and then for each method its scores above their intervals."""
        rows = [["Method", *map(heading, self.tasks), "Avg."]]
        rows.append(["Questions", *(f"{count:,}" for count in self.tasks.values()), ""])
        for method in self.methods:
            scores = [*method.sets.values(), method.average]
            rows.append([method.label, *(f"{100 * score.value:.1f}" for score in scores)])
            rows.append([f"{method.seeds} seed{'s' * (method.seeds > 1)}", *map(_interval, scores)])
        return rows


def set_table(
    metric: str,
    scores: Mapping[str, Mapping[str, np.ndarray]],
    protocol: Mapping[str, Any],
    cautions: Sequence[str],
) -> SetTable:
    """Make the table from each method's seeds-by-tasks array of each set. NaN is no score."""
    methods = [
        SetScores(
            label,
            len(next(iter(sets.values()))),
            {name: seeds.estimate(seeds.mean, array) for name, array in sets.items()},
            seeds.average_over_sets(list(sets.values())),
            {name: int((~np.isnan(array)).sum()) for name, array in sets.items()},
        )
        for label, sets in scores.items()
    ]
    tasks = {name: array.shape[1] for name, array in next(iter(scores.values())).items()}
    played, whole = sum(tasks.values()), protocol.get("tasks_in_split", 0)
    sample = f" on a sample of {played:,} of {whole:,} questions" if played < whole else ""
    summary = (
        f"{_METRICS.get(metric, metric)} in percent{sample}, split {protocol['split']}{_corpus(protocol)}. "
        f"Avg. is the unweighted mean of the {len(tasks)} sets. Brackets are 95% intervals."
    )
    gaps = [
        f"{method.label} has no score in {lost} episodes of {heading(name)}."
        for method in methods
        for name, count in tasks.items()
        if (lost := count * method.seeds - method.scored[name])
    ]
    return SetTable(metric, tasks, methods, [summary, *gaps, *cautions])


def _corpus(protocol: Mapping[str, Any]) -> str:
    if count := protocol.get("corpus_passages"):
        return f", searching {Path(protocol['corpus']).name} ({count:,} passages)"
    return ", searching a retrieval server" if protocol.get("corpus") == "served" else ""


def _interval(score: Estimate) -> str:
    """The ends are rounded outwards, so that the printed interval covers no less."""
    low, high = math.floor(round(1000 * score.low, 6)), math.ceil(round(1000 * score.high, 6))
    return f"[{low / 10:.1f},{high / 10:.1f}]"


def _latex_row(cells: Sequence[str], small: bool = False) -> str:
    return " & ".join(rf"{{\scriptsize {cell}}}" if small and cell else cell for cell in cells) + r" \\"
