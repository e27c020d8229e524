"""The tasks of RL: their default order, and how each has gone so far."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reflectgym.episode import Task
from reflectgym.io.cache import stable_number


class Schedule:
    """Shuffled passes over the tasks, without end.

    Args:
        tasks: The train tasks.
        seed: The seed of the shuffles.
        last: Tasks that end the first pass, because the policy has been trained on them already.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, last: Collection[Task] = ()) -> None:
        self.tasks, self.position = tasks, 0
        self._generator = random.Random(stable_number(seed, "schedule"))
        shown = {id(task) for task in last}
        self._order = sorted(self._shuffled(), key=lambda task: id(task) in shown)

    def __iter__(self) -> Iterator[Task]:
        return self

    def __next__(self) -> Task:
        while self.position >= len(self._order):
            self._order += self._shuffled()
        self.position += 1
        return self._order[self.position - 1]

    def _shuffled(self) -> list[Task]:
        return self._generator.sample(list(self.tasks), len(self.tasks))


class Outcome(NamedTuple):
    """How one group of a task went."""

    step: int
    """The step of RL that played it, from 1."""
    success: float
    """The share of its episodes that succeeded."""
    mean_return: float
    """The mean of their returns."""


@dataclass(frozen=True)
class History:
    """What `next_tasks` is given."""

    count: int
    """How many tasks to return."""
    tasks: Sequence[Task]
    """The train tasks to choose from."""
    outcomes: Mapping[str, Sequence[Outcome]]
    """By a task's id, each of its groups so far, oldest first. A task that was never played is absent."""
    schedule: Iterator[Task]
    """The default order. `next(history.schedule)` goes on from the last task that was taken."""
    step: int
    """The step that is about to be played, from 1."""
    steps: int
    """`train.steps`."""
    random: random.Random
    """A generator that is seeded for this choice."""
