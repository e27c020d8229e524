"""BFCL multi-turn: a scripted user, backends with state, and the leaderboard's verdict."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.bfcl import check_categories
from reflectgym.envs.bfcl_multi_turn.backends import Backends
from reflectgym.envs.bfcl_multi_turn.referee import Referee
from reflectgym.envs.bfcl_multi_turn.tasks import CATEGORIES, read_scenarios, read_specs
from reflectgym.envs.bfcl_multi_turn.wheel import REQUIREMENT, download_wheel, open_wheel
from reflectgym.envs.data.env import DataSettings, UnsplitEnv
from reflectgym.envs.loop.demonstrator import words_of
from reflectgym.envs.loop.turns import TurnRules
from reflectgym.episode import Need, Status, Task, ToolSpec
from reflectgym.errors import ToolError
from reflectgym.io.cache import stable_number
from reflectgym.tools.calls import ArgumentError, argument_problem
from reflectgym.tools.results import MAX_RESULT_CHARS
from reflectgym.tools.tool import Tool, ToolResult

GRADER = 1  # part of the protocol: raise it when the same actions would score otherwise


@dataclass
class BFCLMultiTurnSettings(DataSettings):
    """The settings of BFCL's multi-turn categories."""

    data: str | None = None
    """BFCL's official wheel, or its folder. By default it is `$REFLECTGYM_DATA/<name>`, or pip fetches it."""
    max_steps: int = 21
    """The most steps for each of the user's messages: by default 20 with calls, and the reply."""
    result_chars: int = MAX_RESULT_CHARS
    """A longer result is summarised. By default none is, as on the leaderboard."""
    k: int = 128
    """The most tools to offer. By default that is all of a scenario's."""
    categories: list[str] | None = None
    """The categories to play, or None for all. A task's split doesn't depend on this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_categories(self.categories, CATEGORIES)


class BFCLMultiTurn(UnsplitEnv):
    """Each episode has backends of its own. After every turn they must be as the gold calls leave them."""

    Settings = BFCLMultiTurnSettings
    settings: BFCLMultiTurnSettings
    cannot_pose = "its tasks are scored on the backends' state"
    answer_form = "Answer when the request is done, or to say that it takes a tool or a detail that you lack."
    patience = 3
    turn_rules = TurnRules(prose_ends_turn=True, stops_loops=False, grades_at_limit=True, runs_held_back=True)

    def prepare(self) -> None:
        self.name = "bfcl_multi_turn"
        super().prepare()

    def download(self) -> Path:
        return download_wheel()

    def read(self, path: Path) -> dict[str, list[Task]]:
        """The wheel is the whole benchmark, so it is split even where it is named as one file."""
        self.wheel = open_wheel(path)
        self.all_tasks = read_scenarios(self.wheel)
        involved = {name for task in self.all_tasks for name in task.extra["states"]}
        self.specs = read_specs(self.wheel, sorted(involved))
        return self.split_by_key(self.all_tasks)

    def without_repeats(self, split: str, tasks: list[Task]) -> list[Task]:
        """A scenario's variants are no repeats."""
        return tasks

    def load_tasks(self, split: str) -> Sequence[Task]:
        wanted = self.settings.categories or CATEGORIES
        return [task for task in super().load_tasks(split) if task.tags["category"] in wanted]

    def subset(self, tasks: Sequence[Task], limit: int) -> Sequence[Task]:
        """The categories take turns, and no scenario comes twice before each has come once."""
        scenarios: dict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            scenarios[self.carve_key(task)].append(task)
        places = {
            task.id: ((variant - rank) % len(scenarios[key]), rank)
            for rank, key in enumerate(sorted(scenarios, key=partial(stable_number, "subset")))
            for variant, task in enumerate(scenarios[key])
        }
        return sorted(tasks, key=lambda task: places[task.id])[:limit]

    def describe_data(self) -> dict[str, Any]:
        return {"wheel": REQUIREMENT, "wheel_sha256": self.wheel.sha256, "grader": GRADER}

    def question_extra(self, question: str) -> dict[str, Any]:
        """A new question gets every backend, in its default state."""
        return {"states": {name: {} for name in self.specs}, "long_context": False}

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        states = task.extra["states"]
        start = partial(Backends, self.wheel, states, task.extra["long_context"])
        self.backends, self.referee = start(), Referee(task.needs or (), start)
        specs = (spec for name in states for spec in self.specs[name])
        return [Tool(spec, partial(_run, self.backends, spec)) for spec in specs]

    def argument_problem(self, spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
        """The leaderboard checks no types, so a call is refused only if its method could not start."""
        if not self._is_backends(spec.name):
            return argument_problem(spec, arguments)
        if self.backends.takes(Call(spec.name, arguments)):
            return None
        return argument_problem(spec, arguments) or f"{spec.name} does not take these arguments."

    def grade(self, answer: str) -> dict[str, float]:
        made = any(not (one.call.problem or one.fault) for one in self.episode.turn_results)
        return {"success": self.referee.passes(self.episode.turn, self.backends, made)}

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        """A result such as `None` says little, so the call must also change what the gold call changed."""
        if not self._is_backends(call.name):
            return ()
        golds, outcome = self.referee.outcomes(self.episode.turn), self.backends.outcomes[-1]
        return tuple(index for index in open_needs if golds[index] == outcome)[:1]

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Gold leaves out most look-ups, so one that changes nothing is free."""
        if call.name in self.toolbox.held_back:
            return False
        return not self._is_backends(call.name) or not self.backends.outcomes[-1].changed_state

    def gold_answer(self, task: Task) -> str:
        return "That is done." if task.needs else "I can't do that with the tools and details that I have."

    def closing_thought(self, task: Task) -> str:
        return "I can reply." if task.needs else "No call fits this request."

    def can_be_met(self, need: Need) -> bool:
        """A policy may have made the call a turn early, while a tool or a detail was still missing."""
        episode, before = self.episode, need.turn - 1
        if before < 0 or any(other.turn == before for other in episode.task.needs or ()):
            return True
        early = (result for step in episode.steps if step.turn == before for result in step.results)
        return not any(one.call == need.call and one.status == Status.OK and not one.fault for one in early)

    def can_demonstrate(self, task: Task) -> bool:
        """One scenario's gold calls a tool before it is offered."""
        offered = {name: turn for turn, later in enumerate(task.follow_ups, 1) for name in later.tools}
        return bool(task.needs) and all(offered.get(one.call.name, 0) <= one.turn for one in task.needs or ())

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        """The calls change state, so they keep their order. A tool's document may supply a value too."""
        call = open_needs[0].call
        document = json.dumps(asdict(self.toolbox.pool[call.name].spec), ensure_ascii=False)
        return call if _words(call.arguments) <= words_of(f"{seen} {document}") else None

    def _is_backends(self, tool: str) -> bool:
        """`find_tools`, and tools that a policy brings, are no backend's."""
        return any(spec.name == tool for name in self.backends.instances for spec in self.specs[name])


def _run(backends: Backends, spec: ToolSpec, /, **arguments: Any) -> str:
    outcome = backends.run(Call(spec.name, arguments))
    if not outcome.failed:
        return outcome.text
    if problem := argument_problem(spec, arguments):
        raise ArgumentError(f"{outcome.text}\n{problem}")
    raise ToolError(outcome.text)


def _words(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(*map(_words, value.values() if isinstance(value, dict) else value))
    if value is None or isinstance(value, bool):
        return set()
    return words_of(str(int(value) if isinstance(value, float) and value.is_integer() else value))
