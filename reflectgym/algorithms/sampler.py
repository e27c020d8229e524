"""What an algorithm plays its episodes with."""

import random
from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.io.cache import stable_number
from reflectgym.policies.rollout import Policy, Rollout, play_with_retries


class Sampler:
    """What `rollout` is given. Every episode that it plays counts toward the run's episodes and tokens.

    Each call plays its episodes side by side, so a few large calls are faster than many small ones.
    """

    group_size: int
    """`train.group_size`, which is the most episodes that a group may have."""
    random: random.Random
    """A generator that is seeded for these groups."""

    def __init__(self, policy: Policy, env: ToolEnv, group_size: int, seed: int) -> None:
        self.group_size, self.random = group_size, random.Random(stable_number(seed, "rollout"))
        self.played: list[Rollout] = []
        self._policy, self._env, self._seed = policy, env, seed

    def play(self, tasks: Sequence[Task], times: int = 1) -> list[list[Rollout]]:
        """Play tasks from their start.

        Args:
            tasks: The tasks.
            times: How many episodes to play of each.

        Returns:
            For each task, its rollouts. One whose `episode.error` is set has failed, and is never trained on.
        """
        rollouts = self._play(self._policy, [task for task in tasks for _ in range(times)])
        return [rollouts[start : start + times] for start in range(0, len(rollouts), times)]

    def branch(self, points: Sequence[tuple[Rollout, int]]) -> list[Rollout]:
        """Play new episodes that begin as earlier ones did.

        The shared actions are played again through fresh tools, and no token of theirs is sampled again.
        If a tool then gives another result, the branch starts there.

        Args:
            points: For each new episode, an earlier rollout and how many of its steps to keep.

        Returns:
            A whole rollout for each point. Its `shared_steps` says how many steps it kept.
        """
        for rollout, steps in points:
            if not 0 <= steps < max(1, len(rollout.episode.steps)):
                raise ValueError(f"A branch can't keep {steps} of {len(rollout.episode.steps)} steps.")
        policy = self._policy.branching(points)  # type: ignore[attr-defined]
        return self._play(policy, [rollout.episode.task for rollout, _ in points])

    def _play(self, policy: Policy, tasks: Sequence[Task]) -> list[Rollout]:
        seed = stable_number(self._seed, len(self.played)) if self.played else self._seed
        rollouts = play_with_retries(policy, self._env, tasks, seed) if tasks else []
        self.played += rollouts
        return rollouts
