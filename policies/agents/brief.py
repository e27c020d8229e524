"""A task's brief: its name, its description and a few examples. It is all that AutoAct is told."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from reflectgym.actions import Call, Reflection, parse_action, write_action
from reflectgym.envs import ToolEnv
from reflectgym.episode import CallResult, Due, Episode, Status, Step, Task
from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint
from reflectgym.io.yaml_files import read_yaml_values

_BUILT_IN = {"scienceqa": "scienceqa", "gsm8k": "gsm8k"}
_BUILT_IN |= dict.fromkeys(("hotpotqa", "musique", "qa"), "multi_hop")
_STRICT = with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))


@_STRICT
@dataclass(frozen=True)
class WorkedStep:
    """One call of a worked example, with its result."""

    thought: str
    tool: str
    arguments: dict[str, Any]
    result: str
    planned: str | None = None
    """For ReWOO: the tool and its arguments as written before any result, with #E1 for the first."""


@_STRICT
@dataclass(frozen=True)
class Example:
    """A question and its answer. With steps, it is a worked example."""

    question: str
    answer: str
    steps: tuple[WorkedStep, ...] = ()  # these make it a worked example
    reasoning: str = "The results give the answer."  # from the facts to the answer
    review: str = "The results support the answer."

    def episode(self, session: ToolEnv) -> Episode:
        """The example as an episode, as if it had been played in this environment."""
        steps = []
        for step in self.steps:
            call = Call(step.tool, step.arguments)
            observation = f"Result: {step.result}"
            action = parse_action(write_action(thought=step.thought, calls=[call]))
            results = (CallResult(call, Status.OK, step.result),)
            steps.append(Step(action, results=results, observation=observation))
        action = parse_action(write_action(thought=self.reasoning, answer=self.answer))
        steps.append(Step(action, grade={"success": 1}))
        if session.settings.reflection == "final":
            review = write_action(reflection=Reflection("right", text=self.review))
            steps.append(Step(parse_action(review), Due.REVIEW))
        return Episode(Task("example", self.question), steps=steps)


@_STRICT
@dataclass(frozen=True)
class Brief:
    """A task's name, its description and a few examples."""

    name: str
    description: str
    examples: tuple[Example, ...]

    @property
    def fingerprint(self) -> str:
        """A digest of the brief's content."""
        return fingerprint([asdict(self)])

    def posed(self, env: ToolEnv, example: Example) -> Task:
        """An example as a task of this environment."""
        try:
            return env.pose("example", example.question, example.answer)
        except ValueError as error:
            raise InputError(
                f"The brief's example {example.question!r:.60} can't be used: {error}."
            ) from error

    def worked(self, session: ToolEnv) -> list[Example]:
        """The worked examples whose tools are on offer, with questions as the environment words them."""
        return [
            replace(example, question=self.posed(session, example).question)
            for example in self.examples
            if example.steps and all(step.tool in session.toolbox.candidates for step in example.steps)
        ]


def read_brief(path: Path) -> Brief:
    """Read a brief from a YAML file."""
    documents = read_yaml_values(path, text_keys=("question", "answer", "result"))
    try:
        brief = TypeAdapter(Brief).validate_python(documents[0] if len(documents) == 1 else None)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path}: {'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}. "
            "A brief has a name, a description, and examples that each have a question and an answer."
        ) from None
    if not brief.examples:
        raise InputError(f"{path} has no examples. Give at least one question with its answer.")
    return brief


@cache
def built_in_brief(env: str) -> Brief | None:
    """The brief that comes with a built-in environment, if it has one."""
    return (
        read_brief(Path(__file__).with_name("briefs") / f"{_BUILT_IN[env]}.yaml")
        if env in _BUILT_IN
        else None
    )
