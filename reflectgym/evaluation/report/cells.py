"""Scores as the cells and rows of a table, for the terminal, Markdown and HTML."""

import math
import re
from collections.abc import Sequence

from reflectgym.envs.qa.sets import SET
from reflectgym.evaluation.scores import MAX_ERROR_SHARE, has_too_many_errors, task_count
from reflectgym.evaluation.verdicts import VERDICT_ACCURACY
from reflectgym.storage.results import Review, Summary

POOLED = "The average weighs each set alike. A score with no set's name pools the tasks of all sets."


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, whose first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    escapes = str.maketrans({"|": "\\|", "<": "\\<", "\n": " "})
    return "\n".join("| " + " | ".join(cell.translate(escapes) for cell in line) + " |" for line in lines)


def markdown_text(text: str) -> str:
    """Escape what Markdown would take for emphasis, code, a link or mathematics."""
    return re.sub(r"[\\`*\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def counted(name: str, counts: Sequence[int], errors: Sequence[int] = ()) -> str:
    """A row's label with its n and any errors. Each is given for every column where they differ."""

    def joined(numbers: Sequence[int]) -> str:
        return "/".join(map(str, numbers if len(set(numbers)) > 1 else numbers[:1]))

    return (
        f"{name} ({joined(counts)}, {joined(errors)} failed)" if any(errors) else f"{name} ({joined(counts)})"
    )


def stage_rows(stages: Sequence[Summary], names: Sequence[str]) -> list[list[str]]:
    """A column for each stage: these metrics, the gain, and the counts of scored and of failed episodes."""
    rows = []
    for name in names:
        counts = [
            stage.get("counts", {}).get(name, stage["n"] * (name in stage["metrics"])) for stage in stages
        ]
        label = name if counts == [stage["n"] for stage in stages] else counted(name, counts)
        rows.append([label, *(score_cell(stage, name) for stage in stages)])
        if name == VERDICT_ACCURACY:
            chances = (stage.get("verdict_chance") for stage in stages)
            rows.append(["verdicts by chance", *(f"{one:.3f}" if one else "n/a" for one in chances)])
    rows += _review_rows([stage.get("review") for stage in stages])
    if gains := [stage["gain"] for stage in stages if "gain" in stage]:
        label = counted(
            f"gain in {gains[0]['metric']}", [g["n"] for g in gains], [g["errors"] for g in gains]
        )
        rows.append([label, "", *(interval_cell(gain["mean"], gain["interval"], "+") for gain in gains)])
    rows.append(["n", *(str(stage["n"]) for stage in stages)])
    return [*rows, ["errors", *(str(stage.get("errors", 0)) for stage in stages)]]


def _review_rows(reviews: Sequence[Review | None]) -> list[list[str]]:
    labels = ("wrong answers caught", "right answers spoiled", "gain by the review")
    cells = [review_cells(review) if review else ["n/a"] * len(labels) for review in reviews]
    return [list(row) for row in zip(labels, *cells, strict=True)] if any(reviews) else []


def review_cells(review: Review) -> list[str]:
    """The wrong answers that were caught, the right ones that were spoiled, and the gain."""
    return [
        f"{review['caught']} of {review['wrong']}",
        f"{review['spoiled']} of {review['right']}",
        interval_cell(review["gain"]["mean"], review["gain"]["interval"], "+"),
    ]


def set_rows(stages: Sequence[Summary], metric: str) -> list[list[str]]:
    """Where the tasks are of several sets, a row for each and one for their average."""
    if not all("average" in stage for stage in stages):
        return []
    rows, names = [], stages[0]["average"]["sets"]
    for name in names:
        parts = [stage["by"][SET][name] for stage in stages]
        label = counted(f"{metric}, {name}", [part["n"] for part in parts], [p["errors"] for p in parts])
        rows.append([label, *(score_cell(part, metric) for part in parts)])
    averages = (stage["average"] for stage in stages)
    cells = (interval_cell(one["metrics"][metric], one["intervals"][metric]) for one in averages)
    return [*rows, [f"{metric}, average of {len(names)} sets", *cells]]


def error_notes(stages: Sequence[Summary]) -> list[str]:
    """What must be said beside scores of which too many episodes failed."""
    return [
        f"{stage['errors']} of {task_count(stage)} episodes failed, which is over {MAX_ERROR_SHARE:.0%}. "
        "The mean of the rest is no score of the tasks. Evaluate the run again."
        for stage in stages
        if has_too_many_errors(stage)
    ]


def score_cell(summary: Summary | None, name: str) -> str:
    """A metric's mean and interval, or `n/a`."""
    if summary is None or name not in summary["metrics"]:
        return "n/a"
    return interval_cell(summary["metrics"][name], summary["intervals"][name])


def interval_cell(mean: float, interval: list[float], sign: str = "") -> str:
    """A mean and its interval. The ends are rounded outwards, so that the printed interval covers no less."""
    ends = math.floor(round(interval[0] * 100, 6)) / 100, math.ceil(round(interval[1] * 100, 6)) / 100
    low, high = (f"{end:.2f}".replace("0.", ".") if abs(end) < 1 else f"{end:.2f}" for end in ends)
    return f"{mean:{sign}.3f} [{low},{high}]"
