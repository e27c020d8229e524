"""GSM8K: grade-school word problems, with a calculator."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.data.env import DataEnv, DataSettings, files_by_split, read_rows, text_field
from reflectgym.envs.data.splits import preferred
from reflectgym.envs.loop.family import is_graded
from reflectgym.episode import Need, Task
from reflectgym.io.hub import hub_snapshot
from reflectgym.rewards.grading.numbers import same_number, stated_number
from reflectgym.tools.library.calculator import calculator_tool
from reflectgym.tools.tool import Tool, ToolResult

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_COUNTING = "one two three four five six seven eight nine ten eleven twelve"
_NUMBERS_OF_WORD: dict[str, tuple[float, ...]] = {
    **{word: (number,) for number, word in enumerate(_COUNTING.split(), 1)},
    "half": (1, 2, 0.5),
    "third": (1, 3),
    "quarter": (1, 4, 0.25),
    "twice": (2,),
    "double": (2,),
    "thrice": (3,),
    "triple": (3,),
    "dozen": (12,),
    "week": (7,),
    "hour": (60,),
    "year": (12,),
}


@dataclass(frozen=True)
class Calculation:
    """A calculation's numbers and its value. The order of the numbers and the operators are ignored."""

    operands: tuple[float, ...]
    value: float

    @classmethod
    def of(cls, expression: str, result: str) -> "Calculation":
        """Read a calculation from the calculator's input and output."""
        operands = re.findall(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", expression)
        return cls(tuple(sorted(_rounded(float(number)) for number in operands)), _rounded(float(result)))

    @classmethod
    def of_need(cls, need: Need) -> "Calculation":
        """The calculation that a need asks for."""
        return cls.of(need.call.arguments["expression"], need.evidence or "")

    @property
    def returns_an_operand(self) -> bool:
        """Whether its value is one of its own numbers."""
        return abs(self.value) in self.operands

    @property
    def is_echo(self) -> bool:
        """Whether nothing was worked out, as in `72`, `72*1` or `72+0`."""
        return self.returns_an_operand and sum(number not in (0, 1) for number in self.operands) < 2


class Working:
    """One episode's calculations. Only those on known numbers count, so a guess earns nothing."""

    def __init__(self, task: Task) -> None:
        self.gold = [Calculation.of_need(need) for need in task.needs or ()]
        numerator, _, denominator = task.answers[0].partition("/")
        self.answer = _rounded(float(numerator) / float(denominator or 1))
        self.done: set[Calculation] = set()
        self.known = _numbers_given(task.question)
        results: set[float] = set()
        for step in self.gold:
            # What a solution uses without working it out, such as 16 ounces in a pound.
            self.known.update(set(step.operands) - results)
            results.add(abs(step.value))

    def record(self, calculation: Calculation, open_needs: Mapping[int, Need]) -> tuple[int, ...]:
        """The needs met: the step with this value, or all that are left once the answer is reached."""
        if calculation.is_echo or calculation in self.done or not self.known.issuperset(calculation.operands):
            return ()
        self.done.add(calculation)
        self.known.add(abs(calculation.value))
        if calculation.returns_an_operand and calculation not in self.gold:
            return ()
        steps = [index for index in open_needs if self.gold[index] == calculation]
        steps = steps or [index for index in open_needs if self.gold[index].value == calculation.value]
        if calculation.value == self.answer and all(index == len(self.gold) - 1 for index in steps):
            return tuple(open_needs)
        return tuple(steps[:1])


def _numbers_given(question: str) -> set[float]:
    numbers = [float(number.replace(",", "")) for number in re.findall(_NUMBER, question)]
    for percent in map(float, re.findall(r"(\d+(?:\.\d+)?) ?(?:%|percent)", question)):
        numbers += [1, 100, 0.01, percent / 100, 1 + percent / 100, 1 - percent / 100]
    for word in re.findall(r"[a-z]+", question.lower()):
        numbers += _NUMBERS_OF_WORD.get(word.removesuffix("s"), ())
    return set(map(_rounded, numbers))


def _rounded(number: float) -> float:
    return float(f"{number:.10g}") if math.isfinite(number) else number


CALCULATOR = "calculator"
REVISION = "740312add88f781978c0658806c59bc2815b9866"
LAYOUT = "GSM8K's fields: question, and an answer that ends in #### and a number"


@dataclass
class GSM8KSettings(DataSettings):
    """The settings of GSM8K."""

    max_steps: int = 12
    """The most steps in an episode."""


class GSM8K(DataEnv):
    """Word problems with a calculator. The needs are the calculations of the published solution."""

    Settings = GSM8KSettings
    answer_form = "Answer with one number."

    def download(self) -> Path:
        return hub_snapshot("openai/gsm8k", ["main/*"], REVISION) / "main"

    def read(self, path: Path) -> dict[str, list[Task]]:
        splits = {}
        for split, files in files_by_split(path, {"train": "train", "test": "test"}).items():
            files = preferred(
                files, lambda name: "socratic" not in name, "Socratic files repeat the problems"
            )
            tasks = read_rows(files, _task, LAYOUT)
            splits[split] = [replace(task, id=f"{split}-{index}") for index, task in enumerate(tasks)]
        return splits

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        if (number := stated_number(answer)) is None:
            raise ValueError("its answer is not one number")
        return Task(task_id, question, (_written(number),))

    def shared_tools(self) -> Iterable[Tool]:
        return [calculator_tool()]

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        if is_graded(task):
            self.working = Working(task)
        return ()

    def grade(self, answer: str) -> dict[str, float]:
        task = self.episode.task
        return {"success": same_number(answer, task.answers[0], task.question)}

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        if call.name != CALCULATOR:
            return ()
        return self.working.record(Calculation.of(call.arguments["expression"], result.text), open_needs)

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Any real calculation may belong to another valid solution, and other tools have no labels."""
        if call.name != CALCULATOR:
            return True
        return not Calculation.of(call.arguments["expression"], result.text).is_echo

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        return open_needs[0].call

    def can_demonstrate(self, task: Task) -> bool:
        """The solution's last calculation must give the answer."""
        return bool(task.needs) and same_number((task.needs or ())[-1].evidence or "", task.answers[0]) == 1

    def thought(self, call: Call) -> str:
        if call.name != CALCULATOR:
            return super().thought(call)
        lead_ins = self.episode.task.extra["lead_ins"]
        return lead_ins.get(call.arguments.get("expression")) or "I will work it out."


def _task(row: dict[str, Any]) -> Task:
    solution, marker, final = text_field(row, "answer").rpartition("####")
    if not marker or (answer := stated_number(final)) is None:
        raise ValueError("its answer does not end in #### and a number")
    needs: dict[Calculation, Need] = {}
    lead_ins = {}
    for before, expression, result in re.findall(
        r"(?m)(.*?)<<([^<>=]*)=(-?[\d.]+(?:e-?\d+)?)>>[\d.,]*", solution
    ):
        calculation = Calculation.of(expression, result)
        if not calculation.is_echo and calculation not in needs:
            needs[calculation] = Need(Call(CALCULATOR, {"expression": expression}), evidence=result)
            lead_ins[expression] = _thought(before)
    question = text_field(row, "question")
    return Task(
        "", question, (_written(answer),), tuple(needs.values()) or None, extra={"lead_ins": lead_ins}
    )


def _written(number: Fraction) -> str:
    """As a decimal, where that is exact."""
    decimal = Decimal(number.numerator) / number.denominator
    return str(decimal if decimal == number else number)


def _thought(lead_in: str) -> str:
    """The solution's words up to a result, as in "She sold 48/2 = ?"."""
    words = lead_in.strip().rstrip("=$ ")
    return f"{words} = ?" if any(map(str.isalnum, words)) else ""
