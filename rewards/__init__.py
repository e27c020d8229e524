"""Reward modules: pure functions from an episode so far to a score in [-1, 1], or to None."""

from reflectgym.rewards.rubric import RewardSettings, Rubric, default_rewards

__all__ = ["RewardSettings", "Rubric", "default_rewards"]
