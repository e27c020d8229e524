"""Judging calculations against a worked solution, when other ways to its answer are just as good."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from reflectgym.episode import Need, Task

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
    operands: tuple[float, ...]
    value: float

    @classmethod
    def of(cls, expression: str, result: str) -> "Calculation":
        operands = re.findall(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", expression)
        return cls(tuple(sorted(_rounded(float(number)) for number in operands)), _rounded(float(result)))

    @classmethod
    def of_need(cls, need: Need) -> "Calculation":
        return cls.of(need.call.arguments["expression"], need.evidence or "")

    @property
    def returns_an_operand(self) -> bool:
        return abs(self.value) in self.operands

    @property
    def is_echo(self) -> bool:
        """`72`, `72*1` or `72+0`: nothing was worked out."""
        return self.returns_an_operand and sum(number not in (0, 1) for number in self.operands) < 2


class Working:
    """One episode's calculations. Only those on known numbers count, so a guess can't be dressed up."""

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
