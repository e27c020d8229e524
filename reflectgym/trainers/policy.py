"""A whole training run: the warm start, the correction and RL, each evaluated on the same tasks."""

import math
import shutil
from dataclasses import dataclass, field
from itertools import islice

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.history import Schedule
from reflectgym.algorithms.registry import label_of
from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import VALIDATION_SHARE, is_among, question_key
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluator import EvalSettings, Evaluator
from reflectgym.evaluation.stages import StageEvaluations
from reflectgym.inference.adapters import Model, has_adapters, merge_adapter, unfreeze
from reflectgym.inference.models import add_lora, restore_weights, save_weights
from reflectgym.inference.settings import LoraSettings
from reflectgym.io.cache import stable_number
from reflectgym.io.files import replacing
from reflectgym.policies import Rollout
from reflectgym.policies.local import LocalPolicy
from reflectgym.progress import note, warn
from reflectgym.storage.extension import Extension, rl_snapshot
from reflectgym.storage.results import TrainingRecord
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.base import Trained
from reflectgym.trainers.rl.batches import Progress
from reflectgym.trainers.rl.hooks import Loader
from reflectgym.trainers.rl.loop import train_rl
from reflectgym.trainers.rl.rehearsal import rehearse
from reflectgym.trainers.settings import CorrectionSettings, TrainSettings, WarmupSettings
from reflectgym.trainers.sft.chats import Chats
from reflectgym.trainers.sft.correction import correct
from reflectgym.trainers.sft.demonstrations import Demonstration, demonstrations
from reflectgym.trainers.sft.warm_start import warm_start


def trainable(model: Model, lora: LoraSettings, seed: int) -> Model:
    """Give a model the LoRA that the settings ask for, or none, and unfreeze what is trained."""
    if lora.enabled != has_adapters(model):
        model = add_lora(model, lora, seed) if lora.enabled else merge_adapter(model)
    unfreeze(model)
    return model.eval()


