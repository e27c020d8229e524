"""Several methods' results on the same tasks as one Markdown table, by level, and the cells of any table."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reflectgym.errors import InputError
from reflectgym.evaluation.protocols import PROTOCOL, first_difference, protocol_keys
from reflectgym.evaluation.scores import MAX_ERROR_SHARE, best_of, has_too_many_errors

# The rows must agree on these besides the examination, since only their methods may differ.
SHARED = (*PROTOCOL, "model", "corpus_fingerprint", "retriever")
LEVELS = {"level": ("easy", "medium", "hard"), "grades": ("1-4", "5-8", "9-12")}


def method_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    protocols = {name: results["protocol"] for name, results in rows.items()}
    for key in dict.fromkeys([*SHARED, *protocol_keys(protocols.values()), "inputs.model"]):
        if found := first_difference(protocols, key):
            raise InputError(f"The rows differ in {key}, so they can't stand in one table: {found}.")
    first = next(iter(rows.values()))
    protocol = first["protocol"]
    metric, attempts = protocol["metric"], protocol["attempts"]
    tag = next((tag for tag in (*LEVELS, *first["by"]) if tag in first["by"]), None)
    groups = first["by"].get(tag, {})
    levels = [level for level in dict.fromkeys([*LEVELS.get(tag or "", ()), *groups]) if level in groups]
    best = [best_of(metric, attempts)] if attempts > 1 else []
    header = ["Method", *(f"{level} ({_tasks(groups[level])})" for level in levels), f"All ({_tasks(first)})"]
    lines = [[*header, *(f"Best of {attempts}†" for _ in best), "Rounds", "n", "Errors"]]
    for name, results in rows.items():
        marks = "*" * bool(results["protocol"].get("saw_labels"))
        cells = [_counted_cell(results["by"].get(tag, {}).get(level), metric) for level in levels]
        cells += [_counted_cell(results, key) for key in (metric, *best)]
        cells.append(f"{results['planning_rounds']['mean']:.1f}")
        if has_too_many_errors(results):
            cells = ["no score"] * len(cells)
        lines.append([name + marks, *cells, str(results["n"]), str(results["errors"])])
    corpus = f", corpus {protocol['corpus']}" if protocol.get("corpus") else ""
    notes = [
        f"{metric} of {protocol['model']} on {protocol['env']}, split {protocol['split']}{corpus}, "
        "at the first attempt. Brackets are 95% intervals over tasks."
    ]
    if any(results["protocol"].get("saw_labels") for results in rows.values()):
        notes.append(
            "\\* It saw labels: the gold answer tells it when to try again. Rounds are of its last trial."
        )
    if best:
        notes.append("† The gold answer picks the best attempt.")
    notes.append("\n".join(f"- {name}: {', '.join(_remarks(results))}." for name, results in rows.items()))
    return "\n\n".join([markdown_table(lines), *notes]) + "\n"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    escapes = str.maketrans({"|": "\\|", "<": "\\<", "\n": " "})
    return "\n".join("| " + " | ".join(cell.translate(escapes) for cell in line) + " |" for line in lines)


def markdown_text(text: str) -> str:
    """Text that Markdown would otherwise take for emphasis, code, a link or mathematics."""
    return re.sub(r"[\\`*\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def _tasks(summary: Mapping[str, Any]) -> int:
    return int(summary["n"] + summary.get("errors", 0))


def _counted_cell(summary: Mapping[str, Any] | None, name: str) -> str:
    """A score that is not over all the tasks in its column's heading says its own n."""
    count = summary["counts"].get(name, 0) if summary else 0
    return score_cell(summary, name) + (f" (n={count})" if summary and count != _tasks(summary) else "")


def _remarks(results: Mapping[str, Any]) -> list[str]:
    """What a row had that others may not, and what may have lowered its score."""
    protocol = results["protocol"]
    training, remarks = protocol.get("training") or {}, [f"{protocol['worked_examples']} worked examples"]
    if count := training.get("trajectories"):
        remarks.append(f"trained on {count} trajectories by {training['teacher']}")
        questions = "grounded questions" if training.get("grounded") else "questions"
        remarks.append(
            f"on {questions} by {training['meta_agent']}" if "meta_agent" in training else "on train tasks"
        )
    counts = {
        "episodes of RL": training.get("rl_episodes"),
        "episodes with no answer": results["n"] - results["stops"].get("answered", 0),
        "cut replies": results["cut_actions"],
        "failed episodes left out": results["errors"],
    }
    return remarks + [f"{what}: {count}" for what, count in counts.items() if count]


def counted(name: str, counts: Sequence[int], errors: Sequence[int] = ()) -> str:
    """A row's label with its n and any errors. Each is given for every column where they differ."""

    def joined(numbers: Sequence[int]) -> str:
        return "/".join(map(str, numbers if len(set(numbers)) > 1 else numbers[:1]))

    return (
        f"{name} ({joined(counts)}, {joined(errors)} failed)" if any(errors) else f"{name} ({joined(counts)})"
    )


def stage_rows(stages: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[list[str]]:
    """A column for each stage: these metrics, the gain, and the counts of scored and of failed episodes."""
    rows = []
    for name in names:
        counts = [
            stage.get("counts", {}).get(name, stage["n"] * (name in stage["metrics"])) for stage in stages
        ]
        label = name if counts == [stage["n"] for stage in stages] else counted(name, counts)
        rows.append([label, *(score_cell(stage, name) for stage in stages)])
    if gains := [stage["gain"] for stage in stages if "gain" in stage]:
        label = counted(
            f"gain in {gains[0]['metric']}", [g["n"] for g in gains], [g["errors"] for g in gains]
        )
        rows.append([label, "", *(interval_cell(gain["mean"], gain["interval"], "+") for gain in gains)])
    return [*rows, *([key, *(str(stage.get(key, 0)) for stage in stages)] for key in ("n", "errors"))]


def error_notes(stages: Sequence[Mapping[str, Any]]) -> list[str]:
    """What must be said beside scores of which too many episodes failed."""
    return [
        f"{stage['errors']} of {_tasks(stage)} episodes failed, which is over {MAX_ERROR_SHARE:.0%}. "
        "The mean of the rest is no score of the tasks. Evaluate the run again."
        for stage in stages
        if has_too_many_errors(stage)
    ]


def score_cell(summary: Mapping[str, Any] | None, name: str) -> str:
    if summary is None or name not in summary["metrics"]:
        return "n/a"
    return interval_cell(summary["metrics"][name], summary["intervals"][name])


def interval_cell(mean: float, interval: list[float], sign: str = "") -> str:
    """The ends are rounded outwards, so that the interval as it is printed covers no less."""
    ends = math.floor(round(interval[0] * 100, 6)) / 100, math.ceil(round(interval[1] * 100, 6)) / 100
    low, high = (f"{end:.2f}".replace("0.", ".") if abs(end) < 1 else f"{end:.2f}" for end in ends)
    return f"{mean:{sign}.3f} [{low},{high}]"
