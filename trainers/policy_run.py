"""A whole training run: the warm start and RL, each followed by an evaluation on the same held-out tasks."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from reflectgym.cache import stable_number
from reflectgym.envs import ToolEnv
from reflectgym.envs.data import VALIDATION_SHARE, question_key
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluate import EvalSettings, Exam
from reflectgym.evaluation.stages import Examinations
from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies.demonstrations import Demonstration, demonstrations
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.models import save_adapter
from reflectgym.progress import note, warn
from reflectgym.trainers.advantages import find_estimator
from reflectgym.trainers.reinforcement import reinforce, schedule_tasks
from reflectgym.trainers.settings import AlgoSettings, TrainSettings, WarmupSettings
from reflectgym.trainers.warm_start import warm_start


@dataclass
class PolicyRun:
    """Making one checks the input. Nothing is written until `train`."""

    policy: LocalPolicy
    env: ToolEnv
    exam: Exam
    warmup: WarmupSettings
    settings: TrainSettings
    algo: AlgoSettings
    seed: int

    def __post_init__(self) -> None:
        self.estimator = find_estimator(self.algo.estimator, self.algo.gamma, self.env.rubric.weights)
        self.data_fingerprint = self.env.protocol(self.env.tasks)["data_fingerprint"]
        self.validation = self._validation()
        self.shown = self._demonstrations() if self.warmup.episodes else []

    def train(self, tracker: Tracker, evaluate_untrained: bool) -> dict[str, Any]:
        """Return the results of the last stage, with those of every stage under `stages`."""
        run, examinations = tracker.run, Examinations(self.exam, tracker, self.seed)
        shown_tasks = [one.episode.task for one in self.shown]
        count = self.settings.steps * self.settings.tasks_per_step
        schedule = schedule_tasks(self.env.tasks, count, self.seed, last=shown_tasks)
        tracker.saves.pin("training", [self.env.identity(self.env.tasks)])
        run.record_trained({task.id: question_key(task) for task in [*shown_tasks, *schedule]})
        if self.validation:
            run.record_chosen({task.id: question_key(task) for task in self.validation.tasks})

        def evaluate(stage: str) -> None:
            last = stage == ("rl" if schedule else "warm_start" if self.shown else "untrained")
            examinations.hold(stage, self.policy, last)

        if evaluate_untrained or not self.shown:
            evaluate("untrained")
        if self.shown:
            warm_start(
                self.policy, self.shown, self.warmup, self.seed, tracker, self.settings.gradient_checkpointing
            )
            save_adapter(self.policy, run.checkpoints / "warm_start")
            evaluate("warm_start")
        if schedule:
            recipe = (self.settings, self.algo, self.seed, tracker, self.estimator)
            reinforce(self.policy, self.env, schedule, *recipe, validation=self.validation)
        save_adapter(self.policy, run.adapter)
        if schedule:
            evaluate("rl")
        return self._with_protocol(examinations.results())

    def _validation(self) -> Exam | None:
        """The tasks that choose the best checkpoint. None of them is trained on or reported on."""
        settings = self.settings
        if not settings.validation_tasks or settings.steps < settings.save_every:
            return None
        taken = {question_key(task) for env in (self.env, self.exam.env) for task in env.tasks}
        try:
            source = self.env.with_split("validation")
            free = [task for task in source.tasks if question_key(task) not in taken]
        except InputError:
            free = []
        if not free:
            source, free = self.env, self._set_aside()
        scope = EvalSettings(source.split, settings.validation_tasks)
        return Exam(_on_tasks(source, free), scope) if free else None

    def _set_aside(self) -> list[Task]:
        """Take tasks out of training, where the validation split is missing or is the one reported on."""
        by_key = {question_key(task): task for task in self.env.tasks}
        count = min(
            self.settings.validation_tasks, math.ceil(VALIDATION_SHARE * len(by_key)), len(by_key) - 1
        )
        keys = set(sorted(by_key, key=lambda key: stable_number("choose", key))[:count])
        note(f"{count} train tasks are set aside to choose the best checkpoint.")
        self.env = _on_tasks(self.env, [task for task in self.env.tasks if question_key(task) not in keys])
        return [task for key, task in by_key.items() if key in keys]

    def _demonstrations(self) -> list[Demonstration]:
        warmup = self.warmup
        made = demonstrations(self.env, warmup.episodes, self.seed, warmup.mistakes, warmup.noise)
        if not made:
            raise InputError(
                f"No train task of {self.env.name} has gold calls that a policy could imitate. "
                "Add them, or set warmup.episodes=0 to skip the warm start."
            )
        rollouts = [self.policy.chat.as_rollout(one.episode) for one in made]
        longest = max(len(segment.sampled) for rollout in rollouts for segment in rollout.segments)
        if longest > (allowed := self.policy.settings.max_action_tokens):
            warn(
                f"Demonstrated actions have up to {longest} tokens. Raise policy.max_action_tokens={allowed}."
            )
        lengths = [len(rollout.sequence().ids) for rollout in rollouts]
        fitting = [one for one, length in zip(made, lengths, strict=True) if length <= self.policy.max_tokens]
        if not fitting:
            raise InputError(
                f"The shortest demonstration has {min(lengths)} tokens, and an episode may have "
                f"{self.policy.max_tokens}. Raise policy.max_tokens, or choose a model with a longer context."
            )
        if len(fitting) < warmup.episodes:
            note(
                f"The {len(self.env.tasks)} train tasks give {len(fitting)} demonstrations, "
                f"not {warmup.episodes}."
            )
        return fitting

    def _with_protocol(self, results: dict[str, Any]) -> dict[str, Any]:
        results["protocol"]["training"] = {
            "warm_start": "scripted demonstrations from the train split's gold labels"
            if self.shown
            else None,
            "demonstrations": len(self.shown),
            "algo": self.algo.name,
            "rl_episodes": self.settings.steps * self.settings.episodes_per_step,
            "data_fingerprint": self.data_fingerprint,
            "seed": self.seed,
        }
        return results


def _on_tasks(env: ToolEnv, tasks: list[Task]) -> ToolEnv:
    other = copy.copy(env)
    other.tasks = tasks
    return other