@dataclass
class PolicyTrainer:
    """Warm-starts and corrects a policy, and trains it with RL: a LoRA, or all its weights."""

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
    first_stage: str = "untrained"
    chats: Chats | None = None
    loader: Loader | None = None
    inherited: list[tuple[str, str]] = field(default_factory=list)
    """The ids and keys of the tasks that trained what this run builds on. `loader` may add to them."""
    extension: Extension | None = None

    def __post_init__(self) -> None:
        self.data_fingerprint = self.env.protocol(self.env.tasks)["data_fingerprint"]
        self.policy.model = trainable(self.policy.model, self.lora, self.seed)
        if self.settings.steps:
            rehearse(self.algo, self.policy, self.env, self.settings, self.seed, self.loader)
        keys = {key for _, key in self.inherited}
        self.seen = [task for task in self.env.tasks if is_among(task, keys)]
        self.validation = self._validation(keys)
        self.shown = self._demonstrations() if self.warmup.episodes else []
        self.own_examples = self.chats.examples(self.policy) if self.chats else []
        self.corrected = self._tasks_to_correct()

    @property
    def summary(self) -> str:
        episodes = self.settings.steps * self.settings.episodes_per_step
        corrected = f", {len(self.corrected)} episodes of correction" if self.corrected else ""
        shown, bound = len(self.shown) + len(self.own_examples), "up to " * bool(self.settings.tokens)
        return (
            f"on {self.env.name}, with {shown} demonstrations{corrected} and "
            f"{bound}{episodes} episodes of {label_of(self.algo).upper()}."
        )

    def train(self, tracker: Tracker) -> Trained:
        """Return the results of the last stage, with those of every stage under `stages`."""
        run, evaluations = tracker.run, StageEvaluations(self.evaluator, tracker, self.seed)
        policy, checkpointing = self.policy, self.settings.gradient_checkpointing
        shown_tasks = [*(one.episode.task for one in self.shown), *self.corrected]
        tracker.saves.pin("training", [self.env.identity(self.env.tasks)])
        run.record_trained([*self.inherited, *((task.id, question_key(task)) for task in shown_tasks)])
        if self.validation:
            run.record_chosen({task.id: question_key(task) for task in self.validation.tasks})

        warms_up = self.shown or self.own_examples
        work: dict[str, object] = {
            self.first_stage: self.evaluate_untrained or not warms_up,
            "warm_start": warms_up,
        }
        work |= {"correction": self.corrected, "rl": self.settings.steps}
        stages, done = [stage for stage, some in work.items() if some], Progress()
        for stage in stages:
            if self.extension and stage != "rl":
                evaluations.take_over(stage, self.extension.run, self.extension.stages[stage])
                if stage != self.first_stage:
                    restore_weights(policy.model, self.extension.run.weights(stage))
                continue
            if stage == "warm_start":
                examples = [*(one.example(policy.chat) for one in self.shown), *self.own_examples]
                warm_start(policy, examples, self.warmup, self.seed, tracker, checkpointing)
            elif stage == "correction":
                correct(policy, self.env, self.corrected, self.correction, self.seed, tracker, checkpointing)
            elif stage == "rl":
                done = self._train_rl(
                    tracker, Schedule(self.env.tasks, self.seed, [*self.seen, *shown_tasks])
                )
            if stage in ("warm_start", "correction"):
                save_weights(policy.model, run.checkpoints / stage, policy.chat)
            if stage == stages[-1]:
                save_weights(policy.model, run.adapter if self.lora.enabled else run.full_model, policy.chat)
            evaluations.evaluate(stage, policy, stage == stages[-1])
        return Trained(evaluations.results(), self._record(done))

    def _train_rl(self, tracker: Tracker, schedule: Schedule) -> Progress:
        recipe = (self.settings, self.algo, self.seed, tracker)
        done = train_rl(
            self.policy, self.env, schedule, *recipe, validation=self.validation, loader=self.loader
        )
        if (snapshot := rl_snapshot(tracker.run)).exists():  # only the first process has it
            with replacing(tracker.run.rl_state) as draft:
                shutil.copyfile(snapshot, draft)
        return done

    def _validation(self, inherited: set[str]) -> Evaluator | None:
        """The tasks that choose the best checkpoint. None of them is trained on or reported on."""
        settings = self.settings
        if not settings.validation_tasks or settings.steps < settings.save_every:
            return None
        taken = {question_key(task) for env in (self.env, self.evaluator.env) for task in env.tasks}
        try:
            source = self.env.with_split("validation")
            free = [t for t in source.tasks if question_key(t) not in taken and not is_among(t, inherited)]
        except (InputError, LookupError):  # the user's own class may know no such split
            free = []
        # The steps before an extension may have trained on any task that was not set aside then.
        if not free and (self.extension is None or self.extension.run.chosen_keys()):
            source, free = self.env, self._set_aside()
        scope = EvalSettings(source.split if free else None, settings.validation_tasks)
        return Evaluator(source.with_tasks(free), scope) if free else None

    def _set_aside(self) -> list[Task]:
        """Take tasks out of training, where the validation split is missing or is the one reported on."""
        seen = set(map(question_key, self.seen))
        by_key = {key: task for task in self.env.tasks if (key := question_key(task)) not in seen}
        count = max(
            0, min(self.settings.validation_tasks, math.ceil(VALIDATION_SHARE * len(by_key)), len(by_key) - 1)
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
        taught = map(self.env.for_teaching, self.env.tasks)
        if not (tasks := [task for task in taught if self.env.can_demonstrate(task)]):
            raise InputError(
                f"No train task of {self.env.name} has gold calls to correct a policy toward. "
                "Add them, or set correction.episodes=0."
            )
        shown = [one.episode.task for one in self.shown]
        schedule = Schedule(tasks, stable_number(self.seed, "correction"), [*self.seen, *shown])
        return list(islice(schedule, self.correction.episodes))

    def _record(self, done: Progress) -> TrainingRecord:
        sources = ["scripted demonstrations from the train split's gold labels"] * bool(self.shown)
        sources += [self.chats.kind] if self.chats else []
        return {
            "warm_start": ", and ".join(sources) or None,
            "demonstrations": len(self.shown) + len(self.own_examples),
            "correction": "the policy's own states, labelled from the train split's gold labels"
            if self.corrected
            else None,
            "correction_episodes": len(self.corrected),
            "algo": label_of(self.algo),
            "rl_episodes": done.episodes,
            "rl_tokens": done.tokens,
            "data_fingerprint": self.data_fingerprint,
            "seed": self.seed,
        }
