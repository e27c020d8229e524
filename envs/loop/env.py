"""`ToolEnv`: the Gymnasium interface to a family of tasks. A `Session` plays each of its episodes."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np

from reflectgym.envs.loop.catalog import Catalog, by_name
from reflectgym.envs.loop.context import built_in_instructions
from reflectgym.envs.loop.family import TaskFamily, UngradedTask
from reflectgym.envs.loop.session import Session
from reflectgym.envs.loop.sharing import SharingGuard
from reflectgym.envs.loop.space import AnyText
from reflectgym.envs.loop.toolbox import Toolbox
from reflectgym.envs.loop.turns import check_follow_ups
from reflectgym.episode import Due, Episode, Stop, Task
from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint, stable_number
from reflectgym.retrievers import RetrieverSettings
from reflectgym.rewards import RewardSettings, Rubric
from reflectgym.rewards.grading.text import GRADER_VERSION
from reflectgym.settings import read_settings
from reflectgym.tools.state.objects import hook_tools
from reflectgym.tools.tool import Tool


class ToolEnv(TaskFamily, gym.Env[str, str]):
    """A Gymnasium environment over text, in which a policy calls tools to do a task.

    An action is a reflection on the last result, a thought, and then calls or the answer.
    To add tasks of your own, subclass this and override the hooks that it inherits from `TaskFamily`.

    Args:
        split: The split to play. None is the split that the environment reports on.
        rewards: A rubric, or the settings of rewards by name, which change the default ones.
        retriever: The retriever that searches tools and passages, by name or by its settings.
        render_mode: Always None. Gymnasium passes it.
        **settings: Values for the fields of the class's `Settings`.

    Raises:
        InputError: A setting, the data or a tool can't be used.
    """

    split: str
    """The name of the split that is played."""
    tasks: Sequence[Task]
    """The tasks of that split."""

    _tool_catalog = Catalog()
    _most_turns = 1
    _playing: Session

    def __init__(
        self,
        split: str | None = "train",
        rewards: Rubric | Mapping[str, Any] | None = None,
        retriever: RetrieverSettings | Mapping[str, Any] | str = "bm25",
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        self._forget_episode()  # A run initialises a copy of the user's instance again.
        self.observation_space, self.action_space = AnyText(), AnyText()
        self.name = type(self).__name__.lower()
        self.settings = read_settings(self.Settings, settings, "env")
        self.settings = replace(self.settings, max_steps=self.settings.step_limit())
        if self.single_turn:
            self.settings = replace(self.settings, reflection="off")
        retriever = {"name": retriever} if isinstance(retriever, str) else retriever
        self.retriever = read_settings(RetrieverSettings, retriever, "retriever")
        self.rubric = (
            rewards if isinstance(rewards, Rubric) else _rubric(rewards or {}, self.settings.reflection)
        )
        self.prepare()
        self._open_split(split or self.report_split)
        self._sharing_guard = SharingGuard(self._unstarted_copy())

    # Playing

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: Seeds the choice of tasks.
            options: `{"task_id": ID}` chooses the task. Otherwise it is drawn at random.

        Returns:
            The prompt, and an info dictionary with `task_id`.

        Raises:
            InputError: The split has no task with that id.
        """
        super().reset(seed=seed)
        task_id = (options or {}).get("task_id")
        if task_id is None:
            task = self.tasks[int(self.np_random.integers(len(self.tasks)))]
        elif (found := self._by_id.get(str(task_id))) is None:
            raise InputError(
                f"The {self.split} split has no task {task_id}. Its first is {self.tasks[0].id}."
            )
        else:
            task = found
        self._start(task)
        return self.episode.prompt, {"task_id": task.id}

    def begin(self, task: Task) -> "ToolEnv":
        """Start an episode on a private copy, so that many episodes can be played side by side.

        Args:
            task: The task to play.

        Returns:
            The started copy. Its `episode.prompt` is the first observation.
        """
        other = self._unstarted_copy()
        # A shared generator would make an episode's draws depend on those before it.
        other.np_random = np.random.default_rng(stable_number("episode", task.id))
        other._start(task)
        return other

    def restart(self) -> None:
        """Start this episode's task again, with fresh tools."""
        self._start(self.episode.task)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play one action.

        Args:
            action: The text that the policy wrote. Any text is allowed.

        Returns:
            The observation, the reward, whether the policy answered, whether the episode was cut short,
            and an info dictionary. That has `task_id` and `rewards`, and at the end `stop` and `metrics`.

        Raises:
            gymnasium.error.ResetNeeded: The episode is over or has not begun.
        """
        if not hasattr(self, "_playing") or self.episode.stop:
            raise gym.error.ResetNeeded("The episode is over or has not begun. Call reset().")
        step = self._playing.step(action)
        if stop := self.episode.stop:
            self.end(stop)
        info: dict[str, Any] = {"task_id": self.episode.task.id, "rewards": dict(step.rewards)}
        if stop:
            info.update(stop=stop.value, metrics=dict(self.episode.metrics))
        answered = stop == Stop.ANSWERED
        return step.observation, sum(step.rewards.values(), 0.0), answered, bool(stop) and not answered, info

    def end(self, stop: Stop) -> None:
        """End the episode and record its metrics. A policy calls this when it runs out of tokens.

        Args:
            stop: Why the episode ends.
        """
        self._playing.end(stop)

    def close(self) -> None:
        """Close what this episode's tools opened. An episode that ends does so itself."""
        self._close_session()

    @property
    def due(self) -> Due:
        """What the next action owes besides its move: a reflection, a review or nothing."""
        return self._playing.due

    @property
    def steps_left(self) -> int:
        """The steps that this episode may still take, until the user writes again."""
        return self._playing.steps_left

    @steps_left.setter
    def steps_left(self, steps: int) -> None:
        self._playing.steps_left = steps

    @property
    def scores(self) -> dict[str, float]:
        """Each reward's score of the episode so far."""
        return self._playing.scores

    @property
    def toolbox(self) -> Toolbox:
        """This episode's tools, and the results of its calls."""
        return self._playing.toolbox

    # Changed copies

    def with_split(self, split: str) -> Self:
        """Make a copy that plays another split. The data is not read again.

        Args:
            split: The split's name.

        Returns:
            The copy.

        Raises:
            InputError: There is no such split, or it is empty.
        """
        other = self._unstarted_copy()
        other._open_split(split)
        return other

    def with_tasks(self, tasks: Sequence[Task]) -> Self:
        """Make a copy that plays other tasks with the same tools.

        Args:
            tasks: The tasks, usually some of this environment's own.

        Returns:
            The copy.
        """
        other = self._unstarted_copy()
        other._set_tasks(tasks)
        return other

    def with_question(self, question: str) -> "ToolEnv":
        """Make a copy whose one task asks a new question, which has no gold answer.

        Its episode uses the real tools. It is not graded, so it has no rewards and no `success` metric.

        Args:
            question: The text of the task.

        Returns:
            The copy. `policy.play(copy, copy.tasks)` plays the question.

        Raises:
            InputError: The question is blank, or this environment's tools need more than a question.
        """
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"A question must be text that is not blank, not {question!r:.40}.")
        task = UngradedTask("question", question.strip(), extra=self.question_extra(question.strip()))
        other = self.with_tasks([task])
        try:
            other.begin(task).close()
        except (LookupError, TypeError) as error:
            raise InputError(
                f"{self.name} can't start on a new question ({type(error).__name__}: {error}). Such a task "
                "has no answers or needs, and its extra is what the method question_extra returns."
            ) from error
        return other

    def with_settings(self, **changes: Any) -> Self:
        """Make a copy with other settings of the loop, such as `max_steps`. The data is not read again.

        Args:
            **changes: The new values.

        Returns:
            The copy.

        Raises:
            InputError: A value is not allowed, or `data` is among the changes.
        """
        other = self._unstarted_copy()
        kept = {setting.name: getattr(self.settings, setting.name) for setting in fields(self.settings)}
        fixed = {"reflection": "off"} if self.single_turn else {}
        other.settings = read_settings(self.Settings, kept | changes | fixed, "env")
        if getattr(other.settings, "data", None) != kept.get("data"):
            raise InputError("with_settings doesn't read data. Make a new environment for another env.data.")
        return other

    def with_tools(self, names: Collection[str], extra: Sequence[Tool] = ()) -> Self:
        """Make a copy that offers only some tools.

        Args:
            names: The tools to offer.
            extra: Tools to use for the names that this environment lacks.

        Returns:
            The copy.

        Raises:
            InputError: A name is neither among the environment's tools nor in `extra`.
        """
        own = self.tool_pool(self.tasks[0])
        added = {tool.spec.name: tool for tool in extra if tool.spec.name not in own}
        if missing := [name for name in names if name not in own and name not in added]:
            raise InputError(f"The policy needs the tool {missing[0]}, which {self.name} doesn't have.")
        other = self.with_settings(k=max(self.settings.k, len(names)))
        other._tool_catalog = self._tool_catalog.narrowed(names, added)
        return other

    # Describing

    @property
    def shared(self) -> Mapping[str, Tool]:
        """The tools that all episodes share, by name."""
        return self._tool_catalog.shared

    @property
    def most_steps(self) -> int:
        """The step limit of the longest episode."""
        return self.settings.max_steps * self._most_turns

    @property
    def has_follow_ups(self) -> bool:
        """Whether the user writes more than once in any task of the split."""
        return self._most_turns > 1

    @property
    def has_system_prompt(self) -> bool:
        """Whether `env.system_prompt` replaces the built-in instructions of any task."""
        return self.settings.system_prompt is not None

    def prompt_instructions(self) -> str:
        """Give the text that starts every prompt, before the tools and the task.

        Returns:
            `env.system_prompt` if it is set, and otherwise the built-in instructions.
        """
        given = self.settings.system_prompt
        return given or built_in_instructions(
            self.settings, self.answer_form, self.single_turn, self.has_follow_ups
        )

    def tool_pool(self, task: Task) -> Mapping[str, Tool]:
        """Make all the tools of a task, without starting an episode.

        Args:
            task: The task.

        Returns:
            The shared tools and fresh ones of the task's own, by name.
        """
        other = self._unstarted_copy()
        other.episode = self._new_episode(task)
        return self._tool_catalog.pool_with(by_name(other._own_tools(task)))

    def protocol(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """Describe everything but the policy that a score depends on.

        Args:
            tasks: The tasks that are scored.

        Returns:
            The settings, and fingerprints of the tasks and tools, as JSON values.
        """
        described = self.describe_data()
        if type(self).grade is TaskFamily.grade:
            described = {**described, "grader": GRADER_VERSION}
        return {
            "env": self.name,
            "split": self.split,
            "data_fingerprint": fingerprint(
                (t.id, t.question, t.answers, *map(asdict, t.follow_ups)) for t in tasks
            ),
            "retriever": self.retriever.name,
            **self.settings.for_protocol(),
            **described,
            "described": list(described),
            "tools_fingerprint": fingerprint(asdict(tool.spec) for tool in self.shared.values()),
            "tool_retriever": self._tool_catalog.describe_retriever(),
        }

    def identity(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """Describe the environment in a way that is the same on any machine and at any time.

        Args:
            tasks: The tasks that are scored.

        Returns:
            The protocol, without the data's path and without the index that happens to be built.
        """
        of_the_machine = ("data", "downloaded", "tool_retriever")
        return {key: value for key, value in self.protocol(tasks).items() if key not in of_the_machine}

    def _open_split(self, split: str) -> None:
        self.split, self._most_turns = split, 1
        self._set_tasks(self.load_tasks(split))
        if not self.tasks:
            raise InputError(f"The {split} split of {self.name} has no tasks.")
        self._load_shared_tools()

    def _set_tasks(self, tasks: Sequence[Task]) -> None:
        self.tasks, self._by_id = tasks, {task.id: task for task in tasks or ()}
        # Some of a split's tasks keep the whole split's prompt.
        self._most_turns = max([self._most_turns, *(len(task.follow_ups) + 1 for task in tasks or ())])

    def _load_shared_tools(self) -> None:
        self._tool_catalog = self._tool_catalog.with_shared(hook_tools(self.shared_tools, False))

    def _own_tools(self, task: Task) -> list[Tool]:
        return hook_tools(partial(self.episode_tools, task), True)

    def _unstarted_copy(self) -> Self:
        """A copy that shares the tasks and tools, but not the episode."""
        other = copy.copy(self)
        other._forget_episode()
        return other

    def _forget_episode(self) -> None:
        for name in ("episode", "_playing"):
            vars(self).pop(name, None)

    def _new_episode(self, task: Task) -> Episode:
        return Episode(task, self.name, self.settings.reflection, self.metric)

    def _start(self, task: Task) -> None:
        self._close_session()
        self._forget_episode()
        self.episode = self._new_episode(task)
        pool, index = self._tool_catalog.open(self._own_tools(task), self.settings.k, self.retriever)
        check_follow_ups(task, self.single_turn, pool if self._tool_catalog.only is None else None)
        toolbox = Toolbox(self, pool, index, partial(self._sharing_guard.around, self._tool_catalog, task))
        self._playing = Session(self, toolbox, self.rubric, self.prompt_instructions())

    def _close_session(self) -> None:
        # A user's `copy.copy` still holds the session of the environment that it was made from.
        if hasattr(self, "_playing") and self._playing.family is self:
            self._playing.close()


def _rubric(modules: Mapping[str, Any], reflection: str) -> Rubric:
    settings = {name: read_settings(RewardSettings, m, f"rewards.{name}") for name, m in modules.items()}
    return Rubric(settings, reflection)
