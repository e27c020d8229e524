"""Reward modules: pure functions from an episode so far to a score in [-1, 1], or None if they don't apply."""

from reflectgym.rewards.rubric import RewardSettings, Rubric, default_rewards

__all__ = ["RewardSettings", "Rubric", "default_rewards"]
