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

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import Estimator, find_estimator
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.evaluation.statistics import to_columns
from reflectgym.inference import ranks
from reflectgym.inference.adapters import REFERENCE, Model, add_references, switch_adapter, unfreeze_adapters
from reflectgym.inference.engines.vllm import VllmEngine
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.tokens import DEFAULT_ADAPTER, STAND_IN, TokenSequence
from reflectgym.policies import Policy, Rollout
from reflectgym.policies.local import LocalPolicy
from reflectgym.trainers.arguments import trainer_arguments
from reflectgym.trainers.rl.batches import Batches, Row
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
    """One finished step: its number from 1, every rollout that it played, and its training metrics."""

    step: int
    rollouts: list[Rollout]
    metrics: dict[str, float]


class EpisodeTrainer(GRPOTrainer):
    """TRL's trainer, with our episodes and advantages.

    TRL is shown only the sampled tokens, so observations get no loss, but those tokens are scored within
    their whole transcripts. Every rank holds the whole batch, and trains on its share of each update's rows.

    Args:
        policy: The policy, whose model has the adapters to train.
        env: The environment.
        schedule: The tasks of every step, in order.
        settings: The `train.KEY=` settings.
        algo: The algorithm.
        seed: The seed of sampling.
        output_dir: A folder that TRL may create. Nothing is saved in it.
        report: Called after each step.
        estimator: Computes a group's advantages. By default it is the algorithm's.
        player: Builds the agent that plays from the sampling model. By default the model plays itself.
    """

    def __init__(
        self,
        policy: LocalPolicy,
        env: ToolEnv,
        schedule: Sequence[Task],
        settings: TrainSettings,
        algo: GRPO,
        seed: int,
        output_dir: str,
        report: Callable[[StepReport], None],
        estimator: Estimator | None = None,
        player: Callable[[LocalPolicy], Policy] | None = None,
    ) -> None:
        super().__init__(
            model=policy.model,
            reward_funcs=_scored_by_the_environment,
            args=_grpo_config(policy, settings, algo, env.most_steps, output_dir, seed),
            # TRL only counts these rows. The tasks come from the schedule.
            train_dataset=Dataset.from_dict({"prompt": list(range(len(schedule)))}),
            processing_class=policy.chat.tokenizer,
        )
        self.aux_loss_enabled = False
        self.beta = algo.beta
        if self.beta:
            add_references(self.model)
        unfreeze_adapters(self.model)
        sampler = policy.at_temperature(self.temperature)
        if self.use_vllm:
            engine = VllmEngine(self.vllm_generation, policy.chat.stop_tokens, policy.max_tokens)
            sampler = sampler.with_engine(engine)
        self.sampler = player(sampler) if player else sampler
        estimator = estimator or find_estimator(algo.estimator, algo.gamma, env.rubric.weights)
        self.batches = Batches(env, schedule, settings, algo, estimator, seed)
        self.settings, self.algo, self.report = settings, algo, report
        self._is_half_precision = policy.model.dtype != torch.float32
        self._update_logs: list[dict[str, float]] = []

    def _send_telemetry(self) -> None:
        """Skip TRL's usage report, which contacts the hub from a thread that outlives the run."""

    def _prepare_inputs(self, _: Any) -> dict[str, Tensor]:
        """Return the next micro-batch in order. TRL's shuffle would separate a group's shared prefixes."""
        position = self._step % self.args.steps_per_generation
        if position == 0:
            self._begin_step()
        self._rows, self._update_has_work, old = self._micro_batches[position]
        rows = self._rows
        ids = self._padded(
            [[part.ids[index] for _, part in row.parts for index in part.trained] for row in rows], torch.long
        )
        inputs = {
            "prompt_ids": ids[:, :0],
            "prompt_mask": ids[:, :0],
            "completion_ids": ids,
            "completion_mask": self._padded([[1] * len(row.logprobs) for row in rows], torch.long),
            "advantages": self._padded([row.advantages for row in rows]),
            "num_items_in_batch": ids.new_tensor(sum(len(row.logprobs) for row in self._batch.rows)).float(),
        }
        if self.algo.ratio != "none":
            sampled = self._padded([row.logprobs for row in rows])
            old = sampled if old is None else old
            inputs["old_per_token_logps"] = self._for_the_ratio(old)
            inputs["sampling_per_token_logps"] = inputs["old_per_token_logps"] + (sampled - old)
        if self.beta:
            with torch.no_grad():
                inputs["ref_per_token_logps"] = self._logprobs(self.model, REFERENCE)
        self._inputs = inputs
        return inputs

    def _begin_step(self) -> None:
        if self.use_vllm:
            switch_adapter(self.model, DEFAULT_ADAPTER)
            self.vllm_generation.sync_weights()
        self._batch = self.batches.draw(self.sampler)
        self._micro_batches: list[tuple[list[Row], bool, Tensor | None]] = []
        for update in _cut(self._batch.rows, len(self._batch.rows) // self.settings.updates_per_step):
            self._update_has_work = any(map(self._has_gradient, update))
            own = [update[index] for index in ranks.share(len(update))]
            for rows in _cut(own, self.args.per_device_train_batch_size):
                self._rows = rows
                self._micro_batches.append((rows, self._update_has_work, self._old_logprobs()))

    @torch.no_grad()
    def _old_logprobs(self) -> Tensor | None:
        """Score the rows before any update, or return None where the sampler's own values will do."""
        if self.use_vllm:
            # vLLM computes in another way. TRL corrects for the gap, and logs it over every row.
            return self._logprobs(self.model, every_row=True)
        # In half precision, rounding alone can put a whole episode's ratio outside its clip.
        needs_rescoring = self.algo.ratio in ("geometric", "product") and self._is_half_precision
        return self._logprobs(self.model) if needs_rescoring else None

    def _get_per_token_logps_and_entropies(
        self, model: Model, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, None]:
        logprobs = self._logprobs(model)
        if not logprobs.requires_grad:
            logprobs.requires_grad_()  # nothing was scored, and TRL's backward pass ends here
        logprobs = self._for_the_ratio(logprobs)
        if self.algo.ratio in ("geometric", "product"):
            self._share_the_ratio(logprobs.detach())
        # Entropy is estimated from the samples instead, which covers the rows that are not scored.
        return logprobs, torch.zeros_like(logprobs), None

    def _share_the_ratio(self, logprobs: Tensor) -> None:
        """GSPO's token form: a token's ratio has its episode's value, and its own gradient.

        TRL's ratio of a sequence would give every token the episode's mean advantage. So the old
        log-probabilities, which TRL reads next, are moved until each token's ratio is the episode's.
        """
        old, mask = self._inputs["old_per_token_logps"], self._inputs["completion_mask"]
        log_ratio = logprobs - old
        shift = log_ratio - (log_ratio * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
        old += shift * mask
        self._inputs["sampling_per_token_logps"] += shift * mask  # vLLM's gap stays as it is

    def _for_the_ratio(self, logprobs: Tensor) -> Tensor:
        """Scale by the episode's length for `ratio=product`, since a shared ratio is a mean of logarithms."""
        if self.algo.ratio != "product":
            return logprobs
        return logprobs * logprobs.new_tensor([[len(row.logprobs)] for row in self._rows])

    def _has_gradient(self, row: Row) -> bool:
        return any(row.advantages) or bool(self.beta and row.logprobs)

    def _logprobs(self, model: Model, prefix: str = "", every_row: bool = False) -> Tensor:
        """Score the current rows. A row with no gradient is skipped, and keeps the sampler's values."""
        wanted = [row for row in self._rows if self._has_gradient(row) or (every_row and row.parts)]
        parts = [part for row in wanted for part in row.parts]
        if ranks.count() > 1 and (self._update_has_work or every_row):
            # Every rank must take part in every pass, so one with less to do scores two-token stand-ins.
            parts += [(DEFAULT_ADAPTER, STAND_IN)] * (len(self._rows) - len(wanted))
        fresh = {
            adapter: iter(
                self._score(model, prefix + adapter, [part for name, part in parts if name == adapter])
            )
            for adapter in dict(parts)
        }
        scored_rows = {id(row): torch.cat([next(fresh[name]) for name, _ in row.parts]) for row in wanted}
        logprobs = self._padded([scored_rows.get(id(row), row.logprobs) for row in self._rows])
        return logprobs + 0 * sum(left.sum() for scores in fresh.values() for left in scores)

    def _score(self, model: Model, adapter: str, sequences: Sequence[TokenSequence]) -> Sequence[Tensor]:
        switch_adapter(model, adapter)
        logprobs = score_tokens(model, sequences, self.temperature)
        if logprobs.requires_grad:
            # Checkpointing computes again in the backward pass, which takes one adapter's graph at a time.
            logprobs.register_hook(lambda _: switch_adapter(model, adapter))
        return logprobs.split([len(sequence.trained) for sequence in sequences])

    def _padded(self, rows: Sequence[Sequence[float] | Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        tensors = [torch.as_tensor(row, dtype=dtype, device=self.accelerator.device) for row in rows]
        # The extra row gives a batch of failed episodes a width. TRL takes a width of 1 to mean a sequence.
        return pad_sequence([*tensors, tensors[0].new_zeros(2)], batch_first=True)[:-1]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Collect each update's metrics, and report their means when a step ends."""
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
            self.report(StepReport(step, self._batch.rollouts, {**metrics, **self._batch.metrics}))
            self.control.should_training_stop |= self.batches.is_spent


def _grpo_config(
    policy: LocalPolicy, settings: TrainSettings, algo: GRPO, most_steps: int, output_dir: str, seed: int
) -> GRPOConfig:
    """Translate our settings to TRL's. `most_steps` is the most steps in an episode."""
    per_rank = settings.episodes_per_step // settings.updates_per_step // ranks.count()
    # TRL averages micro-batches evenly, so they must be of one size for the gradient not to depend on it.
    micro_batch = max(size for size in range(1, settings.micro_batch + 1) if per_rank % size == 0)
    high = algo.epsilon if algo.epsilon_high is None else algo.epsilon_high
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
        loss_type=_LOSS_TYPES[algo.loss],
        max_completion_length=policy.settings.max_action_tokens * most_steps,  # token_sum's divisor
        importance_sampling_level="token",  # the trainer gives each token its episode's ratio, where due
        epsilon=algo.epsilon,
        epsilon_high=1 + high if algo.loss == "cispo" else high,  # for CISPO, TRL takes the cap itself
        beta=0,  # otherwise TRL would make its own reference, of one adapter only
        **(_vllm_arguments(policy, settings, algo) if settings.vllm else {}),
    )


def _vllm_arguments(policy: LocalPolicy, settings: TrainSettings, algo: GRPO) -> dict[str, Any]:
    return {
        "use_vllm": True,
        "vllm_mode": settings.vllm,
        "vllm_server_base_url": settings.vllm_url,
        "vllm_gpu_memory_utilization": settings.vllm_memory,
        "vllm_tensor_parallel_size": settings.vllm_tensor_parallel,
        "vllm_max_model_length": policy.max_tokens,
        "vllm_importance_sampling_correction": algo.ratio != "none",
        "trust_remote_code": policy.settings.trust_remote_code,
        # A turn ends just where the built-in engine would end it.
        "generation_kwargs": {
            "stop_token_ids": sorted(policy.chat.stop_tokens),
            "ignore_eos": True,
            "max_tokens": policy.settings.max_action_tokens,
        },
    }


def _cut(rows: Sequence[Row], size: int) -> list[list[Row]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def _scored_by_the_environment(**_: Any) -> None:
    raise AssertionError("TRL insists on a reward function, but episodes come with their rewards.")
