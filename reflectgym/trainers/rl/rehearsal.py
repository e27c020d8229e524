"""Two steps of the user's own algorithm on scripted episodes, so that a mistake shows early."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import find_estimator
from reflectgym.algorithms.history import Schedule
from reflectgym.algorithms.registry import is_built_in
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.inference import ranks
from reflectgym.policies import OraclePolicy, RandomPolicy, Rollout, ScriptedPolicy
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.rollout import RolloutStore
from reflectgym.trainers.rl.batches import Batches, Drawn
from reflectgym.trainers.rl.hooks import Hooks, Loader
from reflectgym.trainers.rl.passes import PolicyPasses
from reflectgym.trainers.settings import TrainSettings

TASKS = 2
STEPS = 2  # the second has a history
MOST_STEPS = 2  # of a random episode, to keep the passes short


def rehearse(
    algo: GRPO, policy: LocalPolicy, env: ToolEnv, settings: TrainSettings, seed: int, loader: Loader | None
) -> None:
    """Raise whatever the algorithm's hooks would. Neither the algorithm nor the policy is changed."""
    hooks = Hooks(algo, policy, env.tasks, settings.group_size, seed, loader)
    find_estimator(algo.estimator, algo.gamma, env.rubric.weights)
    if is_built_in(algo) and ":" not in algo.estimator:
        return
    small = replace(
        settings,
        tasks_per_step=TASKS,
        updates_per_step=1,
        steps=max(settings.steps, STEPS * (1 + algo.resample)),
    )
    passes = _Passes(policy, settings.temperature, settings.micro_batch)
    batches = Batches(env, Schedule(env.tasks, seed), small, hooks, passes, seed)
    whole_groups = settings.pass_size(ranks.count()) % settings.group_size == 0
    for _ in range(STEPS):
        with env.rubric.deferred():
            drawn = batches.draw(_Understudy(policy, passes))
        if drawn.batch and hooks.has_own_loss:
            _rehearse_loss(hooks, drawn, passes, whole_groups)
        batches.state()


@torch.enable_grad()
def _rehearse_loss(hooks: Hooks, drawn: Drawn, passes: PolicyPasses, whole_groups: bool) -> None:
    assert drawn.batch is not None
    rollouts = drawn.batch.groups[0][:2]
    with torch.no_grad():
        scores, _ = passes.score(passes.policy.model, rollouts, detailed=True)
    inputs = [values.requires_grad_() for own in scores for values in own]

    def standard_loss(advantages: torch.Tensor) -> torch.Tensor:
        """TRL's loss needs its trainer. This one has the same shape and inputs."""
        return -batch.mean(advantages * batch.logprobs)

    batch = drawn.for_loss(range(len(rollouts)), scores, 1, whole_groups, standard_loss)
    gradients = torch.autograd.grad(hooks.loss(batch), inputs, allow_unused=True)
    if not all(one is None or one.isfinite().all() for one in gradients):
        raise InputError(f"{type(hooks.algo).__name__}.loss has a gradient that is not finite.")


class _Passes(PolicyPasses):
    def reference_logprobs(self, rollouts: Sequence[Rollout]) -> torch.Tensor:
        return self.logprobs(rollouts, self.policy)


class _Understudy(ScriptedPolicy):
    """Plays as the oracle or at random, so that returns differ, and gives each episode the model's tokens."""

    name = "rehearsal"

    def __init__(self, policy: LocalPolicy, passes: PolicyPasses) -> None:
        self._policy, self._passes, self._episodes = policy, passes, 0

    def act(self, env: ToolEnv, generator: random.Random) -> str:
        self._episodes += not env.episode.steps
        if self._episodes % 2 and env.can_demonstrate(env.episode.task):
            return OraclePolicy().act(env)
        env.steps_left = min(env.steps_left, MOST_STEPS)
        return RandomPolicy().act(env, generator)

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, store: RolloutStore | None = None
    ) -> list[Rollout]:
        rollouts = super().play(env, tasks, seed, store)
        if played := [one for one in rollouts if one.episode.steps and not one.segments]:
            for one in played:
                one.episode.steps[-1].rewards |= dict.fromkeys(env.rubric.batched_names, 0.0)
                turns = self._policy.chat.segments(one.episode)
                # A scripted episode may be longer than the model can read.
                room = max(1, self._policy.max_tokens - max(len(turn.sampled) for turn in turns))
                one.segments = [replace(turn, context=turn.context[-room:]) for turn in turns]
            for one, row in zip(played, self._passes.logprobs(played, self._policy).tolist(), strict=True):
                values = iter(row)
                for turn in one.segments:
                    turn.logprobs = [next(values) for _ in turn.sampled]
        return rollouts

    def branching(self, _: Any) -> "_Understudy":
        return self
