"""RL through TRL's `GRPOTrainer`. It keeps the loss and the optimiser; rollouts and advantages are ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import Estimator, find_estimator
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.evaluation.statistics import to_columns
from reflectgym.inference import ranks
from reflectgym.inference.adapters import REFERENCE, add_references, switch_adapter, unfreeze_adapters
from reflectgym.inference.engines.vllm import VllmSampler
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.tokens import DEFAULT_ADAPTER, STAND_IN, TokenSequence
from reflectgym.policies import Policy, Rollout
from reflectgym.policies.local import LocalPolicy
from reflectgym.trainers.rl.arguments import grpo_arguments
from reflectgym.trainers.rl.batches import Batches, Row
from reflectgym.trainers.settings import TrainSettings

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
    step: int
    rollouts: list[Rollout]
    metrics: dict[str, float]


class EpisodeTrainer(GRPOTrainer):
    """TRL is shown only the sampled tokens, so observations get no loss. Scoring sees transcripts.

    Every rank holds the whole batch, and trains on its share of each update's rows.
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
        """`schedule` lists the tasks of every step, in order. `player` makes an agent of the model."""
        super().__init__(
            model=policy.model,
            reward_funcs=_scored_by_the_environment,
            args=grpo_arguments(policy, settings, algo, env.most_steps, output_dir=output_dir, seed=seed),
            train_dataset=Dataset.from_dict({"prompt": list(range(len(schedule)))}),  # it only sets the pace
            processing_class=policy.chat.tokenizer,
        )
        self.aux_loss_enabled = False
        self.beta = algo.beta
        if self.beta:
            add_references(self.model)
        unfreeze_adapters(self.model)
        sampler = policy.at_temperature(self.temperature)
        if self.use_vllm:
            sampler.engine = VllmSampler(self.vllm_generation, policy.chat.stop_tokens, policy.max_tokens)
        self.sampler = player(sampler) if player else sampler
        estimator = estimator or find_estimator(algo.estimator, algo.gamma, env.rubric.weights)
        self.batches = Batches(env, schedule, settings, algo, estimator, seed)
        self.settings, self.algo, self.report = settings, algo, report
        self._is_half_precision = policy.model.dtype != torch.float32
        self._update_logs: list[dict[str, float]] = []

    def _prepare_inputs(self, _: Any) -> dict[str, Tensor]:
        """TRL's own would shuffle groups apart, losing their shared prefixes, and misalign advantages."""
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
        """None where the sampler's own will do."""
        if self.use_vllm:
            # Its arithmetic is not the trainer's. TRL corrects for the gap, and logs it over every row.
            return self._logprobs(self.model, every_row=True)
        # In half precision, rounding alone can put a whole episode's ratio outside its clip.
        is_rough = self.algo.ratio in ("geometric", "product") and self._is_half_precision
        return self._logprobs(self.model) if is_rough else None

    def _get_per_token_logps_and_entropies(
        self, model: Any, *_: Any, **__: Any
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
        """An episode's ratio is a mean in logarithms. Times the length, that is the product."""
        if self.algo.ratio != "product":
            return logprobs
        return logprobs * logprobs.new_tensor([[len(row.logprobs)] for row in self._rows])

    def _has_gradient(self, row: Row) -> bool:
        return any(row.advantages) or bool(self.beta and row.logprobs)

    def _logprobs(self, model: Any, prefix: str = "", every_row: bool = False) -> Tensor:
        """A row with no gradient is not scored: the sampler's values stand for it."""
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

    def _score(self, model: Any, adapter: str, sequences: Sequence[TokenSequence]) -> Sequence[Tensor]:
        switch_adapter(model, adapter)
        logprobs = score_tokens(model, sequences, self.temperature)
        if logprobs.requires_grad:
            # Checkpointing computes again in the backward pass, which takes one adapter's graph at a time.
            logprobs.register_hook(lambda _: switch_adapter(model, adapter))
        return logprobs.split([len(sequence.trained) for sequence in sequences])

    def _padded(self, rows: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        tensors = [torch.as_tensor(row, dtype=dtype, device=self.accelerator.device) for row in rows]
        # The extra row gives a batch of failed episodes a width. TRL takes a width of 1 to mean a sequence.
        return pad_sequence([*tensors, tensors[0].new_zeros(2)], batch_first=True)[:-1]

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
            self.report(StepReport(step, self._batch.rollouts, {**metrics, **self._batch.metrics}))
            self.control.should_training_stop |= self.batches.is_spent


def _cut(rows: Sequence[Row], size: int) -> list[list[Row]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def _scored_by_the_environment(**_: Any) -> None:
    raise AssertionError("TRL insists on a reward function, but episodes come with their rewards.")
