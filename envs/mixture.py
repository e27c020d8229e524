"""A weighted mixture of environments: one policy trains on all, and is reported for each."""

import copy
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import cycle, islice
from typing import Any, Self

from reflectgym.envs import ToolEnv, env_class
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.episode import Stop, Task
from reflectgym.errors import InputError, check_choice, check_range
from reflectgym.io.cache import fingerprint
from reflectgym.tools.tool import Tool

MAX_TRAIN_TASKS = 200_000
_OF_THE_EPISODE = ("toolbox", "due", "steps_left", "scores")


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
        self._whole: dict[str, ToolEnv] = {}
        for name in self.settings.weights:
            kind = env_class(name)
            carves = {"hold_out": True} if any(f.name == "hold_out" for f in fields(kind.Settings)) else {}
            own = {**common, **carves, **self.settings.parts.get(name, {})}
            self._whole[name] = kind(split=None, rewards=self.rubric, retriever=self.retriever, **own)

    @property
    def most_steps(self) -> int:
        return max(part.most_steps for part in self._whole.values())

    def load_tasks(self, split: str) -> Sequence[Task]:
        vars(self).pop("_playing", None)
        self._parts: dict[str, ToolEnv] = {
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

    def with_settings(self, **changes: Any) -> Self:
        """The changes reach every part."""
        for name in changes:
            check_choice("A mixture's with_settings: name", name, [f.name for f in fields(EnvSettings)])
        other = self._with_parts(lambda part: part.with_settings(**changes))
        other.settings = super().with_settings(**changes).settings
        return other

    def with_tools(self, names: Collection[str], extra: Sequence[Tool] = ()) -> Self:
        """Each part offers those of the named tools that it has, or that `extra` holds."""

        def offered(part: ToolEnv) -> list[str]:
            known = {*part.tool_pool(part.tasks[0]), *(tool.spec.name for tool in extra)}
            return [name for name in names if name in known]

        found = {name for part in self._parts.values() for name in offered(part)}
        if missing := [name for name in names if name not in found]:
            raise InputError(f"The policy needs the tool {missing[0]}, which no part of the mixture has.")
        return self._with_parts(lambda part: part.with_tools(offered(part), extra))

    def end(self, stop: Stop) -> None:
        self._playing.end(stop)

    def close(self) -> None:
        if hasattr(self, "_playing"):
            self._playing.close()

    def __getattr__(self, name: str) -> Any:
        """After `reset`, the episode's state is that of the part that plays it."""
        if name in _OF_THE_EPISODE and "_playing" in vars(self):
            return getattr(self._playing, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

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

    def _with_parts(self, change: Callable[[ToolEnv], ToolEnv]) -> Self:
        other = copy.copy(self)
        vars(other).pop("_playing", None)
        other._whole = {name: change(part) for name, part in self._whole.items()}
        other._parts = {name: change(part) for name, part in self._parts.items()}
        return other

    def _start(self, task: Task) -> None:
        self.close()
        self._playing = self.begin(task)
        self.episode = self._playing.episode


def _tagged(task: Task, name: str) -> Task:
    # Two parts may use one tag, such as hops, for different things.
    tags = {f"{name} {tag}": value for tag, value in task.tags.items()}
    return replace(task, id=f"{name}/{task.id}", tags={"env": name, **tags})


def _of(tasks: Sequence[Task], name: str) -> list[Task]:
    return [task for task in tasks if task.tags["env"] == name]
