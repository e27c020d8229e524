"""Several methods' results on the same tasks as one Markdown table, by level."""

from collections.abc import Mapping, Sequence
from typing import Any

from reflectgym.errors import InputError
from reflectgym.evaluation.scores import best_of

# Rows are comparable only if they agree on these.
SHARED = (
    "env",
    "data_fingerprint",
    "corpus_fingerprint",
    "retriever",
    "max_steps",
    "result_chars",
    "hits",
    "faults",
    "model",
    "decoding",
    "attempts",
)
LEVELS = {"level": ("easy", "medium", "hard"), "grades": ("1-4", "5-8", "9-12")}


def method_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    (first_name, first), *_ = rows.items()
    protocol = first["protocol"]
    for name, results in rows.items():
        if key := next((key for key in SHARED if results["protocol"].get(key) != protocol.get(key)), None):
            raise InputError(f"{name} and {first_name} differ in {key}, so they can't stand in one table.")
    metric, attempts = protocol["metric"], protocol["attempts"]
    tag = next((tag for tag in (*LEVELS, *first["by"]) if tag in first["by"]), None)
    groups = first["by"].get(tag, {})
    levels = [level for level in dict.fromkeys([*LEVELS.get(tag or "", ()), *groups]) if level in groups]
    best = [best_of(metric, attempts)] if attempts > 1 else []
    header = ["Method", *(f"{level} ({groups[level]['n']})" for level in levels), f"All ({first['n']})"]
    lines = [[*header, *(f"Best of {attempts}†" for _ in best), "Rounds"]]
    for name, results in rows.items():
        marks = "*" * bool(results["protocol"].get("saw_labels"))
        cells = [score_cell(results["by"].get(tag, {}).get(level), metric) for level in levels]
        cells += [score_cell(results, key) for key in (metric, *best)]
        lines.append([name + marks, *cells, f"{results['planning_rounds']['mean']:.1f}"])
    corpus = f", corpus {protocol['corpus']}" if protocol.get("corpus") else ""
    notes = [
        f"{metric} of {protocol['model']} on {protocol['env']}, split {protocol['split']}{corpus}, "
        "at the first attempt. Brackets are 95% bootstrap intervals over tasks."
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


def score_cell(summary: Mapping[str, Any] | None, name: str) -> str:
    if summary is None or name not in summary["metrics"]:
        return "n/a"
    return interval_cell(summary["metrics"][name], summary["intervals"][name])


def interval_cell(mean: float, interval: list[float], sign: str = "") -> str:
    low, high = (
        f"{bound:.2f}".replace("0.", ".") if abs(bound) < 1 else f"{bound:.2f}" for bound in interval
    )
    return f"{mean:{sign}.3f} [{low},{high}]"
