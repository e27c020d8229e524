"""A step's batch: choosing its tasks, playing its groups, and giving every sampled token an advantage."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from reflectgym.algorithms import Batch, History, LossBatch, Outcome, Sampler
from reflectgym.algorithms.advantages import find_estimator
from reflectgym.algorithms.batch import Tokens
from reflectgym.algorithms.history import Schedule
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.errors import ServiceError
from reflectgym.io.cache import stable_number
from reflectgym.policies import Policy, Rollout
from reflectgym.trainers.rl.hooks import Hooks
from reflectgym.trainers.rl.passes import PolicyPasses, Scores, padded, trained_chains
from reflectgym.trainers.settings import TrainSettings

MOST_ERRORS = 0.1  # the share of a step's episodes that may fail; one whole group always may


@dataclass(frozen=True)
class Drawn:
    """What one step played, what it trains on, and the metrics of its sampling."""

    rollouts: list[Rollout]  # all that were played, whether or not they are trained on
    metrics: dict[str, float]
    batch: Batch | None = None  # None if no episode is left to train on
    advantages: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    places: list[int | None] = field(default_factory=list)  # the batch's row at each of TRL's, or None

    def for_loss(
        self,
        rows: Sequence[int],
        scores: Sequence[Scores],
        passes: int,
        whole_groups: bool,
        loss: Callable[[Tensor], Tensor],
    ) -> LossBatch:
        """Some rows of the batch, with their fresh scores. The step has so many `passes` with any row."""
        batch = self.batch
        assert batch is not None
        width = max(len(own[0]) for own in scores)

        def cut(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: cut(one) for name, one in value.items()}
            if not isinstance(value, Tensor):
                return [value[row] for row in rows] if isinstance(value, list) else value
            return value[list(rows), :width] if value.shape[:2] == batch.mask.shape else value[list(rows)]

        group_of = [index for index, group in enumerate(batch.groups) for _ in group]
        fresh = [padded(own, batch.mask.device) for own in zip(*scores, strict=True)]
        logprobs, entropies, hidden_states = (*fresh, *[torch.zeros(0)] * 2)[:3]
        return LossBatch(
            **{one.name: cut(getattr(batch, one.name)) for one in fields(Tokens)},
            advantages=cut(self.advantages),
            logprobs=logprobs,
            entropies=entropies,
            hidden_states=hidden_states,
            tokens_per_pass=batch.mask.sum().item() / passes,
            standard_loss=loss,
            group_rows=[list(own) for _, own in groupby(range(len(rows)), lambda at: group_of[rows[at]])]
            if whole_groups
            else None,
        )


@dataclass
class Progress:
    """How far RL has come."""

    steps: int = 0
    tasks: int = 0
    episodes: int = 0
    tokens: int = 0
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)


@dataclass
class Batches:
    """Plays a step at a time. Tasks that dynamic sampling draws come out of the same budget."""

    env: ToolEnv
    schedule: Schedule
    settings: TrainSettings
    hooks: Hooks
    passes: PolicyPasses
    seed: int
    done: Progress = field(default_factory=Progress)
    on_chosen: Callable[[Sequence[Task]], object] = list  # is told of tasks before they are trained on

    @property
    def is_spent(self) -> bool:
        """Whether the budget of tasks, or of sampled tokens, is used up."""
        return not self._tasks_left or self.done.tokens >= (self.settings.tokens or torch.inf)

    @property
    def _tasks_left(self) -> int:
        return self.settings.steps * self.settings.tasks_per_step - self.done.tasks

    def state(self) -> dict[str, Any]:
        """All that a resumed run needs besides the policy, as plain values."""
        outcomes = {task: list(map(tuple, own)) for task, own in self.done.outcomes.items()}
        done = {**vars(self.done), "outcomes": outcomes}
        return {"done": done, "position": self.schedule.position, "algorithm": self.hooks.state()}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned."""
        outcomes = {task: [Outcome(*one) for one in own] for task, own in state["done"]["outcomes"].items()}
        self.done, self.schedule.position = (
            Progress(**{**state["done"], "outcomes": outcomes}),
            state["position"],
        )
        self.hooks.restore(state["algorithm"])

    def draw(self, policy: Policy) -> Drawn:
        """Play the next step's groups, and estimate their advantages."""
        self.done.steps += 1
        self.hooks.reseed(self.done.steps)
        played: list[Rollout] = []
        kept: list[list[Rollout]] = []
        tasks_before = self.done.tasks
        for _ in range(1 + self.hooks.algo.resample):
            if count := min(self.settings.tasks_per_step - len(kept), self._tasks_left):
                kept += filter(self._is_kept, self._play(policy, count, played))
        self._check_errors(played)
        logprobs = [value for rollout in played for turn in rollout.new_segments for value in turn.logprobs]
        self.done.episodes += len(played)
        self.done.tokens += len(logprobs)
        metrics = {
            "zero_advantage_groups": 1.0,
            "entropy": -sum(logprobs) / max(1, len(logprobs)),
            "episodes": self.done.episodes,
            "sampled_tokens": self.done.tokens,
        }
        if not any(kept):
            return Drawn(played, metrics, places=[None] * self.settings.episodes_per_step)
        batch = self._batch([group for group in kept if group])
        advantages = self.hooks.advantages(batch)
        teaching = sum(bool(own.any()) for own in advantages.split(list(map(len, batch.groups))))
        metrics["zero_advantage_groups"] -= teaching / (self.done.tasks - tasks_before)
        return Drawn(played, metrics, batch, advantages, self._places(kept))

    def _play(self, policy: Policy, count: int, played: list[Rollout]) -> list[list[Rollout]]:
        """Return the groups without their failed episodes, and add every episode to `played`."""
        done, settings = self.done, self.settings
        seed = stable_number(self.seed, done.tasks)
        generator = random.Random(stable_number(seed, "tasks"))
        history = History(
            count, self.schedule.tasks, done.outcomes, self.schedule, done.steps, settings.steps, generator
        )
        self.on_chosen(tasks := self.hooks.next_tasks(history))
        groups = self.hooks.rollout(tasks, sampler := Sampler(policy, self.env, settings.group_size, seed))
        done.tasks += count
        played += sampler.played
        usable = [[one for one in group if not one.episode.error and one.episode.steps] for group in groups]
        for group in usable:
            if group:
                success = fmean(one.episode.metrics["success"] for one in group)
                outcome = Outcome(done.steps, success, fmean(one.episode.total_reward for one in group))
                done.outcomes.setdefault(group[0].episode.task.id, []).append(outcome)
        return usable

    def _is_kept(self, group: Sequence[Rollout]) -> bool:
        algo = self.hooks.algo
        if not (algo.resample and group):
            return not algo.resample
        estimate = find_estimator(algo.estimator, algo.gamma, self.env.rubric.weights)
        return any(map(any, estimate([one.episode for one in group])))

    def _check_errors(self, played: Sequence[Rollout]) -> None:
        """Stop if many episodes failed, because the update would learn only from those that survived."""
        errors = [rollout.episode.error for rollout in played if rollout.episode.error]
        if len(errors) > min(len(played) - 1, max(self.settings.group_size, MOST_ERRORS * len(played))):
            raise ServiceError(
                f"{len(errors)} of a step's {len(played)} episodes failed on every try, so training stops. "
                f"The first error: {errors[0]}"
            )

    def _batch(self, groups: list[list[Rollout]]) -> Batch:
        rollouts, device = [one for group in groups for one in group], self.passes.policy.model.device
        turns = [[turn for chain in trained_chains(one) for turn in chain] for one in rollouts]
        ids = [[token for turn in own for token in turn.sampled] for own in turns]
        return Batch(
            step=self.done.steps,
            rollouts=rollouts,
            tokens=padded(ids, device, torch.long),
            mask=padded([[1] * len(own) for own in ids], device),
            turns=padded(
                [[turn.step for turn in own for _ in turn.sampled] for own in turns], device, torch.long
            ),
            old_logprobs=padded(
                [[value for turn in own for value in turn.logprobs] for own in turns], device
            ),
            reference_logprobs=self.passes.reference_logprobs(rollouts)
            if self.hooks.algo.uses_reference
            else None,
            extras={},
            groups=groups,
            reward_weights=self.env.rubric.weights,
            passes=self.passes,
        )

    def _places(self, groups: Sequence[Sequence[Rollout]]) -> list[int | None]:
        """TRL takes a fixed number of rows, so a missing episode leaves a gap in its group."""
        places: list[int | None] = []
        start = 0
        for group in groups:
            places += [*range(start, start + len(group)), *[None] * (self.settings.group_size - len(group))]
            start += len(group)
        return places + [None] * (self.settings.episodes_per_step - len(places))
