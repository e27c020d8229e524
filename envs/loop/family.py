"""What a family of tasks tells the loop. Only `load_tasks` and some tools are required."""

import random
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from reflectgym.actions import Call
from reflectgym.envs.loop.context import write_plan
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.envs.loop.turns import TurnRules
from reflectgym.episode import CallResult, Episode, Need, Task, ToolSpec
from reflectgym.io.cache import stable_number
from reflectgym.rewards.grading.text import GRADER_VERSION, same_phrase
from reflectgym.rewards.metrics import same_value
from reflectgym.tools.calls import argument_problem
from reflectgym.tools.tool import Tool, ToolResult

QUOTED_WORDS = 8  # of a result, in a scripted reflection
_OFF_TOPIC = (
    "The ferry timetable changes on the first of the month.",
    "Store the paint in a cool, dry place.",
    "This page has been moved to the archive.",
)


class UngradedTask(Task):
    """A new question with no gold answer. Its episode gets no grade and no rewards."""


def is_graded(task: Task) -> bool:
    """Whether the task can be judged. Some tasks with no answers are, by their calls or the final state."""
    return not isinstance(task, UngradedTask)


def takes_any_answer(asked: Task) -> bool:
    """Whether a turn only leads up to a later one, as when the user has yet to give a detail."""
    return bool(asked.follow_ups) and not asked.answers


