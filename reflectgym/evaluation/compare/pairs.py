"""Two runs' trajectories as blind pairs, for people to rate."""

import csv
import json
import os
import random
from pathlib import Path
from typing import TypedDict

from reflectgym.episode import Episode
from reflectgym.errors import InputError
from reflectgym.evaluation.compare.groups import ComparedRun
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.policies.agents.history import REFLECT, as_text, lines_of
from reflectgym.storage.run_folder import RunFolder

POINTS = ("rounds", "thought", "tool", "arguments", "coherence")


class RunCounts(TypedDict):
    """How many of a run's episodes were scored, and how many failed."""

    run: str
    n: int
    errors: int


class PairCounts(TypedDict):
    """What `counts.json` holds."""

    pairs: int
    tasks_in_both: int
    runs: list[RunCounts]


def export_pairs(runs: tuple[RunFolder, RunFolder], out: Path, limit: int | None, seed: int) -> PairCounts:
    """Write `pairs.csv` for the raters, and `key.json` and `counts.json` for you. Returns the counts."""
    sheet, key, record = out / "pairs.csv", out / "key.json", out / "counts.json"
    if taken := next((path for path in (sheet, key, record) if os.path.lexists(path)), None):
        held = "pairs, which may have been rated" if taken == sheet else taken.name
        raise InputError(f"{out} already holds {held}. Choose another out=.")
    for run in runs:
        if flaw := ComparedRun(run).flaw:
            raise InputError(f"{run.path} can't be rated fairly: {flaw}. Finish it, or evaluate it again.")
    played = [read_episodes(run.path / "episodes.jsonl") for run in runs]
    first, second = (
        {(e.task.id, e.task.question): e for e in episodes if not e.error} for episodes in played
    )
    generator, shared = random.Random(seed), sorted(first.keys() & second.keys())
    if not shared:
        raise InputError(
            "The two runs played no task in common. Evaluate both on the same split and eval.limit."
        )
    tasks = generator.sample(shared, min(limit or len(shared), len(shared)))
    # Each run stands first in half of the pairs.
    swaps = generator.sample([index % 2 for index in range(len(tasks))], len(tasks))
    rows, answers = [], []
    for number, (task, swap) in enumerate(zip(tasks, swaps, strict=True), 1):
        episodes = (first[task], second[task])
        rows.append([number, _shown(episodes[swap]), _shown(episodes[1 - swap]), *[""] * len(POINTS)])
        answers.append(
            {"pair": number, "task_id": task[0], "A": str(runs[swap].path), "B": str(runs[1 - swap].path)}
        )
    of_runs: list[RunCounts] = [
        {"run": str(run.path), "n": len(sound), "errors": sum(bool(episode.error) for episode in episodes)}
        for run, sound, episodes in zip(runs, (first, second), played, strict=True)
    ]
    counts: PairCounts = {"pairs": len(rows), "tasks_in_both": len(shared), "runs": of_runs}
    try:
        out.mkdir(parents=True, exist_ok=True)
        with sheet.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            csv.writer(file).writerows(
                [["pair", "A", "B", *(f"{point} (A, B or tie)" for point in POINTS)], *rows]
            )
        key.write_text(json.dumps(answers, indent=2) + "\n")
        record.write_text(json.dumps(counts, indent=2) + "\n")
    except OSError as error:
        raise InputError(f"Can't write to {out}: {error.strerror}. Choose another out=.") from error
    return counts


def _shown(episode: Episode) -> str:
    """An episode in one form for every method, and with no review, which would give the method away.

    It starts with "Task:", so no spreadsheet takes it for a formula.
    """
    return as_text(line for line in lines_of(episode) if line.speaker != REFLECT)
