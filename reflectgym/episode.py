"""The nouns. An episode holds all that a reward reads, so a saved one can be scored again."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from reflectgym.actions import Action, Call


@dataclass(frozen=True)
class ToolSpec:
    """A tool document, whatever format it came in."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    returns: str = ""
    call_limit: int | None = None  # calls allowed in one episode
    examples: tuple[dict[str, Any], ...] = ()  # example arguments


@dataclass(frozen=True)
class Need:
    """Something that a task requires: a piece of evidence to find, or a call to make."""

    call: Call  # one call that meets it, for the oracle
    tools: tuple[str, ...] = ()  # the other tools that may meet it
    evidence: str | None = None  # met by a result that carries this key; None compares the arguments
    accepted: dict[str, list[Any]] | None = None  # values accepted for each argument, if not just the call's

    def allows(self, tool: str) -> bool:
        return tool == self.call.name or tool in self.tools


@dataclass(frozen=True)
class Task:
    id: str
    question: str
    answers: tuple[str, ...] = ()  # the gold answer, then its aliases
    needs: tuple[Need, ...] | None = None  # None where the data has no labels for calls
    tags: dict[str, str] = field(default_factory=dict)  # results are broken down by these
    extra: dict[str, Any] = field(default_factory=dict)  # the environment's own; never saved


class Status(StrEnum):
    OK = "ok"
    MALFORMED = "malformed"
    UNKNOWN_TOOL = "unknown_tool"
    BAD_ARGUMENTS = "bad_arguments"  # they don't fit the schema
    FAILED = "failed"  # the tool ran and refused them
    CRASHED = "crashed"  # it raised something other than a ToolError, so it may be broken itself
    TIMEOUT = "timeout"
    RATE_LIMITED = "rate_limited"
    UNAVAILABLE = "unavailable"  # down, or past its call limit


@dataclass(frozen=True)
class CallResult:
    call: Call
    status: Status
    text: str
    met: tuple[int, ...] = ()  # the needs that this call was the first to meet, by index
    neutral: bool = False  # it succeeded, and the labels can't judge it
    fault: str | None = None  # the kind of fault that was injected

    @property
    def wasted(self) -> bool:
        return not (self.met or self.neutral or self.fault)


class Due(StrEnum):
    """What an action owes besides its move."""

    NOTHING = "nothing"
    REFLECTION = "reflection"
    REVIEW = "review"


@dataclass
class Step:
    action: Action
    due: Due = Due.NOTHING
    results: tuple[CallResult, ...] = ()
    grade: dict[str, float] | None = None  # the task's metrics for this step's answer
    observation: str = ""
    rewards: dict[str, float] = field(default_factory=dict)  # weighted change, by module


class Stop(StrEnum):
    ANSWERED = "answered"
    STEP_LIMIT = "step_limit"
    TOKEN_BUDGET = "token_budget"
    LOOP = "loop"
    REJECTED = "rejected"  # a server refused what the policy wrote


@dataclass
class Episode:
    task: Task
    env: str = ""
    reflection: str = "step"
    metric: str = "success"  # the key of a grade that is the task's official metric
    prompt: str = ""
    steps: list[Step] = field(default_factory=list)
    stop: Stop | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None  # an episode with an error is reported, and never scored or trained on

    @property
    def results(self) -> list[CallResult]:
        return [result for step in self.steps for result in step.results]

    @property
    def met(self) -> set[int]:
        return {index for result in self.results for index in result.met}

    @property
    def answered(self) -> list[Step]:
        """The steps that gave an answer. There are two when a review revised the first."""
        return [step for step in self.steps if step.grade is not None]

    @property
    def answer(self) -> str | None:
        return self.answered[-1].action.answer if self.answered else None

    def transcript(self) -> str:
        """The task, and each action with the observation that followed it, as text to read."""
        turns = (f"{step.action.text.strip()}\n{step.observation}" for step in self.steps)
        return "\n\n".join([f"Task: {self.task.question}", *turns])

    @property
    def total_reward(self) -> float:
        return sum(sum(step.rewards.values()) for step in self.steps)
