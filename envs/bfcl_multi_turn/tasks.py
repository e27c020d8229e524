"""The wheel's scenarios as tasks, and its documents of the backends' functions."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.bfcl_multi_turn.backends import MODULES, methods_of
from reflectgym.envs.bfcl_multi_turn.wheel import Wheel
from reflectgym.episode import FollowUp, Need, Task, ToolSpec
from reflectgym.tools.documents import parse_tools

BASE, LONG_CONTEXT = "base", "long_context"
CATEGORIES = (BASE, "miss_func", "miss_param", LONG_CONTEXT)
NEW_TOOLS = "You have more tools now. Please try that again."


def read_specs(wheel: Wheel, backends: Iterable[str]) -> dict[str, list[ToolSpec]]:
    """The documents of each backend's functions, by the backend's name."""
    return {name: parse_tools(wheel.rows(f"multi_turn_func_doc/{MODULES[name]}")) for name in backends}


def read_scenarios(wheel: Wheel) -> list[Task]:
    """A task for each variant of each scenario."""
    tasks: list[Task] = []
    openings: dict[str, str] = {}
    for category in CATEGORIES:
        file = f"BFCL_v4_multi_turn_{category}"
        golds = {row["id"]: row["ground_truth"] for row in wheel.rows(f"possible_answer/{file}")}
        for row in wheel.rows(file):
            said = ["\n".join(message["content"] for message in turn) for turn in row["question"]]
            kinds = (wheel.backend(MODULES[name], name) for name in row["involved_classes"])
            methods = {name: method for kind in kinds for name, method in methods_of(kind).items()}
            held_back = row.get("missed_function", {})
            scenario = row["id"].rpartition("_")[2]
            extra = {
                "states": {name: row["initial_config"].get(name, {}) for name in row["involved_classes"]},
                "long_context": category == LONG_CONTEXT,
                # Variants share this, so a model that trained on one is known to have seen them all.
                "identity": openings.setdefault(scenario, said[0]),
            }
            needs = (
                Need(_call(written, methods), turn=turn)
                for turn, calls in enumerate(golds[row["id"]])
                for written in calls
            )
            follow_ups = (
                FollowUp(text or NEW_TOOLS, tools=tuple(held_back.get(str(turn), ())))
                for turn, text in enumerate(said[1:], 1)
            )
            tags = {"category": category}
            tasks.append(Task(row["id"], said[0], (), tuple(needs), tags, extra, tuple(follow_ups), scenario))
    return tasks


def _call(written: str, methods: Mapping[str, Callable[..., Any]]) -> Call:
    """Gold calls are Python with literal arguments, some of them positional."""
    node: Any = ast.parse(written.strip(), mode="eval").body
    _, *parameters = inspect.signature(methods[node.func.id]).parameters
    named = [
        *zip(parameters, node.args, strict=False),
        *((k.arg, k.value) for k in node.keywords),
    ]
    return Call(node.func.id, {name: ast.literal_eval(value) for name, value in named})
