"""Reading BFCL's task files, and the accepted answers beside them."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from reflectgym.envs.data import read_rows, text_field
from reflectgym.episode import Need, Task
from reflectgym.errors import InputError
from reflectgym.hub import download_files
from reflectgym.progress import note
from reflectgym.rewards.bfcl import GoldCall

IRRELEVANCE = "irrelevance"
CATEGORIES = (
    *("simple_python", "multiple", "parallel", "parallel_multiple", IRRELEVANCE),
    *("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
)
ANSWERS = "possible_answer"
SOURCE = (
    "https://raw.githubusercontent.com/ShishirPatil/gorilla/6ea57973c7a6"
    "/berkeley-function-call-leaderboard/bfcl_eval/data"
)


def download_bfcl() -> Path:
    names = [f"BFCL_v4_{category}.json" for category in CATEGORIES]
    names += [f"{ANSWERS}/{name}" for name in names if IRRELEVANCE not in name]
    return download_files({name: f"{SOURCE}/{name}" for name in names})


def read_bfcl(path: Path) -> list[Task]:
    files = _by_category([path] if path.is_file() else sorted(path.iterdir()))
    if not files:
        raise InputError(
            f"{path} has no BFCL tasks. Their files are named BFCL_v4_CATEGORY.json, "
            f"for one of: {', '.join(CATEGORIES)}."
        )
    others = [file.name for file in sorted(path.glob("[!.]*.json*")) if file not in files.values()]
    if others:
        note(f"These files are of no single-turn category, and are not read: {', '.join(others)}.")
    tasks = []
    for category, file in files.items():
        labels = None if category == IRRELEVANCE else _read_labels(file, category)
        layout = f"BFCL's fields: id, question, function; and the id's ground_truth in {ANSWERS}/"
        tasks += read_rows([file], partial(_task, category, labels), layout)
    return tasks


def _by_category(files: list[Path]) -> dict[str, Path]:
    matches = ((re.fullmatch(r"BFCL_v4_(\w+)\.jsonl?(\.gz)?", file.name), file) for file in files)
    return {match[1]: file for match, file in matches if match and match[1] in CATEGORIES}


def _read_labels(file: Path, category: str) -> dict[str, Any]:
    folder = file.parent / ANSWERS
    if (answers := _by_category(sorted(folder.glob("*"))).get(category)) is None:
        raise InputError(f"{file} has no accepted answers. Put BFCL's file of that name in {folder}.")
    return dict(read_rows([answers], lambda row: (row["id"], row["ground_truth"]), "id and ground_truth"))


def _task(category: str, labels: dict[str, Any] | None, row: dict[str, Any]) -> Task:
    task_id = text_field(row, "id")
    (messages,) = row["question"]
    lines = [m["content"] if m["role"] == "user" else f"({m['role']}) {m['content']}" for m in messages]
    schemas = {function["name"]: function["parameters"] for function in row["function"]}
    golds = [
        GoldCall(name, schemas[name], accepted)
        for label in ([] if labels is None else labels[task_id])
        for name, accepted in label.items()
    ]
    return Task(
        id=task_id,
        question="\n".join(lines),
        needs=tuple(Need(gold.example()) for gold in golds),
        tags={"category": category},
        extra={"functions": row["function"], "golds": golds},
    )
