"""The nouns. An episode holds all that a reward reads, so a saved one can be scored again."""

from dataclasses import dataclass, field, replace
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
    # Stored fingerprints are of a need's repr, so that must stay as it is.
    turn: int = field(default=0, repr=False)
    """The user's turn in which it is open: 0 is the question, and 1 the first follow-up."""

    def allows(self, tool: str) -> bool:
        """Whether a call of the tool with this name could meet the need."""
        return tool == self.call.name or tool in self.tools


@dataclass(frozen=True)
class FollowUp:
    """A later message from the user, which is shown once the policy has answered the one before."""

    question: str
    """What the user says."""
    answers: tuple[str, ...] = ()
    """The gold answer to this message, and then its aliases."""
    tools: tuple[str, ...] = ()
    """The names of tools that are held back until this message."""

    def __post_init__(self) -> None:
        for name, texts in (("answers", self.answers), ("tools", self.tools)):
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
                raise InputError(f'A follow-up has {name}={texts!r:.40}. Give texts, as in ("42",).')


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
    follow_ups: tuple[FollowUp, ...] = ()
    """The user's later messages, in order. `needs` holds those of every turn."""
    cluster: str | None = None
    """A name that the variants of one scenario or template share. Intervals count them as one task."""

    def __post_init__(self) -> None:
        # One string would be taken for as many answers as it has letters.
        if isinstance(self.answers, str) or not all(isinstance(answer, str) for answer in self.answers):
            raise InputError(f'Task {self.id} has answers={self.answers!r:.40}. Give texts, as in ("42",).')
        if not all(isinstance(follow_up, FollowUp) for follow_up in self.follow_ups):
            raise InputError(f"Task {self.id} has follow_ups={self.follow_ups!r:.40}. Give FollowUp objects.")
        for need in self.needs or ():
            if not 0 <= need.turn <= len(self.follow_ups):
                raise InputError(
                    f"Task {self.id} has a need in turn {need.turn}, and its last is {len(self.follow_ups)}."
                )

    def at_turn(self, turn: int) -> "Task":
        """The task as one turn sets it: its question, answers and needs, and the follow-ups after it."""
        if not self.follow_ups:
            return self
        said = self.follow_ups[turn - 1] if turn else self
        needs = self.needs and tuple(replace(need, turn=0) for need in self.needs if need.turn == turn)
        later = self.follow_ups[turn:]
        return replace(self, question=said.question, answers=said.answers, needs=needs, follow_ups=later)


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
    """The task's metrics after this step's answer. It is None with no answer to the user's last message,
    and `{}` with no gold answer."""
    observation: str = ""
    """What the policy was shown next."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The weighted change in each reward's score, by the reward's name."""
    turn: int = 0
    """The user's turn that it belongs to."""
    turn_grade: dict[str, float] | None = None
    """In a task with follow-ups, the metrics of that turn alone, if this step ended it."""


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
    def turn(self) -> int:
        """The user's turn that is being played: 0 is the question, and 1 the first follow-up."""
        if not self.steps:
            return 0
        last = self.steps[-1]
        return min(last.turn + (last.turn_grade is not None), len(self.task.follow_ups))

    @property
    def asked(self) -> Task:
        """The task as the current turn sets it. With no follow-ups, it is the task itself."""
        return self.task.at_turn(self.turn)

    @property
    def turn_results(self) -> list[CallResult]:
        """The results of the current turn's calls."""
        turn = self.turn
        return [result for step in self.steps if step.turn == turn for result in step.results]

    @property
    def turn_ends(self) -> list[Step]:
        """For each turn that has a `turn_grade`, the step that holds the latest."""
        return list({step.turn: step for step in self.steps if step.turn_grade is not None}.values())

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
    def open_needs(self) -> list[Need]:
        """The unmet needs of the current turn. No call can meet any other."""
        turn = self.turn
        return [need for need in self.unmet_needs if need.turn == turn]

    @property
    def answered(self) -> list[Step]:
        """The steps that answered the last message. There are two when a review revised the first."""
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
