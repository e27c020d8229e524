"""One episode's tools: which are candidates, and what comes of calling one."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.loop.context import describe_tool, variable_name
from reflectgym.envs.loop.family import TaskFamily, is_graded
from reflectgym.envs.loop.faults import STATUS_OF_FAULT, Faults
from reflectgym.episode import CallResult, Status, ToolSpec
from reflectgym.retrievers import Retriever
from reflectgym.tools.calls import run_tool, unknown_tool_message
from reflectgym.tools.corpus.reader import NO_RESULTS
from reflectgym.tools.running import Scope
from reflectgym.tools.tool import Tool

NO_NEW_TOOLS = "No new tools."
FIND_TOOLS = ToolSpec(
    "find_tools",
    "Find more tools.",
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
)


class Toolbox:
    """The tools of the episode that `family` has begun. `guard` gives a context for each call to run in."""

    def __init__(
        self,
        family: TaskFamily,
        pool: Mapping[str, Tool],
        index: Retriever | None,
        guard: Callable[[Tool, Scope], AbstractContextManager[None]],
    ) -> None:
        self.family, self.pool, self.index, self._guard = family, pool, index, guard
        self.task, self.settings = family.episode.task, family.settings
        steps = self.settings.max_steps * (len(self.task.follow_ups) + 1)
        self.faults = Faults(self.settings.faults, self.task.id, steps)
        self.variables: dict[str, str] = {}
        self.results: list[CallResult] = []
        self._uses: Counter[str] = Counter()
        self._turn_start = 0  # the index in `results` of the current turn's first
        self.held_back = {name for later in self.task.follow_ups for name in later.tools if name in pool}
        if index is None:
            self.candidates = {name: tool for name, tool in pool.items() if name not in self.held_back}
        else:
            self.candidates = self._first_candidates()
        self.scope = Scope()
        weakref.finalize(self, self.scope.close)  # for an episode that is dropped before it ends

    def call(self, call: Call) -> CallResult:
        """Refuse the call, inject a fault, or run it, and record the result."""
        result = self._refusal(call) or self._injected_fault(call) or self._run(call)
        self.results.append(result)
        if result.status == Status.OK:
            self.variables[variable_name(len(self.results))] = result.text
        return result

    def next_turn(self) -> list[ToolSpec]:
        """Offer the tools that the turn which has just begun brings, or that its question retrieves."""
        self._turn_start = len(self.results)
        follow_up = self.task.follow_ups[self.family.episode.turn - 1]
        names = [name for name in follow_up.tools if name in self.held_back]
        self.held_back.difference_update(names)
        names += [] if self.index is None else self._retrieved()
        new = {name: self.pool[name] for name in names if name not in self.candidates}
        self.candidates.update(new)
        return [tool.spec for tool in new.values()]

    def can_call(self, tool: str) -> bool:
        """Whether a call of the tool would run: it is a candidate, and is not down."""
        return self._answers_to(tool) and tool not in self.faults.down

    def misses_a_gold_tool(self) -> bool:
        """Whether the turns so far have a need that no candidate can meet."""
        reached = (need for need in self.task.needs or () if need.turn <= self.family.episode.turn)
        return any(not any(map(need.allows, self.candidates)) for need in reached)

    def _answers_to(self, name: str) -> bool:
        return name in self.candidates or (name in self.held_back and self.family.turn_rules.runs_held_back)

    def _tool(self, name: str) -> Tool:
        return self.candidates.get(name) or self.pool[name]

    def _retrieved(self) -> list[str]:
        asked = self.family.episode.asked
        names = self._search(asked.question)
        if self.settings.candidates == "oracle":
            needed = dict.fromkeys(need.call.name for need in asked.needs or ())
            gold = [name for name in needed if name not in self.held_back]
            others = [name for name in names if name not in gold]
            # Sorted, so that a tool's place doesn't mark it as gold.
            names = sorted(gold + others[: max(0, self.settings.k - len(gold))])
        return names

    def _first_candidates(self) -> dict[str, Tool]:
        found = {name: self.pool[name] for name in self._retrieved()}
        # A single turn gets no results, so it has no use for a tool search.
        return found if self.family.single_turn else {**found, FIND_TOOLS.name: Tool(FIND_TOOLS, self._find)}

    def _search(self, query: str) -> list[str]:
        assert self.index is not None
        k, withheld = self.settings.k, {*self.family.withheld_tools(self.task), *self.held_back}
        return [hit.id for hit in self.index.search(query, k + len(withheld)) if hit.id not in withheld][:k]

    def _find(self, query: str) -> str:
        found = {name: self.pool[name] for name in self._search(query) if name not in self.candidates}
        self.candidates.update(found)
        context = self.settings.context
        return "\n".join(describe_tool(tool.spec, context) for tool in found.values()) or NO_NEW_TOOLS

    def _refusal(self, call: Call) -> CallResult | None:
        if call.problem:
            return CallResult(call, Status.MALFORMED, call.problem)
        if not self._answers_to(call.name):
            return CallResult(
                call, Status.UNKNOWN_TOOL, unknown_tool_message(call.name, list(self.candidates))
            )
        spec = self._tool(call.name).spec
        if call.name in self.faults.down:
            return CallResult(call, Status.UNAVAILABLE, f"{call.name} is still down. Use another tool.")
        if spec.call_limit is not None and self._uses[call.name] >= spec.call_limit:
            message = f"{call.name} has reached its limit of {spec.call_limit} calls. Use another tool."
            return CallResult(call, Status.UNAVAILABLE, message)
        if problem := self.family.argument_problem(spec, self._resolved(call.arguments)):
            return CallResult(call, Status.BAD_ARGUMENTS, problem)
        return None

    def _injected_fault(self, call: Call) -> CallResult | None:
        if not self.faults.settings.rate or self._is_tool_search(call):
            return None
        replaceable = any(self.can_call(other.name) for other in self.family.alternatives(call))
        if (drawn := self.faults.draw(call.name, replaceable)) is None:
            return None
        kind, generator = drawn
        texts = {
            "timeout": f"{call.name} timed out.",
            "rate_limit": f"{call.name} is rate limited. Try again.",
            "down": f"{call.name} is down. Use another tool.",
            "empty": NO_RESULTS,
        }
        text = texts.get(kind) or self.family.irrelevant_result(call, generator)
        return CallResult(call, STATUS_OF_FAULT[kind], text, fault=kind)

    def _run(self, call: Call) -> CallResult:
        self._uses[call.name] += 1
        resolved = Call(call.name, self._resolved(call.arguments))
        tool, timeout = self._tool(call.name), self.settings.tool_timeout
        status, output = run_tool(
            tool, resolved.arguments, timeout, self.scope, lambda: self._guard(tool, self.scope)
        )
        if status != Status.OK:
            return CallResult(call, status, output.text)
        already = {index for result in self.results for index in result.met}
        turn, numbered = self.family.episode.turn, enumerate(self.task.needs or ())
        needs = {index: need for index, need in numbered if index not in already and need.turn == turn}
        met = self.family.needs_met(needs, resolved, output) if is_graded(self.task) else ()
        unjudged = (
            self.task.needs is None or self._is_tool_search(call) or self.family.is_neutral(resolved, output)
        )
        repeated = any(
            (result.call, result.text) == (call, output.text) and not result.fault
            for result in self.results[self._turn_start :]
        )
        return CallResult(call, status, output.text, met, neutral=not met and unjudged and not repeated)

    def _is_tool_search(self, call: Call) -> bool:
        return self.index is not None and call.name == FIND_TOOLS.name

    def _resolved(self, value: Any) -> Any:
        """Put whole results in the place of variables."""
        if isinstance(value, dict):
            return {key: self._resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item) for item in value]
        return self.variables.get(value, value) if isinstance(value, str) else value
