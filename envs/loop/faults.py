"""Seeded faults for a policy to recover from. A faulted call never runs, so it changes nothing."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, Literal, get_args

from reflectgym.episode import Status
from reflectgym.errors import InputError
from reflectgym.io.cache import stable_number
from reflectgym.settings import Section, Share

FaultKind = Literal["timeout", "rate_limit", "empty", "irrelevant", "down"]
STATUS_OF_FAULT = {
    "timeout": Status.TIMEOUT,
    "rate_limit": Status.RATE_LIMITED,
    "empty": Status.OK,
    "irrelevant": Status.OK,
    "down": Status.UNAVAILABLE,
}
# Faulted steps are free, so faults must run out for an episode to be sure to end.
MAX_FAULTS_PER_STEP_ALLOWED = 3


@dataclass
class FaultSettings(Section):
    """Faults to inject into valid calls, so that a policy learns to recover from them."""

    section: ClassVar[str] = "env.faults"

    rate: Share = 0.0
    """The chance that a valid call meets a fault."""
    seed: int = 0
    """The seed of the faults. It is not the run's, so that all runs meet the same faults."""
    kinds: list[FaultKind] = field(default_factory=lambda: list(get_args(FaultKind)))
    """The kinds of fault to draw from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kinds:
            raise InputError("env.faults.kinds is empty. To turn faults off, set env.faults.rate=0.")


class Faults:
    """One episode's faults. They depend on seed, task, tool and attempt, so a group meets the same ones."""

    def __init__(self, settings: FaultSettings, task_id: str, max_steps: int) -> None:
        self.settings, self.task_id = settings, task_id
        self.down: set[str] = set()
        self._attempts: Counter[str] = Counter()
        self._left = MAX_FAULTS_PER_STEP_ALLOWED * max_steps

    def draw(self, tool: str, replaceable: bool) -> tuple[str, random.Random] | None:
        """The fault that this attempt meets, if any, and a generator for its details."""
        self._attempts[tool] += 1
        generator = random.Random(stable_number(self.settings.seed, self.task_id, tool, self._attempts[tool]))
        kinds = [kind for kind in self.settings.kinds if kind != "down" or replaceable]
        if generator.random() >= self.settings.rate or not kinds or not self._left:
            return None
        self._left -= 1
        kind = generator.choice(kinds)
        if kind == "down":
            self.down.add(tool)
        return kind, generator
