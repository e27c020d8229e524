"""The nouns. An episode holds all that a reward reads, so a saved one can be scored again."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from reflectgym.actions import Action, Call
from reflectgym.errors import InputError


@dataclass(frozen=True)
class ToolSpec:
    """A tool document, whatever format it came in."""

    name: str
    """The name that a call uses."""
    description: str = ""
    """What the tool does, as the policy is told."""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    """The arguments, as a JSON Schema of type object."""
    returns: str = ""
    """What the tool returns, in a line."""
    call_limit: int | None = None
    """The most calls in one episode, or None for no limit."""
    examples: tuple[dict[str, Any], ...] = ()
    """The arguments of some example calls."""


@dataclass(frozen=True)
class Need:
    """Something that a task requires: a piece of evidence to find, or a call to make."""

    call: Call
    """One call that meets the need. The oracle makes this call."""
    tools: tuple[str, ...] = ()
    """The other tools that may meet it."""
    evidence: str | None = None
    """A result that carries this key meets the need. With None, the arguments are compared instead."""
    accepted: dict[str, list[Any]] | None = None
    """The values that are accepted for each argument. With None, only those of `call` are."""

    def allows(self, tool: str) -> bool:
        """Whether a call of the tool with this name could meet the need."""
        return tool == self.call.name or tool in self.tools


@dataclass(frozen=True)
class Task:
    """One question, with the labels that its episodes are scored by."""

    id: str
    """A name that is unique in the environment."""
    question: str
    """What the policy is asked."""
    answers: tuple[str, ...] = ()
    """The gold answer, and then its aliases."""
    needs: tuple[Need, ...] | None = None
    """What must be found or called, in any order. It is None where calls have no labels."""
    tags: dict[str, str] = field(default_factory=dict)
    """Labels that results are broken down by, such as the difficulty."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The environment's own data about the task. It is not saved with an episode."""

    def __post_init__(self) -> None:
        # One string would be taken for as many answers as it has letters.
        if isinstance(self.answers, str) or not all(isinstance(answer, str) for answer in self.answers):
            raise InputError(f'Task {self.id} has answers={self.answers!r:.40}. Give texts, as in ("42",).')


class Status(StrEnum):
    """How a call ended."""

    OK = "ok"
    """The tool returned a result."""
    MALFORMED = "malformed"
    """The call could not be read."""
    UNKNOWN_TOOL = "unknown_tool"
    """No tool has that name."""
    BAD_ARGUMENTS = "bad_arguments"
    """The arguments don't fit the tool's schema."""
    FAILED = "failed"
    """The tool ran, and refused the arguments."""
    CRASHED = "crashed"
    """The tool raised something other than `ToolError`, so it may be broken itself."""
    TIMEOUT = "timeout"
    """The call took too long."""
    RATE_LIMITED = "rate_limited"
    """The call was turned away for now, and may be tried again."""
    UNAVAILABLE = "unavailable"
    """The tool is down, or past its call limit."""


@dataclass(frozen=True)
class CallResult:
    """A call, and what came of it."""

    call: Call
    """The call as the policy wrote it."""
    status: Status
    """How it ended."""
    text: str
    """The tool's result, or the message about its failure."""
    met: tuple[int, ...] = ()
    """The indexes in `Task.needs` of the needs that this call was the first to meet."""
    neutral: bool = False
    """Whether it succeeded and the labels can't judge it."""
    fault: str | None = None
    """The kind of fault that was injected, if any."""

    @property
    def wasted(self) -> bool:
        """Whether the call met no need, although it was not neutral and no fault was injected."""
        return not (self.met or self.neutral or self.fault)


class Due(StrEnum):
    """What an action owes besides its move."""

    NOTHING = "nothing"
    REFLECTION = "reflection"
    REVIEW = "review"


@dataclass
class Step:
    """One action, and the environment's response."""

    action: Action
    """What the policy wrote."""
    due: Due = Due.NOTHING
    """Whether the action owed a reflection, a review of the answer, or neither."""
    results: tuple[CallResult, ...] = ()
    """A result for each call."""
    grade: dict[str, float] | None = None
    """The metrics of this step's answer. It is None with no answer, and `{}` with no gold answer."""
    observation: str = ""
    """What the policy was shown next."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The weighted change in each reward's score, by the reward's name."""


class Stop(StrEnum):
    """Why an episode ended."""

    ANSWERED = "answered"
    """The policy gave its final answer."""
    STEP_LIMIT = "step_limit"
    """It used all of its steps."""
    TOKEN_BUDGET = "token_budget"
    """It used all of its tokens."""
    LOOP = "loop"
    """It kept repeating itself."""
    REJECTED = "rejected"
    """A server refused what the policy wrote."""


@dataclass
class Episode:
    """One attempt at a task. A reward is a function of this alone."""

    task: Task
    """The task that was attempted."""
    env: str = ""
    """The name of the environment."""
    reflection: str = "step"
    """The value of `env.reflection` that it was played under."""
    metric: str = "success"
    """The key of a grade that is the task's official metric."""
    prompt: str = ""
    """The first observation."""
    steps: list[Step] = field(default_factory=list)
    """The steps so far."""
    stop: Stop | None = None
    """Why it ended, or None while it goes on."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last grade and the measures of conduct. They are filled in at the end."""
    error: str | None = None
    """A failure that was not the policy's. Such an episode is never scored or trained on."""

    @property
    def results(self) -> list[CallResult]:
        """The results of all calls so far, in order."""
        return [result for step in self.steps for result in step.results]

    @property
    def met(self) -> set[int]:
        """The indexes of the needs that have been met."""
        return {index for result in self.results for index in result.met}

    @property
    def unmet_needs(self) -> list[Need]:
        """The task's needs that no call has met, in their order."""
        met = self.met
        return [need for index, need in enumerate(self.task.needs or ()) if index not in met]

    @property
    def answered(self) -> list[Step]:
        """The steps that gave an answer. There are two when a review revised the first."""
        return [step for step in self.steps if step.grade is not None]

    @property
    def answer(self) -> str | None:
        """The last answer, or None if there is none."""
        return self.answered[-1].action.answer if self.answered else None

    def transcript(self) -> str:
        """The task, and each action with the observation that followed it, as text to read."""
        turns = (f"{step.action.text.strip()}\n{step.observation}" for step in self.steps)
        return "\n\n".join([f"Task: {self.task.question}", *turns])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows the transcript."""
        printer.text(self.transcript())

    @property
    def total_reward(self) -> float:
        """The return, which is the sum of all rewards of all steps."""
        return sum(sum(step.rewards.values()) for step in self.steps)
