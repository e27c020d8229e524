"""RL through TRL's `GRPOTrainer`. It keeps the loss and the optimiser; rollouts and advantages are ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from reflectgym.cache import stable_number
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.evaluation.scores import scored
from reflectgym.evaluation.statistics import to_columns
from reflectgym.policies import Policy, Rollout
from reflectgym.policies.adapters import REFERENCE, add_references, switch_adapter, unfreeze_adapters
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.rollout import TokenSequence, chains, merged
from reflectgym.policies.scoring import score_tokens
from reflectgym.trainers.advantages import Estimator, grpo
from reflectgym.trainers.arguments import trainer_arguments
from reflectgym.trainers.settings import AlgoSettings, TrainSettings

_TRL_METRICS = {"loss": "loss", "grad_norm": "grad_norm", "kl": "kl", "clip_ratio/region_mean": "clip_ratio"}


@dataclass(frozen=True)
class Row:
    """One episode as the loss sees it, with a value for each sampled token. A failed episode has none."""

    parts: list[tuple[str, TokenSequence]]  # by the adapter that wrote them
    logprobs: list[float]
    advantages: list[float]


@dataclass(frozen=True)
class StepReport:
    step: int
    rollouts: list[Rollout]
    metrics: dict[str, float]


class EpisodeTrainer(GRPOTrainer):
    """TRL is shown only the sampled tokens, so observations get no loss. Scoring sees transcripts."""

    def __init__(
        self,
        policy: LocalPolicy,
        env: ToolEnv,
        schedule: Sequence[Task],
        settings: TrainSettings,
        algo: AlgoSettings,
        seed: int,
        output_dir: str,
        report: Callable[[StepReport], None],
        estimator: Estimator = grpo,
        player: Callable[[LocalPolicy], Policy] | None = None,
    ) -> None:
        """`schedule` lists the tasks of every step, in order. `player` makes an agent of the model."""
        per_update = settings.episodes_per_step // settings.updates_per_step
        # TRL averages micro-batches evenly, so they must be of one size for the gradient not to depend on it.
        micro_batch = max(size for size in range(1, settings.micro_batch + 1) if per_update % size == 0)
        arguments = trainer_arguments(
            GRPOConfig,
            policy.model,
            output_dir=output_dir,
            seed=seed,
            max_steps=settings.steps * settings.updates_per_step,
            num_generations=settings.group_size,
            generation_batch_size=settings.episodes_per_step,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=per_update // micro_batch,
            shuffle_dataset=False,
            learning_rate=settings.learning_rate,
            lr_scheduler_type="constant",
            max_grad_norm=settings.max_grad_norm,
            temperature=settings.temperature,
            activation_checkpointing=settings.gradient_checkpointing,
            disable_dropout=True,
            loss_type="grpo",
            epsilon=algo.epsilon,
            beta=0,  # or else TRL makes a reference itself, and of one adapter only
        )
        super().__init__(
            model=policy.model,
            reward_funcs=_scored_by_the_environment,
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": list(range(len(schedule)))}),
            processing_class=policy.chat.tokenizer,
        )
        self.aux_loss_enabled = False
        self.beta = algo.beta
        if self.beta:
            add_references(self.model)
        unfreeze_adapters(self.model)
        sampler = policy.at_temperature(self.temperature)
        self.sampler = player(sampler) if player else sampler
        self.env, self.schedule, self.settings = env, schedule, settings
        self.report, self.estimator = report, estimator
        self._update_logs: list[dict[str, float]] = []

    def _generate_and_score_completions(self, inputs: list[dict[str, int]]) -> list[Row]:
        """`inputs` are already repeated, each task once for every episode of its group."""
        tasks = [self.schedule[row["prompt"]] for row in inputs]
        self._rollouts = self.sampler.play(
            self.env, tasks, stable_number(self.args.seed, self.state.global_step)
        )
        scored([rollout.episode for rollout in self._rollouts])
        size = self.num_generations
        groups = [
            self._group_rows(self._rollouts[start : start + size]) for start in range(0, len(tasks), size)
        ]
        logprobs = [value for group in groups for row in group for value in row.logprobs]
        self._rollout_metrics = {
            "zero_advantage_groups": mean(not any(any(row.advantages) for row in group) for group in groups),
            "entropy": -sum(logprobs) / max(1, len(logprobs)),
            "sampled_tokens": len(logprobs),
        }
        return [row for group in groups for row in group]

    def _group_rows(self, group: Sequence[Rollout]) -> list[Row]:
        usable = [rollout for rollout in group if rollout.episode.error is None and rollout.episode.steps]
        estimates = self.estimator([rollout.episode for rollout in usable]) if usable else []
        rows = [_row(rollout, by_step) for rollout, by_step in zip(usable, estimates, strict=True)]
        return rows + [Row([], [], [])] * (len(group) - len(rows))

    def _prepare_inputs(self, generation_batch: list[dict[str, int]]) -> dict[str, Tensor]:
        """TRL's own would shuffle groups apart, losing their shared prefixes, and misalign advantages."""
        position = self._step % self.args.steps_per_generation
        if position == 0:
            self._rows = self._generate_and_score_completions(generation_batch)
        size = self.args.per_device_train_batch_size
        self._batch = rows = self._rows[position * size : (position + 1) * size]
        ids = self._padded(
            [[part.ids[index] for _, part in row.parts for index in part.trained] for row in rows], torch.long
        )
        inputs = {
            "prompt_ids": ids[:, :0],
            "prompt_mask": ids[:, :0],
            "completion_ids": ids,
            "completion_mask": self._padded([[1] * len(row.logprobs) for row in rows], torch.long),
            "advantages": self._padded([row.advantages for row in rows]),
            "old_per_token_logps": self._padded([row.logprobs for row in rows]),
        }
        if self.beta:
            with torch.no_grad():
                inputs["ref_per_token_logps"] = self._logprobs(self.model, REFERENCE)
        return inputs

    def _get_per_token_logps_and_entropies(
        self, model: Any, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, None]:
        logprobs = self._logprobs(model)
        if not logprobs.requires_grad:
            logprobs.requires_grad_()  # nothing was scored, and TRL's backward pass ends here
        # Entropy is estimated from the samples instead, which covers the rows that are not scored.
        return logprobs, torch.zeros_like(logprobs), None

    def _logprobs(self, model: Any, prefix: str = "") -> Tensor:
        """A row with no advantage and no KL term has no gradient, so the sampler's values stand for it."""
        wanted = [row for row in self._batch if any(row.advantages) or (self.beta and row.logprobs)]
        parts = [part for row in wanted for part in row.parts]
        fresh = {
            adapter: iter(
                self._score(model, prefix + adapter, [part for name, part in parts if name == adapter])
            )
            for adapter in dict(parts)
        }
        scored_rows = {id(row): torch.cat([next(fresh[name]) for name, _ in row.parts]) for row in wanted}
        return self._padded([scored_rows.get(id(row), row.logprobs) for row in self._batch])

    def _score(self, model: Any, adapter: str, sequences: Sequence[TokenSequence]) -> Sequence[Tensor]:
        switch_adapter(model, adapter)
        logprobs = score_tokens(model, sequences, self.temperature)
        if logprobs.requires_grad:
            # Checkpointing computes again in the backward pass, which takes one adapter's graph at a time.
            logprobs.register_hook(lambda _: switch_adapter(model, adapter))
        return logprobs.split([len(sequence.trained) for sequence in sequences])

    def _padded(self, rows: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        tensors = [torch.as_tensor(row, dtype=dtype, device=self.accelerator.device) for row in rows]
        # The extra row gives a batch of failed episodes a width.
        return pad_sequence([*tensors, tensors[0].new_zeros(1)], batch_first=True)[:-1]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" not in logs:
            return
        super().log(logs, start_time)
        self._update_logs.append(
            {ours: logs[trl] for trl, ours in _TRL_METRICS.items() if logs.get(trl) is not None}
        )
        step, partial = divmod(self.state.global_step, self.settings.updates_per_step)
        if not partial:
            metrics = {name: mean(values) for name, values in to_columns(self._update_logs).items()}
            self._update_logs = []
            self.report(StepReport(step, self._rollouts, {**metrics, **self._rollout_metrics}))


def _row(rollout: Rollout, advantages: Sequence[float]) -> Row:
    # A team may run out of tokens within a step, which then never happens.
    groups = chains(segment for segment in rollout.segments if segment.step < len(advantages))
    segments = [segment for group in groups for segment in group]
    return Row(
        [(group[0].adapter, merged(group)) for group in groups],
        [value for segment in segments for value in segment.logprobs],
        [advantages[segment.step] for segment in segments for _ in segment.sampled],
    )


def _scored_by_the_environment(**_: Any) -> None:
    raise AssertionError("TRL insists on a reward function, but episodes come with their rewards.")
