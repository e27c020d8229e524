"""RL through TRL's `GRPOTrainer`. It keeps the optimiser and the standard losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import pad
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from reflectgym.algorithms import GRPO, LossBatch
from reflectgym.algorithms.history import Schedule
from reflectgym.envs import ToolEnv
from reflectgym.evaluation.statistics import to_columns
from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model, unfreeze
from reflectgym.inference.engines.vllm import VllmEngine
from reflectgym.policies import Policy, Rollout
from reflectgym.policies.local import LocalPolicy
from reflectgym.trainers.arguments import trainer_arguments
from reflectgym.trainers.rl.batches import Batches, Drawn
from reflectgym.trainers.rl.hooks import Hooks, Loader
from reflectgym.trainers.rl.passes import PolicyPasses, Scores, padded
from reflectgym.trainers.settings import TrainSettings

_LOSS_TYPES = {"episode_mean": "grpo", "token_mean": "dapo", "token_sum": "dr_grpo", "cispo": "cispo"}
_TRL_METRICS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "kl": "kl",
    "clip_ratio/region_mean": "clip_ratio",
    "cispo_clip_ratio": "clip_ratio",
    "sampling/sampling_logp_difference/mean": "vllm_logprob_gap",
    "sampling/frac_modified_importance_sampling_ratio": "vllm_masked",
}


@dataclass(frozen=True)
class StepReport:
    """One finished step: its number from 1, what it played, and its training metrics."""

    step: int
    drawn: Drawn
    metrics: dict[str, float]

    @property
    def rollouts(self) -> list[Rollout]:
        """Every rollout that the step played."""
        return self.drawn.rollouts


@dataclass
class _MicroBatch:
    """One rank's rows of one backward pass."""

    rows: list[int]
    update_has_work: bool
    old_logprobs: Tensor | None = None  # where the sampler's own values won't do


