"""A few short steps of RL through the real trainer, to see that they run and that both sides agree."""

import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from reflectgym.algorithms import GRPO, Batch
from reflectgym.algorithms.history import Schedule
from reflectgym.envs import ToolEnv
from reflectgym.experiment.config import Config
from reflectgym.experiment.doctor.findings import Finding
from reflectgym.inference.engines.queued import logprob_gaps
from reflectgym.policies.local import LocalPolicy
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.rl.trainer import EpisodeTrainer, StepReport

STEPS, EPISODES, ACTION_TOKENS = 3, 2, 16
LEARNING_RATE = {True: 2e-4, False: 2e-6}  # with a LoRA and without. Stale weights must show in the gap
WIDEST_GAP = {"float32": 1e-3, "bfloat16": 0.05}  # the mean over tokens


def check_steps(policy: LocalPolicy, env: ToolEnv, config: Config) -> Iterator[Finding]:
    """Train the policy in place, on short episodes."""
    policy.settings = replace(policy.settings, max_action_tokens=ACTION_TOKENS)
    settings = replace(
        config.train,
        steps=STEPS,
        tokens=None,
        tasks_per_step=1,
        group_size=EPISODES,
        updates_per_step=1,
        learning_rate=LEARNING_RATE[config.lora.enabled],
    )
    gaps: list[torch.Tensor] = []

    @dataclass
    class Trial(GRPO):
        def advantages(self, batch: Batch) -> Any:
            """An untrained policy's episodes may all score alike, and would then give no gradient."""
            turns = (segment for rollout in batch.rollouts for segment in rollout.segments)
            gaps.extend(logprob_gaps(policy.model, turn, settings.temperature) for turn in turns)
            # Opposite values would cancel where a confident model plays one episode twice.
            return [-0.5 if row % 2 else 1.0 for row in range(len(batch.rollouts))]

    reports: list[StepReport] = []
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        tasks = Schedule(env.tasks, config.seed)
        train_quietly(
            EpisodeTrainer(policy, env, tasks, settings, Trial(), config.seed, scratch, reports.append)
        )
    norms = [report.metrics["grad_norm"] for report in reports]
    text = (
        f"{len(reports)} of RL in {time.monotonic() - start:.0f} s, "
        f"with gradient norms of {', '.join(f'{norm:.2g}' for norm in norms)}"
    )
    if gaps and all(0 < norm < math.inf for norm in norms):
        yield Finding("Steps", text)
    else:
        yield Finding("Steps", text, "problem", "Try policy.dtype=float32, or a higher policy.max_tokens.")
        return
    gap = torch.cat(gaps)
    text = (
        f"the sampler's log-probabilities are {gap.mean():.1e} from the trainer's on average, "
        f"and at most {gap.max():.1e}, over {len(gap)} tokens"
    )
    if gap.mean() <= WIDEST_GAP[config.policy.dtype]:
        yield Finding("Gap", text)
    else:
        yield Finding("Gap", text, "problem", "Try policy.engine=builtin, or policy.dtype=float32.")
