"""Environments. All run the one loop of `ToolEnv`, and each family of tasks has a file or a folder."""

from reflectgym.envs.factory import env_class, make_env
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.settings import EnvSettings

__all__ = ["EnvSettings", "ToolEnv", "env_class", "make_env"]
