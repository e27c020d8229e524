"""BFCL: one action of calls to functions that don't run, judged by the leaderboard's rule."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from reflectgym.actions import TOO_MANY_CALLS, Call
from reflectgym.call_forms import holds_call
from reflectgym.envs.data.env import DataSettings, UnsplitEnv, read_rows, text_field
from reflectgym.episode import Need, Status, Task, ToolSpec
from reflectgym.errors import InputError, check_choice
from reflectgym.io.cache import fingerprint
from reflectgym.io.hub import download_files
from reflectgym.progress import note
from reflectgym.rewards.grading.bfcl import GoldCall, pair_calls, passes
from reflectgym.tools.documents import parse_tools
from reflectgym.tools.documents.names import unused_name
from reflectgym.tools.tool import Tool, ToolResult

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


def check_categories(given: Sequence[str] | None, known: Collection[str]) -> None:
    """Check `env.categories`, where None stands for all."""
    if given == []:
        raise InputError("env.categories is empty. Name some, or give null for all of them.")
    for category in given or ():
        check_choice("env.categories", category, known)


def download_bfcl() -> Path:
    """Fetch the single-turn categories and their accepted answers, and return their folder."""
    names = [f"BFCL_v4_{category}.json" for category in CATEGORIES]
    names += [f"{ANSWERS}/{name}" for name in names if IRRELEVANCE not in name]
    return download_files({name: f"{SOURCE}/{name}" for name in names})


def read_bfcl(path: Path) -> list[Task]:
    """The tasks of one category's file, or of a folder of such files."""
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


GRADER = 2  # part of the protocol: raise it when the same action would score otherwise


@dataclass
class BFCLSettings(DataSettings):
    """The settings of BFCL."""

    pool: Literal["own", "all"] = "own"
    """`own` offers a task its own functions. `all` puts every task's functions behind the retriever."""
    categories: list[str] | None = None
    """The categories to play, or None for all. A task's split doesn't depend on this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_categories(self.categories, CATEGORIES)


class BFCL(UnsplitEnv):
    """BFCL's single-turn categories. The calls of one action are judged by the leaderboard's rule."""

    Settings = BFCLSettings
    settings: BFCLSettings
    cannot_pose = "its tasks are scored on their calls"
    single_turn = True
    answer_form = "If no tool fits the task, answer that none does."

    def prepare(self) -> None:
        if self.settings.faults.rate:
            note("BFCL's calls get no results, so env.faults does not apply to it.")
            self.settings = replace(self.settings, faults=replace(self.settings.faults, rate=0.0))
        super().prepare()

    def download(self) -> Path:
        return download_bfcl()

    def read_tasks(self, path: Path) -> list[Task]:
        tasks = read_bfcl(path)
        self.pooled: dict[str, Tool] = {}  # by document
        self.namesakes: dict[str, list[str]] = {}  # a published name, and its functions' names in the pool
        if self.settings.pool == "own":
            most = max(len(task.extra["functions"]) for task in tasks)
            self.settings = replace(self.settings, k=max(self.settings.k, most))
            return tasks
        self._pool_functions(tasks)
        relevant = [task for task in tasks if task.tags["category"] != IRRELEVANCE]
        if left_out := len(tasks) - len(relevant):
            note(
                f"env.pool=all leaves out {left_out} irrelevance tasks: a pooled function may well fit them."
            )
        return [self._with_pooled_names(task) for task in relevant]

    def load_tasks(self, split: str) -> Sequence[Task]:
        wanted = self.settings.categories or CATEGORIES
        found = {task.tags["category"] for task in self.all_tasks}
        if lacking := [category for category in self.settings.categories or () if category not in found]:
            raise InputError(f"env.categories names {lacking[0]}, of which there is no task to play.")
        return [task for task in super().load_tasks(split) if task.tags["category"] in wanted]

    def describe_data(self) -> dict[str, Any]:
        return {
            "functions_and_labels_fingerprint": fingerprint(task.extra for task in self.all_tasks),
            "grader": GRADER,
        }

    def question_extra(self, question: str) -> dict[str, Any]:
        if not self.pooled:
            raise InputError("Each BFCL task brings its functions, so a new one has none. Set env.pool=all.")
        return {"functions": [], "golds": []}

    def shared_tools(self) -> Iterable[Tool]:
        return self.pooled.values()

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        return () if self.pooled else [_tool(spec) for spec in parse_tools(task.extra["functions"])]

    def withheld_tools(self, task: Task) -> Collection[str]:
        """Other tasks' versions of this task's functions. Its label can't judge a call to one of them."""
        if not self.pooled:
            return ()
        own = self._pooled_names(task)
        return {other for name in own for other in self.namesakes[name]} - set(own.values())

    def argument_problem(self, spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
        """Some accepted values break their own schema, and the official rule lets them."""
        accepted = any(gold.accepts(Call(spec.name, arguments)) for gold in self.episode.task.extra["golds"])
        return None if accepted else super().argument_problem(spec, arguments)

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        pairs = pair_calls(self.episode.steps[-1].action.calls, self.episode.task.extra["golds"])
        position = len(self.toolbox.results)
        return (pairs[position],) if pairs.get(position) in open_needs else ()

    def grade(self, answer: str) -> dict[str, float]:
        step = self.episode.steps[-1]
        offered = all(result.status != Status.UNKNOWN_TOOL for result in step.results)
        # The grammar drops a flood of calls, which must not pass for making none.
        flooded = TOO_MANY_CALLS in step.action.problems
        golds = self.episode.task.extra["golds"]
        success = offered and not flooded and passes(step.action.calls, golds)
        if golds:
            return {"success": success}
        success = success and not holds_call(step.action.text, self.toolbox.candidates)
        return {"success": success, "declined": success and bool(answer)}

    def gold_answer(self, task: Task) -> str:
        return "No tool fits."

    def _pool_functions(self, tasks: list[Task]) -> None:
        functions = {_document(f): f for task in tasks for f in task.extra["functions"]}
        taken = {function["name"] for function in functions.values()}
        for document, function in sorted(functions.items()):
            namesakes = self.namesakes.setdefault(function["name"], [])
            name = unused_name(function["name"], taken) if namesakes else function["name"]
            taken.add(name)
            namesakes.append(name)
            self.pooled[document] = _tool(replace(parse_tools(function)[0], name=name))

    def _pooled_names(self, task: Task) -> dict[str, str]:
        return {f["name"]: self.pooled[_document(f)].spec.name for f in task.extra["functions"]}

    def _with_pooled_names(self, task: Task) -> Task:
        names = self._pooled_names(task)
        golds = [replace(gold, name=names[gold.name]) for gold in task.extra["golds"]]
        return replace(
            task, needs=tuple(Need(g.example()) for g in golds), extra={**task.extra, "golds": golds}
        )


def _document(function: dict[str, Any]) -> str:
    return json.dumps(function, sort_keys=True)


def _tool(spec: ToolSpec) -> Tool:
    return Tool(spec, lambda **arguments: "Recorded. BFCL's functions are documents, and don't run.")
