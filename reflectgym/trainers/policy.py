"""A whole training run: the warm start, the correction and RL, each evaluated on the same tasks."""

import math
from dataclasses import dataclass

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import find_estimator
from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import VALIDATION_SHARE, question_key
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluator import EvalSettings, Evaluator
from reflectgym.evaluation.stages import StageEvaluations
from reflectgym.inference.models import add_lora, save_adapter
from reflectgym.inference.settings import LoraSettings
from reflectgym.io.cache import stable_number
from reflectgym.policies import Rollout
from reflectgym.policies.local import LocalPolicy
from reflectgym.progress import note, warn
from reflectgym.storage.results import TrainingRecord
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.base import Trained
from reflectgym.trainers.rl.loop import schedule_tasks, train_rl
from reflectgym.trainers.settings import CorrectionSettings, TrainSettings, WarmupSettings
from reflectgym.trainers.sft.correction import correct
from reflectgym.trainers.sft.demonstrations import Demonstration, demonstrations
from reflectgym.trainers.sft.warm_start import warm_start


@dataclass
class PolicyTrainer:
    """Gives a policy a LoRA, warm-starts and corrects it, and trains it with RL."""

    policy: LocalPolicy
    env: ToolEnv
    evaluator: Evaluator
    lora: LoraSettings
    warmup: WarmupSettings
    correction: CorrectionSettings
    settings: TrainSettings
    algo: GRPO
    seed: int
    evaluate_untrained: bool = False

    def __post_init__(self) -> None:
        self.estimator = find_estimator(self.algo.estimator, self.algo.gamma, self.env.rubric.weights)
        self.data_fingerprint = self.env.protocol(self.env.tasks)["data_fingerprint"]
        self.validation = self._validation()
        self.shown = self._demonstrations() if self.warmup.episodes else []
        self.corrected = self._tasks_to_correct()
        self.policy.model = add_lora(self.policy.model, self.lora, self.seed)

    @property
    def summary(self) -> str:
        episodes = self.settings.steps * self.settings.episodes_per_step
        corrected = f", {len(self.corrected)} episodes of correction" if self.corrected else ""
        return (
            f"on {self.env.name}, with {len(self.shown)} demonstrations{corrected} and "
            f"{episodes} episodes of {self.algo.name.upper()}."
        )

    def train(self, tracker: Tracker) -> Trained:
        """Return the results of the last stage, with those of every stage under `stages`."""
        run, evaluations = tracker.run, StageEvaluations(self.evaluator, tracker, self.seed)
        shown_tasks = [*(one.episode.task for one in self.shown), *self.corrected]
        count = self.settings.steps * self.settings.tasks_per_step
        schedule = schedule_tasks(self.env.tasks, count, self.seed, last=shown_tasks)
        tracker.saves.pin("training", [self.env.identity(self.env.tasks)])
        run.record_trained({task.id: question_key(task) for task in [*shown_tasks, *schedule]})
        if self.validation:
            run.record_chosen({task.id: question_key(task) for task in self.validation.tasks})

        stages = {"untrained": True, "warm_start": self.shown, "correction": self.corrected, "rl": schedule}
        last = [stage for stage, work in stages.items() if work][-1]

        def evaluate(stage: str) -> None:
            evaluations.evaluate(stage, self.policy, stage == last)

        if self.evaluate_untrained or not self.shown:
            evaluate("untrained")
        if self.shown:
            warm_start(
                self.policy, self.shown, self.warmup, self.seed, tracker, self.settings.gradient_checkpointing
            )
            save_adapter(self.policy.model, run.checkpoints / "warm_start")
            evaluate("warm_start")
        if self.corrected:
            checkpointing = self.settings.gradient_checkpointing
            correct(self.policy, self.env, self.corrected, self.correction, self.seed, tracker, checkpointing)
            save_adapter(self.policy.model, run.checkpoints / "correction")
            evaluate("correction")
        if schedule:
            recipe = (self.settings, self.algo, self.seed, tracker, self.estimator)
            train_rl(self.policy, self.env, schedule, *recipe, validation=self.validation)
        save_adapter(self.policy.model, run.adapter)
        if schedule:
            evaluate("rl")
        return Trained(evaluations.results(), self._record())

    def _validation(self) -> Evaluator | None:
        """The tasks that choose the best checkpoint. None of them is trained on or reported on."""
        settings = self.settings
        if not settings.validation_tasks or settings.steps < settings.save_every:
            return None
        taken = {question_key(task) for env in (self.env, self.evaluator.env) for task in env.tasks}
        try:
            source = self.env.with_split("validation")
            free = [task for task in source.tasks if question_key(task) not in taken]
        except (InputError, LookupError):  # the user's own class may know no such split
            free = []
        if not free:
            source, free = self.env, self._set_aside()
        scope = EvalSettings(source.split, settings.validation_tasks)
        return Evaluator(source.with_tasks(free), scope) if free else None

    def _set_aside(self) -> list[Task]:
        """Take tasks out of training, where the validation split is missing or is the one reported on."""
        by_key = {question_key(task): task for task in self.env.tasks}
        count = min(
            self.settings.validation_tasks, math.ceil(VALIDATION_SHARE * len(by_key)), len(by_key) - 1
        )
        keys = set(sorted(by_key, key=lambda key: stable_number("choose", key))[:count])
        note(f"{count} train tasks are set aside to choose the best checkpoint.")
        self.env = self.env.with_tasks([task for task in self.env.tasks if question_key(task) not in keys])
        return [task for key, task in by_key.items() if key in keys]

    def _demonstrations(self) -> list[Demonstration]:
        warmup = self.warmup
        chances = (warmup.mistakes, warmup.noise, warmup.misses)
        made = demonstrations(self.env, warmup.episodes, self.seed, *chances)
        if not made:
            raise InputError(
                f"No train task of {self.env.name} has gold calls that a policy could imitate. "
                "Add them, or set warmup.episodes=0 to skip the warm start."
            )
        rollouts = [Rollout(one.episode, self.policy.chat.segments(one.episode)) for one in made]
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

    def _tasks_to_correct(self) -> list[Task]:
        """Tasks that no demonstration showed come first, since the policy errs less on the others."""
        if not self.correction.episodes:
            return []
        if not (tasks := [task for task in self.env.tasks if self.env.can_demonstrate(task)]):
            raise InputError(
                f"No train task of {self.env.name} has gold calls to correct a policy toward. "
                "Add them, or set correction.episodes=0."
            )
        shown = [one.episode.task for one in self.shown]
        return schedule_tasks(tasks, self.correction.episodes, stable_number(self.seed, "correction"), shown)

    def _record(self) -> TrainingRecord:
        return {
            "warm_start": "scripted demonstrations from the train split's gold labels"
            if self.shown
            else None,
            "demonstrations": len(self.shown),
            "correction": "the policy's own states, labelled from the train split's gold labels"
            if self.corrected
            else None,
            "correction_episodes": len(self.corrected),
            "algo": self.algo.name,
            "rl_episodes": self.settings.steps * self.settings.episodes_per_step,
            "data_fingerprint": self.data_fingerprint,
            "seed": self.seed,
        }
