"""The short table that ends a run."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from reflectgym.evaluation.method_table import interval_cell, score_cell
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.evaluation.stages import STAGES

# These are in results.json, and would crowd the table.
_DETAIL = ("tool_call_rate", "wasted_call_rate", "repeated_call_rate")
MAX_GROUPS = 12


def print_results(results: Mapping[str, Any], folder: RunFolder) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    protocol = results["protocol"]
    stages = results.get("stages") or {protocol.get("policy", "score"): results}
    table = Table(
        "",
        *(STAGES[stage][1] if stage in STAGES else stage for stage in stages),
        box=box.SIMPLE_HEAD,
        padding=0,
    )
    for name in results["metrics"]:
        if name not in _DETAIL and not (name == "success" and protocol["metric"] == "f1"):
            count = results["counts"].get(name, results["n"])
            table.add_row(
                name if count == results["n"] else f"{name} ({count})",
                *(score_cell(stage, name) for stage in stages.values()),
            )
    if "planning_rounds" in results:
        table.add_row(
            "planning rounds", *(f"{one['planning_rounds']['mean']:.2f}" for one in stages.values())
        )
    if gains := [stage["gain"] for stage in stages.values() if "gain" in stage]:
        table.add_row(
            f"gain in {gains[0]['metric']}",
            "",
            *(interval_cell(g["mean"], g["interval"], "+") for g in gains),
        )
    for tag, groups in results.get("by", {}).items():
        for value, group in groups.items() if 1 < len(groups) <= MAX_GROUPS else ():
            parts = (stage["by"][tag].get(value) for stage in stages.values())
            label = f"{protocol['metric']}, {tag} {value} ({group['n']})"
            table.add_row(label, *(score_cell(part, protocol["metric"]) for part in parts))
    console.print(table)
    lines = [_scope(results), f"Results: {folder.path / 'results.json'}, and report.html beside it"]
    if idle := [name for name, part in results.get("rewards", {}).items() if part is None]:
        lines.insert(1, f"These rewards don't apply here: {', '.join(idle)}.")
    console.print("\n".join(lines), soft_wrap=True)


def _scope(results: Mapping[str, Any]) -> str:
    protocol = results["protocol"]
    total = protocol.get("tasks_in_split", results["n"])
    parts = [f"{results['n']} of {total} tasks, split {protocol['split']}"]
    if "corpus" in protocol and protocol.get("corpus_passages"):
        parts.append(f"corpus {protocol['corpus']} ({protocol['corpus_passages']:,} passages)")
    elif protocol.get("corpus"):
        parts.append(f"corpus {protocol['corpus']}")
    if retriever := protocol.get("tool_retriever") or (protocol.get("task") and protocol["retriever"]):
        parts.append(" ".join(filter(None, ["retriever", retriever.get("name"), retriever.get("model")])))
    if protocol.get("candidates") == "oracle":
        parts.append("gold tools were among the candidates")
    if protocol.get("saw_labels"):
        parts.append("it saw labels: the gold answer told it when to try again")
    if protocol.get("attempts", 1) > 1:
        parts.append(
            "pass@k and best_of pick an attempt by the gold answer; other rows are the first attempt's"
        )
    if results.get("errors"):
        parts.append(f"{results['errors']} failed episodes left out")
    return "; ".join(parts) + ". Brackets are 95% bootstrap intervals."