class EpisodeTrainer(GRPOTrainer):
    """TRL's trainer, with our episodes and the algorithm's advantages and loss.

    TRL is shown only the sampled tokens, so observations get no loss, but those tokens are scored within
    their whole transcripts. Every rank holds the whole batch, and trains on its share of each update's rows.

    Args:
        policy: The policy, whose model has the weights to train.
        env: The environment.
        schedule: The train tasks, in their default order.
        settings: The `train.KEY=` settings.
        algo: The algorithm.
        seed: The seed of sampling.
        output_dir: A folder that TRL may create. Nothing is saved in it.
        report: Called after each step.
        player: Builds the agent that plays from the sampling model. By default the model plays itself.
        loader: Loads another policy that the algorithm asks for.
    """

    def __init__(
        self,
        policy: LocalPolicy,
        env: ToolEnv,
        schedule: Schedule,
        settings: TrainSettings,
        algo: GRPO,
        seed: int,
        output_dir: str,
        report: Callable[[StepReport], None],
        player: Callable[[LocalPolicy], Policy] | None = None,
        loader: Loader | None = None,
    ) -> None:
        super().__init__(
            model=policy.model,
            reward_funcs=_scored_by_the_environment,
            args=_grpo_config(policy, settings, algo, env.most_steps, output_dir, seed),
            # TRL only counts these rows. The algorithm chooses the tasks.
            train_dataset=Dataset.from_dict(
                {"prompt": list(range(settings.steps * settings.tasks_per_step))}
            ),
            processing_class=policy.chat.tokenizer,
        )
        self.aux_loss_enabled = False
        self.hooks = Hooks(algo, policy, schedule.tasks, settings.group_size, seed, loader)
        self.passes = PolicyPasses(policy, self.temperature, self.args.per_device_train_batch_size)
        if self.hooks.algo.uses_reference:
            self.passes.keep_reference()
        unfreeze(self.model)
        sampler = policy.at_temperature(self.temperature)
        # TRL was told of no vLLM, since the engine is ours. From here on, its loss corrects for the gap.
        self.use_vllm = isinstance(sampler.engine, VllmEngine)
        self.sampler = player(sampler) if player else sampler
        self.batches = Batches(env, schedule, settings, self.hooks, self.passes, seed)
        self.settings, self.algo, self.report = settings, self.hooks.algo, report
        self._is_half_precision = policy.model.dtype != torch.float32
        self._update_logs: list[dict[str, float]] = []
        self.add_callback(_UpdatingParts(self.hooks, settings.max_grad_norm))

    def _send_telemetry(self) -> None:
        """Skip TRL's usage report, which contacts the hub from a thread that outlives the run."""

    def _prepare_inputs(self, _: Any) -> dict[str, _MicroBatch]:
        """Return the next micro-batch in order. TRL's shuffle would separate a group's shared prefixes."""
        position = self._step % self.args.steps_per_generation
        if position == 0:
            self._begin_step()
        return {"micro_batch": self._micro_batches[position]}

    def _begin_step(self) -> None:
        self._drawn = self.batches.draw(self.sampler)
        # An algorithm may change these as it goes.
        self.beta, self.epsilon_low, self.epsilon_high = self.algo.beta, *_clip_range(self.algo)
        # Under TRL's own loss, a row with no advantage has no gradient.
        every_row = self.hooks.has_own_loss or bool(self.beta)
        self._has_gradient = [every_row or found for found in self._drawn.advantages.any(1).tolist()]
        self._micro_batches: list[_MicroBatch] = []
        for update in _cut(self._drawn.places, len(self._drawn.places) // self.settings.updates_per_step):
            has_work = any(self._has_gradient[row] for row in update if row is not None)
            own = [update[index] for index in ranks.share(len(update))]
            for places in _cut(own, self.args.per_device_train_batch_size):
                micro = _MicroBatch([row for row in places if row is not None], has_work)
                self._rescore(micro)
                self._micro_batches.append(micro)

    @torch.no_grad()
    def _rescore(self, micro: _MicroBatch) -> None:
        """Score the rows before any update, where the sampler's own values won't do."""
        # vLLM computes in another way. TRL corrects for the gap, and logs it over every row.
        # In half precision, rounding alone can put a whole episode's ratio outside its clip.
        shares_ratio = self.algo.ratio in ("geometric", "product")
        if self._drawn.batch and (self.use_vllm or (shares_ratio and self._is_half_precision)):
            scores, _ = self._scores(self.model, micro.rows, micro.update_has_work, every_row=self.use_vllm)
            micro.old_logprobs = padded([own[0] for own in scores], self.model.device) if scores else None

    def _scores(
        self, model: Model, rows: list[int], has_work: bool, every_row: bool = False, detailed: bool = False
    ) -> tuple[list[Scores], Tensor | float]:
        """Score rows of the batch. One with no gradient is skipped, and keeps the sampler's values."""
        batch = self._drawn.batch
        assert batch is not None
        wanted = [row for row in rows if every_row or self._has_gradient[row]]
        # Every rank must take part in every pass, so one with less to do scores two-token stand-ins.
        takes_part = ranks.count() > 1 and (has_work or every_row)
        stand_ins = (self.args.per_device_train_batch_size - len(wanted)) * takes_part
        scores, zero = self.passes.score(model, [batch.rollouts[row] for row in wanted], detailed, stand_ins)
        fresh = dict(zip(wanted, scores, strict=True))
        return [fresh.get(row) or (batch.old_logprobs[row, batch.mask[row] > 0],) for row in rows], zero

    def compute_loss(self, model: Model, inputs: dict[str, _MicroBatch], *_: Any, **__: Any) -> Tensor:
        """The algorithm's loss of one micro-batch, as its share of the update's."""
        micro, nothing = inputs["micro_batch"], torch.zeros((), device=self.model.device, requires_grad=True)
        if self._drawn.batch is None or not (micro.rows or ranks.count() > 1):
            return nothing + 0
        # TRL's loss talks to the other ranks, so one whose episodes all failed goes through it with another.
        rows = micro.rows or [0]
        scores, zero = self._scores(model, rows, micro.update_has_work, detailed=self.hooks.has_own_loss)
        scores[0] = (scores[0][0] + nothing, *scores[0][1:])  # there is a gradient even if no row was scored
        size = self.args.per_device_train_batch_size
        # The algorithm's means are over the passes that have any episode, so that what it logs of them holds.
        filled = [any(row is not None for row in places) for places in _cut(self._drawn.places, size)]
        share, whole_groups = mean(filled), size % self.settings.group_size == 0

        def standard_loss(advantages: Tensor) -> Tensor:
            return self._standard_loss(batch, micro, advantages) * share

        batch = self._drawn.for_loss(rows, scores, sum(filled), whole_groups, standard_loss)
        loss = self.hooks.loss(batch, counts=bool(micro.rows)) / share + zero + 0 * batch.logprobs.sum()
        return loss / self.current_gradient_accumulation_steps

    def _standard_loss(self, batch: LossBatch, micro: _MicroBatch, advantages: Tensor) -> Tensor:
        """TRL's loss, as if this micro-batch were a whole update."""
        assert self._drawn.batch is not None
        mask, logprobs = batch.mask * bool(micro.rows), batch.logprobs
        inputs = {"completion_ids": batch.tokens, "completion_mask": mask, "advantages": advantages}
        if self.algo.ratio != "none":
            old = batch.old_logprobs if micro.old_logprobs is None else micro.old_logprobs
            engines_gap = batch.old_logprobs - old
            if self.algo.ratio == "product":  # a shared ratio is a mean of logarithms
                logprobs, old = (one * batch.mask.sum(1, keepdim=True) for one in (logprobs, old))
            if self.algo.ratio != "token":
                old = _sharing_the_ratio(logprobs.detach(), old, batch.mask)
            inputs |= {"old_per_token_logps": old, "sampling_per_token_logps": old + engines_gap}
        if self.beta:
            if batch.reference_logprobs is None:
                raise ValueError("beta was raised from 0, so uses_reference must be true from the start")
            inputs["ref_per_token_logps"] = batch.reference_logprobs
        # TRL averages over a fixed number of rows, and takes a width of 1 to mean a sequence.
        missing = (0, 1, 0, self.args.per_device_train_batch_size - len(mask))
        inputs = {name: pad(value, missing) for name, value in inputs.items()}
        self._logprobs, empty = pad(logprobs, missing), inputs["completion_ids"][:, :0]
        inputs |= {
            "prompt_ids": empty,
            "prompt_mask": empty,
            "num_items_in_batch": self._drawn.batch.mask.sum(),
        }
        return self._compute_loss(self.model, inputs) * self.current_gradient_accumulation_steps

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor, None]:
        # Entropy is estimated from the samples instead, which covers the rows that are not scored.
        return self._logprobs, torch.zeros_like(self._logprobs), None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Collect each update's metrics, and report their means when a step ends."""
        if "loss" not in logs:
            return
        super().log(logs, start_time)
        self._update_logs.append(
            {ours: logs[trl] for trl, ours in _TRL_METRICS.items() if logs.get(trl) is not None}
        )
        step, updates_into_it = divmod(self.state.global_step, self.settings.updates_per_step)
        if not updates_into_it:
            self._update_logs += [{name: value} for name, value in self.hooks.take_logs()]
            metrics = {name: mean(values) for name, values in to_columns(self._update_logs).items()}
            self._update_logs = []
            self.report(StepReport(step, self._drawn, {**metrics, **self._drawn.metrics}))
            self.control.should_training_stop |= self.batches.is_spent


