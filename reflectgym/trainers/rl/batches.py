"""A step's batch: playing its groups, and giving every sampled token an advantage."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import Advantages, Estimator, normalise_batch
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.errors import ReflectGymError, ServiceError
from reflectgym.inference.tokens import TokenSequence, chains, merged
from reflectgym.io.cache import stable_number
from reflectgym.policies import Policy, Rollout
from reflectgym.policies.rollout import play_with_retries
from reflectgym.trainers.settings import TrainSettings

MOST_ERRORS = 0.1  # the share of a step's episodes that may fail; one whole group always may


@dataclass(frozen=True)
class Row:
    """One episode as the loss sees it, with a value for each sampled token. A failed episode has none."""

    parts: list[tuple[str, TokenSequence]]  # each with the name of the adapter that wrote it
    logprobs: list[float]
    advantages: list[float]


NO_ROW = Row([], [], [])


@dataclass(frozen=True)
class Batch:
    """What one step played, the rows that it trains on, and the metrics of its sampling."""

    rollouts: list[Rollout]  # all that were played, whether or not they are trained on
    rows: list[Row]
    metrics: dict[str, float]


@dataclass
class Batches:
    """Plays the schedule a step at a time. Tasks that dynamic sampling draws come out of the same budget."""

    env: ToolEnv
    schedule: Sequence[Task]
    settings: TrainSettings
    algo: GRPO
    estimator: Estimator
    seed: int
    tasks_played: int = 0
    tokens_sampled: int = 0

    @property
    def is_spent(self) -> bool:
        """Whether every task of the schedule has been played."""
        return self.tasks_played >= len(self.schedule)

    def draw(self, policy: Policy) -> Batch:
        """Play the next step's groups, and estimate their advantages."""
        played: list[Rollout] = []
        kept: list[tuple[list[Rollout], Advantages]] = []
        flat = []
        for _ in range(1 + self.algo.resample):
            for group in self._play(policy, self.settings.tasks_per_step - len(kept)):
                played += group
                usable = [one for one in group if one.episode.error is None and one.episode.steps]
                advantages = self._estimate(usable)
                flat.append(not any(map(any, advantages)))
                if not (flat[-1] and self.algo.resample):
                    kept.append((usable, advantages))
        self._check_errors(played)
        logprobs = [value for rollout in played for segment in rollout.segments for value in segment.logprobs]
        self.tokens_sampled += len(logprobs)
        metrics = {
            "zero_advantage_groups": fmean(flat),
            "entropy": -sum(logprobs) / max(1, len(logprobs)),
            "episodes": self.tasks_played * self.settings.group_size,
            "sampled_tokens": self.tokens_sampled,
        }
        return Batch(played, self._rows(kept), metrics)

    def _check_errors(self, played: Sequence[Rollout]) -> None:
        """Stop if many episodes failed, because the update would learn only from those that survived."""
        errors = [rollout.episode.error for rollout in played if rollout.episode.error]
        if len(errors) > min(len(played) - 1, max(self.settings.group_size, MOST_ERRORS * len(played))):
            raise ServiceError(
                f"{len(errors)} of a step's {len(played)} episodes failed on every try, so training stops. "
                f"The first error: {errors[0]}"
            )

    def _play(self, policy: Policy, count: int) -> list[list[Rollout]]:
        tasks, size = self.schedule[self.tasks_played :][:count], self.settings.group_size
        if not tasks:
            return []
        seed = stable_number(self.seed, self.tasks_played)
        rollouts = play_with_retries(policy, self.env, [task for task in tasks for _ in range(size)], seed)
        self.tasks_played += len(tasks)
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    def _estimate(self, group: Sequence[Rollout]) -> Advantages:
        episodes = [rollout.episode for rollout in group]
        if not episodes:
            return []
        try:
            advantages = [[float(value) for value in steps] for steps in self.estimator(episodes)]
            if [len(steps) for steps in advantages] != [len(episode.steps) for episode in episodes]:
                raise ValueError("the lengths are not those of the episodes")
        except Exception as error:
            raise ReflectGymError(
                f"algo.estimator={self.algo.estimator} must return a list for each episode, with a number "
                f"for each of its steps. {type(error).__name__}: {error}"
            ) from error
        return advantages

    def _rows(self, groups: Sequence[tuple[list[Rollout], Advantages]]) -> list[Row]:
        batch = [steps for _, advantages in groups for steps in advantages]
        estimates = iter(normalise_batch(batch) if self.algo.normalise_batch and batch else batch)
        rows: list[Row] = []
        for group, _ in groups:
            rows += map(_row, group, islice(estimates, len(group)))
            rows += [NO_ROW] * (self.settings.group_size - len(group))
        return rows + [NO_ROW] * (self.settings.episodes_per_step - len(rows))


def _row(rollout: Rollout, advantages: Sequence[float]) -> Row:
    # A team may run out of tokens within a step, which then never happens.
    groups = chains(segment for segment in rollout.segments if segment.step < len(advantages))
    segments = [segment for group in groups for segment in group]
    return Row(
        [(group[0].adapter, merged(group)) for group in groups],
        [value for segment in segments for value in segment.logprobs],
        [advantages[segment.step] for segment in segments for _ in segment.sampled],
    )
