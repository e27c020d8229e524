"""Tree-GRPO: a group is a few trees, whose episodes share their first steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflectgym.algorithms.advantages import standardise
from reflectgym.algorithms.base import ESTIMATOR_SETTINGS, GRPO, Loss
from reflectgym.algorithms.batch import Batch, Setup
from reflectgym.algorithms.sampler import Sampler
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.policies.rollout import Rollout
from reflectgym.settings import Positive


@dataclass
class TreeGRPO(GRPO):
    """Episodes branch from the steps of a few others. An advantage is within the tree, plus across trees."""

    name: str = "tree_grpo"
    loss_: Loss = "token_mean"
    trees: Positive = 2
    """How many of a group's episodes are played from the start. The rest branch from those."""

    def setup(self, run: Setup) -> None:
        if run.group_size % self.trees or run.group_size == self.trees:
            raise InputError(
                f"train.group_size={run.group_size} must be a multiple of algo.trees={self.trees}, and "
                "larger, so that each tree has branches."
            )

    def rollout(self, tasks: Sequence[Task], sampler: Sampler) -> list[list[Rollout]]:
        roots = sampler.play(tasks, self.trees)
        each = sampler.group_size // self.trees - 1
        points = [
            (root, sampler.random.randrange(max(1, len(root.episode.steps))))
            for group in roots
            for root in group
            for _ in range(each)
        ]
        branches = iter(sampler.branch(points))
        groups: list[list[Rollout]] = []
        for group in roots:
            groups.append([])
            for tree, root in enumerate(group):
                for leaf in [root, *(next(branches) for _ in range(each))]:
                    leaf.info["tree"] = tree
                    groups[-1].append(leaf)
        return groups

    def advantages(self, batch: Batch) -> list[float]:
        advantages: list[float] = []
        for group in batch.groups:
            returns = [leaf.episode.total_reward for leaf in group]
            summed = standardise(returns)
            for tree in range(self.trees):
                leaves = [index for index, leaf in enumerate(group) if leaf.info["tree"] == tree]
                within = standardise([returns[index] for index in leaves]) if leaves else []
                for index, value in zip(leaves, within, strict=True):
                    summed[index] += value
            advantages += summed
        return advantages

    def unread_settings(self) -> set[str]:
        return super().unread_settings() | ESTIMATOR_SETTINGS
