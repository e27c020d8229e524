"""A whole training run: the warm start and RL, each followed by an evaluation on the same held-out tasks."""

from dataclasses import dataclass
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.envs.data import question_key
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
        settings = self.settings
        if not settings.validation_tasks or settings.steps < settings.save_every:
            return None
        try:
            scope = EvalSettings("validation", settings.validation_tasks)
            return Exam(self.env, scope, {question_key(task) for task in self.env.tasks})
        except InputError as error:
            warn(f"No best checkpoint is kept, for want of validation tasks: {error}")
            return None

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
            "data_fingerprint": self.env.protocol(self.env.tasks)["data_fingerprint"],
            "seed": self.seed,
        }
        return results