class TaskFamily:
    """The hooks that a subclass of `ToolEnv` can override. Only `load_tasks` and some tools are required.

    Each episode is played on its own shallow copy of the environment. So a hook can read `self.episode`,
    and what `episode_tools` assigns to `self` is private to that episode.
    """

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    """The dataclass of settings. Each of its fields becomes a key `env.NAME`."""
    metric: str = "success"
    """The key of `grade` that is the official metric. The answer reward reads it."""
    grade_names: tuple[str, ...] = ("success",)
    """The keys of `grade`. They are all 0 for an episode with no answer."""
    report_split: str = "test"
    """The split that a run is evaluated on."""
    answer_form: str = ""
    """A sentence for the prompt, which says what an answer looks like."""
    single_turn: bool = False
    """Whether an episode is one action, whose calls get no feedback."""
    cannot_pose: str | None = None
    """Why a question and an answer don't make a task here, if they don't. AutoAct needs them to."""
    patience: int | None = None
    """After how many wasted calls a policy is taught to answer with what it has. None is at the last step."""
    turn_rules: TurnRules = TurnRules()
    """When a turn ends, and what runs in it."""

    settings: EnvSettings
    """The values of `Settings`."""
    episode: Episode
    """The episode that is being played."""

    # Tasks

    def prepare(self) -> None:
        """Load what all splits share. This is called once, when `self.settings` is ready."""

    def load_tasks(self, split: str) -> Sequence[Task]:
        """Load the tasks of one split.

        Args:
            split: Usually `train`, `validation` or `test`.

        Returns:
            The tasks, each with an id of its own.

        Raises:
            InputError: There is no such split.
        """
        raise NotImplementedError

    def subset(self, tasks: Sequence[Task], limit: int) -> Sequence[Task]:
        """Choose the tasks to evaluate under `eval.limit`.

        Args:
            tasks: The whole split.
            limit: The most tasks to choose.

        Returns:
            A fixed sample. Files are often sorted by level or type, so their first rows would be biased.
        """
        return sorted(tasks, key=lambda task: stable_number("subset", task.question))[:limit]

    def describe_data(self) -> dict[str, Any]:
        """Say what else must be equal for two scores to be comparable. Extend it with `super()`.

        Returns:
            JSON values by name, which join the protocol.
        """
        return {"grader": GRADER_VERSION}

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        """Make a task from a question and an answer that a model wrote.

        Args:
            task_id: The id to give it.
            question: The question.
            answer: The answer to grade against.

        Returns:
            The task.

        Raises:
            ValueError: They don't make a task. The message says why.
        """
        return Task(task_id, question, (answer,))

    def question_extra(self, question: str) -> dict[str, Any]:
        """Give what the tools need in `task.extra`, for a new question such as that of `reflectgym ask`.

        Args:
            question: The question, which has no gold answer.

        Returns:
            The task's `extra`.

        Raises:
            InputError: This environment has no tools for a new question.
        """
        return {}

    def answer_words(self, task: Task) -> str:
        """Give the gold answer as a passage would state it.

        Args:
            task: The task.

        Returns:
            The answer's words. For a multiple-choice task that is the option's text, not its letter.
        """
        return task.answers[0]

    # Tools

    def shared_tools(self) -> Iterable[Tool]:
        """Make the tools that have no state. This is called once, however many episodes are played.

        Returns:
            The tools.
        """
        return ()

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        """Make the tools whose state is private to an episode. Assign that state anew here.

        Args:
            task: The task of the episode that is starting.

        Returns:
            The tools.
        """
        return ()

    def withheld_tools(self, task: Task) -> Collection[str]:
        """Name the tools of a searched pool that the retriever must never offer for a task.

        Args:
            task: The task.

        Returns:
            The tools' names.
        """
        return ()

    def argument_problem(self, spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
        """Check a call's arguments before it runs.

        Args:
            spec: The tool's document.
            arguments: The arguments, with any variables filled in.

        Returns:
            What is wrong, in words for the policy, or None.
        """
        return argument_problem(spec, arguments)

    def alternatives(self, call: Call) -> list[Call]:
        """Find other ways to make a call. Only a tool that has one can meet the fault `down`.

        Args:
            call: The call.

        Returns:
            Calls to other tools that do the same job.
        """
        return []

    def irrelevant_result(self, call: Call, generator: random.Random) -> str:
        """Write the result of a call that meets the fault `irrelevant`.

        Args:
            call: The call.
            generator: The source of any random choice.

        Returns:
            Text that is of no use for the task.
        """
        return generator.choice(_OFF_TOPIC)

    # Judging

    def grade(self, answer: str) -> dict[str, float]:
        """Grade an answer to `self.episode.task`.

        By default it must be one of the task's answers. Signs, decimal points and zeros count.
        In a task with follow-ups this is called for each turn, whose labels are in `self.episode.asked`.
        By default any answer passes a turn that has no gold answer, unless that turn is the last.

        Args:
            answer: The policy's answer.

        Returns:
            A number from 0 to 1 for each of `grade_names`, among which is `success`.
        """
        asked = self.episode.asked
        return {"success": takes_any_answer(asked) or any(same_phrase(answer, one) for one in asked.answers)}

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        """Judge a successful call.

        By default it meets every need whose evidence it brings, and at most one need for a call to be made.

        Args:
            open_needs: The current turn's needs that are not met yet, by their index in the task.
            call: The call.
            result: What the tool returned.

        Returns:
            The indexes of the needs that the call meets.
        """
        allowed = {index: need for index, need in open_needs.items() if need.allows(call.name)}
        found = [index for index, need in allowed.items() if need.evidence in result.evidence]
        made = [index for index, need in allowed.items() if need.evidence is None and _accepts(need, call)]
        return (*found, *made[:1])

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Excuse a successful call that met no need.

        Args:
            call: The call.
            result: What the tool returned.

        Returns:
            True if the labels can't judge the call. Otherwise it counts as wasted.
        """
        return False

    # Scripted play: the oracle, and the demonstrations of the warm start

    def gold_answer(self, task: Task) -> str:
        """Give the answer that scripted play writes.

        Args:
            task: The task, as the current turn sets it.

        Returns:
            An answer that `grade` accepts.
        """
        return "Done." if takes_any_answer(task) else task.answers[0]

    def oracle_call(self, need: Need) -> Call:
        """Choose the oracle's call for a need.

        Args:
            need: An open need.

        Returns:
            A call that meets it. It may use what only the labels know.
        """
        return need.call

    def can_be_met(self, need: Need) -> bool:
        """Say whether scripted play should try to meet a need.

        Args:
            need: An open need.

        Returns:
            False if no call can meet it, as when the corpus lacks its page.
        """
        return True

    def for_teaching(self, task: Task) -> Task:
        """Give a task as the warm start and the correction play it. RL and evaluation play it as it is.

        Args:
            task: A train task.

        Returns:
            The task, with any needs that are good enough to imitate but not to reward.
        """
        return task

    def can_demonstrate(self, task: Task) -> bool:
        """Say whether a task may be used for a demonstration.

        Args:
            task: The task.

        Returns:
            By default, whether its calls are labelled. Otherwise it would teach answering without a tool.
        """
        return task.needs is not None

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        """Choose a demonstration's next call, which a policy must be able to imitate.

        Args:
            open_needs: The needs that are not met yet.
            seen: The question and the results so far.

        Returns:
            A call whose arguments come only from `seen`, or None to pass over this task.
        """
        return next(
            (need.call for need in open_needs if _comes_from(need.call.arguments, seen.lower())), None
        )

    def likely_misses(self, seen: str) -> Sequence[Call]:
        """List calls that a policy might well make next, so that demonstrations show recovery from them.

        Args:
            seen: The question and the results so far.

        Returns:
            Valid calls that meet no open need.
        """
        return ()

    def found_in(self, result: CallResult) -> str:
        """Say what a successful call gave, for a scripted reflection.

        Args:
            result: The call and its result.

        Returns:
            A few words that can follow "It gives". By default they are the start of the result.
        """
        return " ".join(result.text.split(maxsplit=QUOTED_WORDS)[:QUOTED_WORDS])[:80].rstrip(".") or "no text"

    def sought_by(self, call: Call) -> str:
        """Say what a scripted call is for, in the reflection before it.

        Args:
            call: The call.

        Returns:
            A few words that can follow "I still need".
        """
        return f"the result of {call.name}"

    def thought(self, call: Call) -> str:
        """Write the thought that comes before a scripted call.

        Args:
            call: The call.

        Returns:
            A short sentence.
        """
        return f"I will call {call.name}."

    def closing_thought(self, task: Task) -> str:
        """Write the thought that comes before a scripted answer.

        Args:
            task: The task.

        Returns:
            A short sentence.
        """
        return "I can answer."

    def plan(self, question: str) -> str:
        """Write the plan that starts a scripted episode under `env.context=full`.

        Args:
            question: The question, which is all that the plan may draw on.

        Returns:
            The text between the plan's tags.
        """
        names = dict.fromkeys(re.findall(r"(?<= )[A-Z]\w+(?: [A-Z]\w+)*", question))
        return write_plan("do the task", list(names)[:4], "an answer", ["use the tools", "answer"])


def _accepts(need: Need, call: Call) -> bool:
    accepted = need.accepted or {name: [value] for name, value in need.call.arguments.items()}
    return call.arguments.keys() == accepted.keys() and all(
        any(same_value(call.arguments[name], value) for value in values) for name, values in accepted.items()
    )


def _comes_from(value: Any, seen: str) -> bool:
    if isinstance(value, dict | list):
        return all(_comes_from(item, seen) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool) or str(value).lower() in seen
