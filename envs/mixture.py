"""A weighted mixture of environments: one policy trains on all, and is reported for each."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import cycle, islice
from typing import Any, Self

from reflectgym.envs.factory import env_class
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.episode import Stop, Task
from reflectgym.errors import InputError, check_choice, check_range
from reflectgym.io.cache import fingerprint
from reflectgym.tools.tool import Tool

MAX_TRAIN_TASKS = 200_000


@dataclass
class MixtureSettings(EnvSettings):
    """The settings of a mixture. Those of the loop reach every part."""

    weights: dict[str, float] = field(default_factory=dict)
    """Each environment's share of the train tasks, by its name."""
    parts: dict[str, Any] = field(default_factory=dict)
    """Settings for one environment alone, by its name."""
    max_steps: int = 0
    """The most steps in an episode. 0 leaves each part its own default."""
    tool_timeout: float = 0.0
    """The seconds that one call may take. 0 leaves each part its own default."""
    result_chars: int = 0
    """The length from which a result is summarised. 0 leaves each part its own default."""
    k: int = 0
    """The most tools to offer. 0 leaves each part its own default."""

    def __post_init__(self) -> None:
        """The common settings are checked by each part."""
        if not self.weights:
            raise InputError("Name a mixture's parts, such as env.weights.toolworld=1 env.weights.gsm8k=2.")
        for name, weight in self.weights.items():
            check_range(f"env.weights.{name}", weight, 1e-6, 1e6)
        for name in self.parts:
            check_choice("env.parts", name, self.weights)


class Mixture(ToolEnv):
    """Several environments as one. Its `test` split holds the split that each part reports on."""

    Settings = MixtureSettings
    settings: MixtureSettings
    cannot_pose = "it holds several kinds of task"
    _part: ToolEnv | None = None  # the started copy of a part, which plays this episode

    def prepare(self) -> None:
        ours = {setting.name: getattr(self.settings, setting.name) for setting in fields(EnvSettings)}
        common = {name: value for name, value in ours.items() if value != 0}
        self._whole: dict[str, ToolEnv] = {}
        for name in self.settings.weights:
            kind = env_class(name)
            carves = {"hold_out": True} if any(f.name == "hold_out" for f in fields(kind.Settings)) else {}
            own = {**common, **carves, **self.settings.parts.get(name, {})}
            self._whole[name] = kind(split=None, rewards=self.rubric, retriever=self.retriever, **own)

    @property
    def most_steps(self) -> int:
        return max(part.most_steps for part in self._parts.values())

    @property
    def has_follow_ups(self) -> bool:
        return any(part.has_follow_ups for part in self._parts.values())

    def load_tasks(self, split: str) -> Sequence[Task]:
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

    def with_question(self, question: str) -> ToolEnv:
        """A question doesn't say whose tools it is for, so only a mixture of one part can take it."""
        part, *others = self._parts.values()
        if others:
            raise InputError(
                "The parts of a mixture have different tools, so name the one to ask: "
                f"{' or '.join(f'env={name}' for name in self._parts)}."
            )
        return part.with_question(question)

    @property
    def has_system_prompt(self) -> bool:
        return any(part.has_system_prompt for part in self._parts.values())

    def prompt_instructions(self) -> str:
        """The instructions that all parts share. Where they differ, ask `begin(task)` for a task's."""
        text, *others = {part.prompt_instructions() for part in self._parts.values()}
        if others:
            raise InputError(
                "The parts of this mixture have different instructions, so name one of them: "
                f"{' or '.join(f'env={name}' for name in self._parts)}."
            )
        return text

    def begin(self, task: Task) -> ToolEnv:
        return self._parts[task.tags["env"]].begin(task)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return self._part.step(action) if self._part else super().step(action)

    def end(self, stop: Stop) -> None:
        assert self._part is not None, "No episode has begun."
        self._part.end(stop)

    def close(self) -> None:
        if self._part:
            self._part.close()

    def for_teaching(self, task: Task) -> Task:
        return self._parts[task.tags["env"]].for_teaching(task)

    def can_demonstrate(self, task: Task) -> bool:
        return self._parts[task.tags["env"]].can_demonstrate(task)

    def tool_pool(self, task: Task) -> Mapping[str, Tool]:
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
        other = self._unstarted_copy()
        other._whole = {name: change(part) for name, part in self._whole.items()}
        other._parts = {name: change(part) for name, part in self._parts.items()}
        return other

    def _start(self, task: Task) -> None:
        self.close()
        self._part = self.begin(task)
        self.episode, self._playing = self._part.episode, self._part._playing

    def _forget_episode(self) -> None:
        super()._forget_episode()
        self._part = None


def _tagged(task: Task, name: str) -> Task:
    # Two parts may use one tag, such as hops, for different things.
    tags = {f"{name} {tag}": value for tag, value in task.tags.items()}
    return replace(task, id=f"{name}/{task.id}", tags={"env": name, **tags})


def _of(tasks: Sequence[Task], name: str) -> list[Task]:
    return [task for task in tasks if task.tags["env"] == name]
