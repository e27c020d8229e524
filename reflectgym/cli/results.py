"""The short table that ends a run."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from reflectgym.envs.qa.sets import SET
from reflectgym.evaluation.report.cells import POOLED, counted, error_notes, score_cell, set_rows, stage_rows
from reflectgym.evaluation.stages import STAGES, was_corrected
from reflectgym.evaluation.stored import current_results
from reflectgym.storage.results import Results, Summary
from reflectgym.storage.run_folder import RunFolder

# These are in results.json, and would crowd the table.
_DETAIL = ("tool_call_rate", "wasted_call_rate", "repeated_call_rate")
MAX_GROUPS = 12


def print_results(results: Results, folder: RunFolder) -> None:
    """Print a run's scores for each stage and each tag, and what they were measured on."""
    console = Console(markup=False, highlight=False, emoji=False)
    results = current_results(folder, results)
    protocol = results["protocol"]
    stages: Mapping[str, Summary] = results.get("stages") or {protocol.get("policy", "score"): results}
    table = Table(
        "",
        *(STAGES[stage][1] if stage in STAGES else stage for stage in stages),
        box=box.SIMPLE_HEAD,
        padding=0,
    )
    hidden = (*_DETAIL, *(["success"] if protocol["metric"] in ("f1", "em") else []))
    for row in stage_rows(list(stages.values()), [name for name in results["metrics"] if name not in hidden]):
        table.add_row(*row)
    if "planning_rounds" in results:
        table.add_row(
            "planning rounds", *(f"{one['planning_rounds']['mean']:.2f}" for one in stages.values())
        )
    by_set = set_rows(list(stages.values()), protocol["metric"])
    for row in by_set:
        table.add_row(*row)
    for tag, groups in results.get("by", {}).items():
        for value in groups if 1 < len(groups) <= MAX_GROUPS and not (by_set and tag == SET) else ():
            parts = [stage["by"][tag][value] for stage in stages.values()]
            counts, errors = [part["n"] for part in parts], [part.get("errors", 0) for part in parts]
            label = counted(f"{protocol['metric']}, {tag} {value}", counts, errors)
            table.add_row(label, *(score_cell(part, protocol["metric"]) for part in parts))
    console.print(table)
    lines = [_scope(results), f"Results: {folder.path / 'results.json'}, and report.html beside it"]
    if idle := [name for name, part in results.get("rewards", {}).items() if part is None]:
        lines.insert(1, f"These rewards don't apply here: {', '.join(idle)}.")
    lines[1:1] = [POOLED] * bool(by_set) + error_notes(list(stages.values()))
    console.print("\n".join(lines), soft_wrap=True)


def _scope(results: Results) -> str:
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
    if was_corrected(protocol):
        parts.append("the correction is supervised by the train labels, and its gain is not RL's")
    if protocol.get("attempts", 1) > 1:
        parts.append(
            "pass@k and best_of pick an attempt by the gold answer; other rows are the first attempt's"
        )
    if results.get("errors"):
        parts.append(f"{results['errors']} failed episodes left out")
    return "; ".join(parts) + ". Brackets are 95% intervals."
