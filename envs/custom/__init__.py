"""The user's own questions, tools and passages."""

from reflectgym.envs.custom.env import Custom

__all__ = ["Custom"]
