"""The one loop that every environment runs."""

import copy
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields, replace
from typing import Any, Self

import gymnasium as gym
import numpy as np

from reflectgym.actions import REVIEW_VERDICTS, Action, parse_action
from reflectgym.envs.loop.context import MOVE_FORM, PLAN_FORM, REVIEW_FORM, Context
from reflectgym.envs.loop.family import TaskFamily
from reflectgym.envs.loop.measures import measure
from reflectgym.envs.loop.space import AnyText
from reflectgym.envs.loop.toolbox import FIND_TOOLS, Toolbox
from reflectgym.episode import Due, Episode, Step, Stop, Task
from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint, stable_number
from reflectgym.retrievers import Retriever, RetrieverSettings, build_retriever, tool_text
from reflectgym.rewards import RewardSettings, Rubric
from reflectgym.rewards.grading.text import GRADER_VERSION
from reflectgym.settings import read_settings
from reflectgym.tools.running import Scope
from reflectgym.tools.state.shared import Watch
from reflectgym.tools.state.variables import Variables, Walk
from reflectgym.tools.tool import Tool

LOOP_LENGTH = 3  # this many identical steps in a row end an episode


class ToolEnv(TaskFamily, gym.Env[str, str]):
    """A step is a reflection on the last result, a thought, and then calls or the answer."""

    due: Due  # what the next action owes
    scores: dict[str, float]  # each reward's, of the episode so far
    _only: Collection[str] | None = None  # the tools on offer, where they were chosen
    _added: Mapping[str, Tool] = {}  # those of them that are not its own

    def __init__(
        self,
        split: str | None = "train",  # None: the split that it reports on
        rewards: Rubric | Mapping[str, Any] | None = None,
        retriever: RetrieverSettings | Mapping[str, Any] | str = "bm25",
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
        self.name = type(self).__name__.lower()
        self.settings: Any = read_settings(self.Settings, settings, "env")
        self.settings = replace(self.settings, max_steps=self.settings.step_limit())
        if self.single_turn:
            self.settings = replace(self.settings, reflection="off")
        retriever = {"name": retriever} if isinstance(retriever, str) else retriever
        self.retriever = read_settings(RetrieverSettings, retriever, "retriever")
        self.rubric = rewards if isinstance(rewards, Rubric) else _rubric(rewards or {})
        self.prepare()
        self._open_split(split or self.report_split)

    def prepare(self) -> None:
        """Load what all splits share. `self.settings` is ready."""

    @property
    def most_steps(self) -> int:
        return self.settings.max_steps

    def with_split(self, split: str) -> Self:
        other = copy.copy(self)
        other._open_split(split)
        return other

    def with_settings(self, **changes: Any) -> Self:
        """For settings of the loop, such as `max_steps`. The data is not read again."""
        other = copy.copy(self)
        kept = {setting.name: getattr(self.settings, setting.name) for setting in fields(self.settings)}
        fixed = {"reflection": "off"} if self.single_turn else {}
        other.settings = read_settings(self.Settings, kept | changes | fixed, "env")
        if getattr(other.settings, "data", None) != kept.get("data"):
            raise InputError("with_settings doesn't read data. Make a new environment for another env.data.")
        return other

    def with_tools(self, names: Collection[str], extra: Sequence[Tool] = ()) -> Self:
        """A copy that offers only the named tools: its own, or else those of `extra`."""
        own = self.tool_pool(self.tasks[0])
        added = {tool.spec.name: tool for tool in extra if tool.spec.name not in own}
        if missing := [name for name in names if name not in own and name not in added]:
            raise InputError(f"The policy needs the tool {missing[0]}, which {self.name} doesn't have.")
        other = self.with_settings(k=max(self.settings.k, len(names)))
        other.shared = {name: tool for name, tool in (self.shared | added).items() if name in names}
        other._only, other._added, other._indexes = names, {**self._added, **added}, {}
        return other

    def restart(self) -> None:
        """Begin this episode's task afresh."""
        self._start(self.episode.task)

    def begin(self, task: Task) -> "ToolEnv":
        """A private copy that has started on a task. Episodes of uneven length each get their own."""
        other = copy.copy(self)
        # A shared generator would make an episode's draws depend on those before it.
        other.np_random = np.random.default_rng(stable_number("episode", task.id))
        other._start(task)
        return other

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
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

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        episode = getattr(self, "episode", None)
        if episode is None or episode.stop:
            raise gym.error.ResetNeeded("The episode is over or has not begun. Call reset().")
        step = Step(parse_action(action), self.due)
        episode.steps.append(step)
        try:
            stop = self._review(step) if step.due == Due.REVIEW else self._move(step)
        except BaseException:
            self._close_tools()
            raise
        episode.stop = stop
        scores = self.rubric.scores(episode)
        step.rewards, self.scores = self.rubric.change(self.scores, scores), scores
        info: dict[str, Any] = {"task_id": episode.task.id, "rewards": dict(step.rewards)}
        if stop:
            self.end(stop)
            info.update(stop=stop.value, metrics=dict(episode.metrics))
        answered = stop == Stop.ANSWERED
        return step.observation, sum(step.rewards.values(), 0.0), answered, bool(stop) and not answered, info

    def end(self, stop: Stop) -> None:
        """Close the episode. A policy calls this when it runs out of tokens, which only it can count."""
        episode = self.episode
        episode.stop = stop
        grade = episode.answered[-1].grade if episode.answered else None
        metrics = {**(grade or dict.fromkeys(self.grade_names, 0.0)), **measure(episode)}
        if self.toolbox.index is not None and episode.task.needs:
            missed = self.toolbox.misses_a_gold_tool()
            metrics["retrieval_miss"] = missed
            metrics["policy_error"] = not missed and not metrics["success"]
        episode.metrics = {name: float(value) for name, value in metrics.items()}
        self._close_tools()

    def close(self) -> None:
        """Close what this episode's tools opened. An episode that ends does so itself."""
        self._close_tools()

    def watching(self, tool: Tool, scope: Scope) -> AbstractContextManager[None]:
        """Around a call, this stops the run if episodes turn out to share state that a tool changes."""
        package = type(self).__module__.partition(".")[0]
        if package == "reflectgym" and tool.spec.name not in self._added:
            return nullcontext()  # built-in tools share nothing, and those of `load_tools` watch themselves

        def shared_variables() -> Variables:
            walk = Walk(package)
            if tool.spec.name in self.shared:
                return walk.over([tool.function])
            if type(self).episode_tools.__module__.startswith("reflectgym."):
                return {}
            # What `episode_tools` makes is private. What it finds on the environment or the task is not.
            extra = self.episode.task.extra
            walk.read("task.extra", "", extra, extra)
            return walk.over([type(self).episode_tools, self._unplayed])

        return self._watch.over(scope, shared_variables)

    def protocol(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """All that makes a score on these tasks what it is, the policy aside."""
        described = self.describe_data()
        if type(self).grade is TaskFamily.grade:
            described = {**described, "grader": GRADER_VERSION}
        return {
            "env": self.name,
            "split": self.split,
            "data_fingerprint": fingerprint((task.id, task.question, task.answers) for task in tasks),
            "retriever": self.retriever.name,
            **asdict(self.settings),
            **described,
            "described": list(described),
            "tools_fingerprint": fingerprint(asdict(tool.spec) for tool in self.shared.values()),
            "tool_retriever": next((index.describe() for index in self._indexes.values()), None),
        }

    def identity(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """The protocol, less where the data lies and which retriever's index happens to be built."""
        return {
            key: value for key, value in self.protocol(tasks).items() if key not in ("data", "tool_retriever")
        }

    def tool_pool(self, task: Task) -> Mapping[str, Tool]:
        return ChainMap(_by_name(list(copy.copy(self).episode_tools(task))), self.shared)

    def _open_split(self, split: str) -> None:
        self.split = split
        self.tasks: Sequence[Task] = self.load_tasks(split)
        if not self.tasks:
            raise InputError(f"The {split} split of {self.name} has no tasks.")
        self._by_id = {task.id: task for task in self.tasks}
        tools = {**self._added, **_by_name(list(self.shared_tools()))}
        self.shared = {name: tool for name, tool in tools.items() if self._only is None or name in self._only}
        self._indexes: dict[tuple[tuple[str, str], ...], Retriever] = {}
        if not hasattr(self, "_watch"):
            self._watch = Watch()
            self._unplayed = copy.copy(self)

    def _close_tools(self) -> None:
        # A copy still holds the toolbox of the environment that it was made from.
        if (toolbox := vars(self).get("toolbox")) is not None and toolbox.env is self:
            toolbox.scope.close()

    def _start(self, task: Task) -> None:
        self._close_tools()
        self.episode = Episode(task, self.name, self.settings.reflection, self.metric)
        own = _by_name(
            [t for t in self.episode_tools(task) if self._only is None or t.spec.name in self._only]
        )
        if clash := next((name for name in own if name in self.shared), None):
            raise InputError(f"Two tools are named {clash}. Rename one.")
        pool = ChainMap(own, self.shared)
        large = len(own) + len(self.shared) > self.settings.k
        self.toolbox = Toolbox(self, task, pool, self._index(own, pool) if large else None)
        self._context = Context(self.settings, task.question)
        self.scores = {}
        self.due = Due.NOTHING
        self.steps_left: int = self.settings.max_steps
        specs = [tool.spec for tool in self.toolbox.candidates.values()]
        self.episode.prompt = self._context.opening(specs, self.answer_form, self.single_turn)

    def _index(self, own: Mapping[str, Tool], pool: Mapping[str, Tool]) -> Retriever:
        key = tuple((name, tool_text(tool.spec)) for name, tool in own.items())
        if key not in self._indexes:
            if FIND_TOOLS.name in pool:
                raise InputError(f"{FIND_TOOLS.name} is the name of the tool search. Rename your tool.")
            texts = {name: tool_text(tool.spec) for name, tool in pool.items()}
            self._indexes[key] = build_retriever(self.retriever, texts)
        return self._indexes[key]

    def _move(self, step: Step) -> Stop | None:
        action = step.action
        if self.settings.context == "full" and len(self.episode.steps) == 1 and not action.plan:
            action = step.action = _with_problem(action, f"Start with {PLAN_FORM}.")
        if not action.calls and action.answer is None:
            action = step.action = _with_problem(action, f"End with {MOVE_FORM}.")
        step.results = tuple(self.toolbox.call(call) for call in action.calls)
        if not (step.results and all(result.fault for result in step.results)):
            self.steps_left -= 1

        if action.answer is not None or self.single_turn:
            reviewed = bool(self.episode.answered)
            step.grade = {name: float(value) for name, value in self.grade(action.answer or "").items()}
            if self.settings.reflection in ("final", "both") and not reviewed:
                self.due = Due.REVIEW
                step.observation = f"Review your answer: {REVIEW_FORM}"
                return None
            step.observation = "Done."
            return Stop.ANSWERED

        reflects = bool(step.results) and self.settings.reflection in ("step", "both")
        self.due = Due.REFLECTION if reflects else Due.NOTHING
        lists_tools = all(call.name == FIND_TOOLS.name for call in action.calls)
        step.observation = self._context.after(action, step.results, self.steps_left, whole=lists_tools)
        if not self.steps_left:
            return Stop.STEP_LIMIT
        return Stop.LOOP if _is_loop(self.episode.steps[-LOOP_LENGTH:]) else None

    def _review(self, step: Step) -> Stop | None:
        """A review costs no step. Anything but "wrong" lets the answer stand."""
        action = step.action
        verdict = action.reflection.verdict if action.reflection else None
        if verdict not in REVIEW_VERDICTS or action.calls or action.answer is not None:
            step.action = _with_problem(action, f"A review is only {REVIEW_FORM}.")
        self.due = Due.NOTHING
        if verdict == "wrong" and self.steps_left:
            step.observation = f"Go on. Your next answer is final.\nSteps left: {self.steps_left}"
            return None
        step.observation = "Done."
        return Stop.ANSWERED


def _rubric(modules: Mapping[str, Any]) -> Rubric:
    return Rubric({name: read_settings(RewardSettings, m, f"rewards.{name}") for name, m in modules.items()})


def _with_problem(action: Action, problem: str) -> Action:
    return replace(action, problems=(*action.problems, problem))


def _is_loop(steps: Sequence[Step]) -> bool:
    """The same calls with the same results, time after time. Injected faults are not the policy's loop."""
    return len(steps) == LOOP_LENGTH and all(
        step.results
        and not any(result.fault for result in step.results)
        and [(r.call, r.text) for r in step.results] == [(r.call, r.text) for r in steps[0].results]
        for step in steps
    )


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.spec.name, tool) is not tool:
            raise InputError(f"Two tools are named {tool.spec.name}. Rename one.")
    return named
