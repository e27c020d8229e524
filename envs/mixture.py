"""A weighted mixture of environments: one policy trains on all, and is reported for each."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import cycle, islice
from typing import Any

from reflectgym.cache import fingerprint
from reflectgym.envs import ToolEnv, env_class
from reflectgym.envs.settings import EnvSettings
from reflectgym.episode import Task
from reflectgym.errors import InputError, check_choice, check_range

MAX_TRAIN_TASKS = 200_000


@dataclass
class MixtureSettings(EnvSettings):
    weights: dict[str, float] = field(default_factory=dict)  # each environment's share of the train tasks
    parts: dict[str, Any] = field(default_factory=dict)  # settings for one environment alone
    # Parts have defaults of their own for these, which 0 leaves in place.
    max_steps: int = 0
    tool_timeout: float = 0
    result_chars: int = 0
    k: int = 0

    def __post_init__(self) -> None:
        """The common settings are checked by each part."""
        if not self.weights:
            raise InputError("Name a mixture's parts, such as env.weights.toolworld=1 env.weights.gsm8k=2.")
        for name, weight in self.weights.items():
            check_range(f"env.weights.{name}", weight, 1e-6, 1e6)
        for name in self.parts:
            check_choice("env.parts", name, self.weights)


class Mixture(ToolEnv):
    """Its `test` split holds what each part reports on."""

    Settings = MixtureSettings
    cannot_pose = "it holds several kinds of task"

    def prepare(self) -> None:
        ours = asdict(self.settings)
        common = {setting.name: ours[setting.name] for setting in fields(EnvSettings) if ours[setting.name]}
        self._whole = {}
        for name in self.settings.weights:
            kind = env_class(name)
            carves = {"hold_out": True} if any(f.name == "hold_out" for f in fields(kind.Settings)) else {}
            own = {**common, **carves, **self.settings.parts.get(name, {})}
            self._whole[name] = kind(split=None, rewards=self.rubric, retriever=self.retriever, **own)

    @property
    def most_steps(self) -> int:
        return max(part.most_steps for part in self._whole.values())

    def load_tasks(self, split: str) -> Sequence[Task]:
        self._parts = {
            name: part.with_split(part.report_split if split == "test" else split)
            for name, part in self._whole.items()
        }
        tasks = {name: [_tagged(task, name) for task in part.tasks] for name, part in self._parts.items()}
        if split == "train":
            weights = self.settings.weights
            # Small parts repeat, until the largest part is used whole.
            scale = max(len(tasks[name]) / weight for name, weight in weights.items())
            scale = min(scale, MAX_TRAIN_TASKS / sum(weights.values()))
            for name, weight in weights.items():
                random.Random(0).shuffle(tasks[name])
                tasks[name] = list(islice(cycle(tasks[name]), max(1, round(scale * weight))))
        return [task for part in tasks.values() for task in part]

    def subset(self, tasks: Sequence[Task], limit: int) -> Sequence[Task]:
        """The limit holds for each part, so that each is scored on the tasks it would be scored on alone."""
        return [task for name, part in self._parts.items() for task in part.subset(_of(tasks, name), limit)]

    def begin(self, task: Task) -> ToolEnv:
        return self._parts[task.tags["env"]].begin(task)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return self._playing.step(action) if hasattr(self, "_playing") else super().step(action)

    def can_demonstrate(self, task: Task) -> bool:
        return self._parts[task.tags["env"]].can_demonstrate(task)

    def tool_pool(self, task: Task) -> Mapping[str, Any]:
        return self._parts[task.tags["env"]].tool_pool(task)

    def protocol(self, tasks: Sequence[Task]) -> dict[str, Any]:
        parts = {name: part.protocol(_of(tasks, name)) for name, part in self._parts.items()}
        return {
            "env": self.name,
            "split": self.split,
            "data_fingerprint": fingerprint(part["data_fingerprint"] for part in parts.values()),
            "weights": self.settings.weights,
            "parts": parts,
        }

    def identity(self, tasks: Sequence[Task]) -> dict[str, Any]:
        parts = {name: part.identity(_of(tasks, name)) for name, part in self._parts.items()}
        return {**self.protocol(tasks), "parts": parts}

    def _start(self, task: Task) -> None:
        self._playing = self.begin(task)
        self.episode = self._playing.episode


def _tagged(task: Task, name: str) -> Task:
    # Two parts may use one tag, such as hops, for different things.
    tags = {f"{name} {tag}": value for tag, value in task.tags.items()}
    return replace(task, id=f"{name}/{task.id}", tags={"env": name, **tags})


def _of(tasks: Sequence[Task], name: str) -> list[Task]:
    return [task for task in tasks if task.tags["env"] == name]
