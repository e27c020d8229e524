"""`report.html`: one offline file for a run or a comparison. The page draws itself from the data in it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from reflectgym.episode import Episode
from reflectgym.evaluation.comparison import Comparison
from reflectgym.evaluation.comparison_tables import rows
from reflectgym.evaluation.curves import AXES, Log, curve, rl_log
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.failures import OUTCOMES, outcome
from reflectgym.evaluation.method_table import score_cell
from reflectgym.evaluation.run_folder import RunFolder, flattened
from reflectgym.evaluation.scores import reward_parts, scored
from reflectgym.evaluation.stages import STAGES
from reflectgym.files import read_json_values, write_atomically

MOST_EPISODES = 20_000  # in the browser; the counts are of all
_BOOKKEEPING = ("phase", "step", *AXES.values())


def write_run_report(run: RunFolder, path: Path | None = None) -> Path:
    results = run.results()
    protocol, name = results["protocol"], run.path.resolve().name
    stages = {STAGES[name][1]: stage for name, stage in results.get("stages", {}).items()} or {
        "score": results
    }
    table = [
        ["", *stages],
        *([name, *(score_cell(s, name) for s in stages.values())] for name in results["metrics"]),
    ]
    scope = f"{results['n']} tasks, split {protocol['split']}. Brackets are 95% bootstrap intervals."
    return _write(path or run.path / "report.html", name, table, [scope], {name: [run]})


def write_comparison_report(comparison: Comparison, path: Path) -> Path:
    groups = {method.label: [run.folder for run in method.runs] for method in comparison.methods}
    return _write(path, "Comparison", rows(comparison), comparison.notes, groups, comparison.metric)


def _write(
    path: Path,
    title: str,
    table: list[list[str]],
    notes: list[str],
    groups: Mapping[str, Sequence[RunFolder]],
    metric: str | None = None,
) -> Path:
    folders = [run for runs in groups.values() for run in runs]
    protocol, each = folders[0].results()["protocol"], max(1, MOST_EPISODES // len(folders))
    data = {
        "metric": metric or protocol.get("metric"),
        "outcomes": OUTCOMES,
        "groups": [_group(label, runs, each) for label, runs in groups.items()],
    }
    templates = Environment(loader=PackageLoader("reflectgym.evaluation", "page"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("report.html").render(
        title=title,
        table=table,
        notes=notes,
        warnings=[warning for run in folders for warning in _warnings(run)],
        protocol_of=folders[0].path.name,
        protocol=flattened(protocol),
        data=data,
    )
    write_atomically(path, page)
    return path


def _group(label: str, runs: Sequence[RunFolder], most_episodes: int) -> dict[str, Any]:
    saved = [run for run in runs if (run.path / "episodes.jsonl").exists()]
    by_run = [(run.path.name, read_episodes(run.path / "episodes.jsonl")) for run in saved]
    episodes = [episode for _, played in by_run for episode in played]
    return {
        "label": label,
        "seeds": len(runs),
        "curves": _curves([rl_log(run) for run in runs]),
        "rewards": reward_parts(scored(episodes)) if episodes else {},
        "outcomes": Counter(map(outcome, episodes)),
        "episodes": [_episode(e, name) for name, played in by_run for e in played[:most_episodes]],
    }


def _curves(logs: Sequence[Log]) -> dict[str, dict[str, Any]]:
    metrics = dict.fromkeys(name for log in logs for line in log for name in line if name not in _BOOKKEEPING)
    return {
        metric: {axis: asdict(line) for axis in AXES if (line := curve(logs, metric, axis))}
        for metric in metrics
    }


def _episode(episode: Episode, run: str) -> dict[str, Any]:
    steps = [
        {
            "reflection": step.action.reflection and asdict(step.action.reflection),
            "thought": step.action.thought,
            "calls": [
                {
                    "name": result.call.name,
                    "arguments": json.dumps(result.call.arguments, ensure_ascii=False),
                    "status": result.fault or result.status,
                    "text": result.text,
                    "met": len(result.met),
                }
                for result in step.results
            ],
            "answer": step.action.answer,
            "problems": step.action.problems,
            "written": step.action.text if step.action.problems else None,
            "rewards": {name: round(value, 4) for name, value in step.rewards.items()},
        }
        for step in episode.steps
    ]
    return {
        "id": episode.task.id,
        "run": run,
        "question": episode.task.question,
        "gold": episode.task.answers,
        "tags": [f"{tag} {value}" for tag, value in episode.task.tags.items()],
        "answer": episode.answer,
        "outcome": outcome(episode),
        "stop": episode.stop,
        "error": episode.error,
        "return": round(episode.total_reward, 4),
        "steps": steps,
    }


def _warnings(run: RunFolder) -> list[str]:
    path = run.path / "warnings.jsonl"
    lines = read_json_values(path) if path.exists() else []
    return [f"{run.path.name}, step {line['step']}: {line['message']}" for line in lines]