@dataclass
class _UpdatingParts(TrainerCallback):
    hooks: Hooks
    max_norm: float

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.hooks.update_parts(self.max_norm)


def _sharing_the_ratio(logprobs: Tensor, old: Tensor, mask: Tensor) -> Tensor:
    """GSPO's token form: a token's ratio has its episode's value, and its own gradient.

    TRL's ratio of a sequence would give every token the episode's mean advantage. So the old
    log-probabilities are moved until each token's ratio is the episode's.
    """
    log_ratio = logprobs - old
    return old + (log_ratio - (log_ratio * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)) * mask


def _clip_range(algo: GRPO) -> tuple[float, float]:
    high = algo.epsilon if algo.epsilon_high is None else algo.epsilon_high
    return algo.epsilon, 1 + high if algo.loss_ == "cispo" else high  # for CISPO, TRL takes the cap itself


def _grpo_config(
    policy: LocalPolicy, settings: TrainSettings, algo: GRPO, most_steps: int, output_dir: str, seed: int
) -> GRPOConfig:
    """Translate our settings to TRL's. `most_steps` is the most steps in an episode."""
    per_rank = settings.episodes_per_step // settings.updates_per_step // ranks.count()
    micro_batch = settings.pass_size(ranks.count())
    return trainer_arguments(
        GRPOConfig,
        policy.model,
        output_dir=output_dir,
        seed=seed,
        max_steps=settings.steps * settings.updates_per_step,
        num_generations=settings.group_size,
        generation_batch_size=settings.episodes_per_step,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=per_rank // micro_batch,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=settings.max_grad_norm,
        temperature=settings.temperature,
        activation_checkpointing=settings.gradient_checkpointing,
        disable_dropout=True,
        loss_type=_LOSS_TYPES[algo.loss_],
        max_completion_length=policy.settings.max_action_tokens * most_steps,  # token_sum's divisor
        importance_sampling_level="token",  # the trainer gives each token its episode's ratio, where due
        beta=0,  # otherwise TRL would make its own reference, of one adapter only
        vllm_importance_sampling_correction=algo.ratio != "none",
    )


def _cut(rows: Sequence[int | None], size: int) -> list[list[int | None]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def _scored_by_the_environment(**_: Any) -> None:
    raise AssertionError("TRL insists on a reward function, but episodes come with their rewards.")
