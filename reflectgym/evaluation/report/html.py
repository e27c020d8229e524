"""`report.html`: one offline file for a run or a comparison. The page draws itself from the data in it."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from reflectgym.episode import Episode, Step, Task
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.failures import OUTCOMES, outcome
from reflectgym.evaluation.report.cells import POOLED, error_notes, set_rows, stage_rows
from reflectgym.evaluation.report.curves import AXES, Log, curve, rl_log
from reflectgym.evaluation.reward_versions import is_of_rewards, mixed_versions
from reflectgym.evaluation.scores import reward_parts, scored, task_count
from reflectgym.evaluation.stages import STAGES, was_corrected
from reflectgym.evaluation.stored import current_results
from reflectgym.io.files import read_bytes, read_json_values
from reflectgym.io.outputs import opens_with, write_outputs
from reflectgym.masking import mask, mask_settings
from reflectgym.storage.run_folder import GROUPS, RunFolder, flattened

MOST_EPISODES = 20_000  # The page shows at most so many, but its counts are of all.
_BOOKKEEPING = ("phase", "step", "group_size", *AXES.values())


def write_run_report(run: RunFolder, path: Path | None = None) -> Path:
    """Write a finished run's report, by default to `report.html` in its folder, and return its path."""
    results = current_results(run)
    protocol, name = results["protocol"], run.path.resolve().name
    stages = {STAGES[name][1]: stage for name, stage in results.get("stages", {}).items()} or {
        "score": results
    }
    table = [["", *stages], *stage_rows(list(stages.values()), list(results["metrics"]))]
    tasks = task_count(results)
    notes = [f"{tasks} tasks, split {protocol['split']}. Brackets are 95% intervals."]
    if by_set := set_rows(list(stages.values()), protocol["metric"]):
        table, notes = table + by_set, [*notes, POOLED]
    if was_corrected(protocol):
        notes.append("The correction is supervised by the train labels, and its gain is not RL's.")
    page = render_page(name, table, notes + error_notes(list(stages.values())), {name: [run]})
    path = path or run.path / "report.html"
    write_outputs(path.parent, {path.name: page}, is_report)
    return path


def is_report(path: Path) -> bool:
    """Whether a file is a page that this module made."""
    marks = (" · reflectgym</title>", '<script id="data" type="application/json">')
    return opens_with(path, "<!doctype html>") and all(mark.encode() in read_bytes(path) for mark in marks)


def render_page(
    title: str,
    table: list[list[str]],
    notes: list[str],
    groups: Mapping[str, Sequence[RunFolder]],
    metric: str | None = None,
) -> str:
    """The HTML of a report: a table, its notes, and the curves and episodes of each group of runs.

    Runs under different versions of the rewards are shown with no returns, nor any part of them.
    """
    folders = [run for runs in groups.values() for run in runs]
    protocols = [run.results()["protocol"] for run in folders]
    protocol, each = protocols[0], max(1, MOST_EPISODES // len(folders))
    shown = [_group(label, runs, each) for label, runs in groups.items()]
    data = {
        "metric": metric or protocol.get("metric"),
        "outcomes": OUTCOMES,
        "groups": list(map(_without_rewards, shown)) if mixed_versions(protocols) else shown,
    }
    templates = Environment(loader=PackageLoader("reflectgym.evaluation.report", "page"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("report.html").render(
        title=title,
        table=table,
        notes=notes,
        warnings=[warning for run in folders for warning in _warnings(run)],
        protocol_of=folders[0].path.name,
        protocol=flattened(mask_settings(protocol)),
        data=data,
    )
    return mask(page)


def _group(label: str, runs: Sequence[RunFolder], most_episodes: int) -> dict[str, Any]:
    saved = [run for run in runs if (run.path / "episodes.jsonl").exists()]
    by_run = [(run.path.name, read_episodes(run.path / "episodes.jsonl")) for run in saved]
    episodes = [episode for _, played in by_run for episode in played]
    return {
        "label": label,
        "seeds": len(runs),
        "curves": _curves([rl_log(run) for run in runs], {name for e in episodes for name in e.metrics}),
        "rewards": reward_parts(scored(episodes)) if episodes else {},
        "outcomes": Counter(map(outcome, episodes)),
        "episodes": [_episode(e, name) for name, played in by_run for e in played[:most_episodes]],
        "training_groups": _training_groups(runs[0]),
    }


def _training_groups(run: RunFolder) -> list[dict[str, Any]]:
    path = run.path / GROUPS
    return [{**row, "run": run.path.name} for row in read_json_values(path)] if path.exists() else []


def _without_rewards(group: Mapping[str, Any]) -> dict[str, Any]:
    curves = {metric: lines for metric, lines in group["curves"].items() if not is_of_rewards(metric)}
    episodes = [
        {**episode, "return": None, "steps": [{**step, "rewards": {}} for step in episode["steps"]]}
        for episode in group["episodes"]
    ]
    return {**group, "curves": curves, "rewards": {}, "episodes": episodes, "training_groups": []}


def _curves(logs: Sequence[Log], scores: Collection[str]) -> dict[str, dict[str, Any]]:
    metrics = dict.fromkeys(name for log in logs for line in log for name in line if name not in _BOOKKEEPING)
    return {
        metric: {axis: asdict(line) for axis in AXES if (line := curve(logs, metric, axis, metric in scores))}
        for metric in metrics
    }


def _turn_end(task: Task, step: Step) -> dict[str, str]:
    """For a step that ends a turn of a conversation: how the turn went, and what the user said next."""
    if step.turn_grade is None:
        return {}
    gold = "; ".join(task.at_turn(step.turn).answers)
    verdict = "Passed" if step.turn_grade.get("success") else "Failed"
    said = "".join(later.question for later in task.follow_ups[step.turn : step.turn + 1])
    return {"turn": f"{verdict}. Gold: {gold}" if gold else verdict, "user": said}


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
            **_turn_end(episode.task, step),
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
        "gold": episode.asked.answers,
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
