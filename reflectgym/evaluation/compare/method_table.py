"""Several methods' results on the same tasks as one Markdown table, by level."""

from collections.abc import Mapping
from typing import Any

from reflectgym.errors import InputError
from reflectgym.evaluation.protocols import first_difference, protocol_keys
from reflectgym.evaluation.report.cells import markdown_table, review_cells, score_cell
from reflectgym.evaluation.scores import best_of, has_too_many_errors, task_count
from reflectgym.storage.results import Results, Summary

LEVELS = {"level": ("easy", "medium", "hard"), "grades": ("1-4", "5-8", "9-12")}


def method_table(rows: Mapping[str, Results]) -> str:
    """The Markdown table of one model's results under several methods, by each method's name."""
    protocols = {name: results["protocol"] for name, results in rows.items()}
    for key in protocol_keys(protocols.values(), for_one_model=True):
        if found := first_difference(protocols, key):
            raise InputError(f"The rows differ in {key}, so they can't stand in one table: {found}.")
    first = next(iter(rows.values()))
    protocol = first["protocol"]
    metric, attempts = protocol["metric"], protocol["attempts"]
    tag = next((tag for tag in (*LEVELS, *first["by"]) if tag in first["by"]), "")
    groups = first["by"].get(tag, {})
    levels = [level for level in dict.fromkeys([*LEVELS.get(tag, ()), *groups]) if level in groups]
    best = [best_of(metric, attempts)] if attempts > 1 else []
    header = [
        "Method",
        *(f"{level} ({task_count(groups[level])})" for level in levels),
        f"All ({task_count(first)})",
    ]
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


def _counted_cell(summary: Summary | None, name: str) -> str:
    """A score that is not over all the tasks in its column's heading says its own n."""
    count = summary["counts"].get(name, 0) if summary else 0
    return score_cell(summary, name) + (f" (n={count})" if summary and count != task_count(summary) else "")


def _remarks(results: Results) -> list[str]:
    """What a row had that others may not, and what may have lowered its score."""
    protocol = results["protocol"]
    training: Mapping[str, Any] = protocol.get("training") or {}
    remarks = [f"{protocol['worked_examples']} worked examples"]
    if count := training.get("trajectories"):
        remarks.append(f"trained on {count} trajectories by {training['teacher']}")
        questions = "grounded questions" if training.get("grounded") else "questions"
        remarks.append(
            f"on {questions} by {training['meta_agent']}" if "meta_agent" in training else "on train tasks"
        )
    if "review" in results:
        caught, spoiled, gain = review_cells(results["review"])
        remarks.append(f"its review caught {caught} wrong answers, spoiled {spoiled} right, and added {gain}")
    counts = {
        "episodes of supervised correction": training.get("correction_episodes"),
        "episodes of RL": training.get("rl_episodes"),
        "episodes with no answer": results["n"] - results["stops"].get("answered", 0),
        "cut replies": results["cut_actions"],
        "failed episodes left out": results["errors"],
    }
    return remarks + [f"{what}: {count}" for what, count in counts.items() if count]
