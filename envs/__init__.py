"""One loop, `ToolEnv`, and a small file for each family of tasks."""

from typing import Any

from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.errors import InputError, check_choice
from reflectgym.plugins import load_attribute
from reflectgym.registry import ENVIRONMENTS

__all__ = ["EnvSettings", "ToolEnv", "env_class", "make_env"]


def env_class(name: str) -> type[ToolEnv]:
    """The class for a built-in name, or for the user's `package.module:Class`."""
    if ":" not in name:
        check_choice("env", name.lower(), ENVIRONMENTS)
    found = load_attribute(ENVIRONMENTS.get(name.lower(), name))
    found = type(found) if isinstance(found, ToolEnv) else found
    if not (isinstance(found, type) and issubclass(found, ToolEnv)):
        raise InputError(f"env={name} is not a subclass of reflectgym.envs.ToolEnv.")
    return found


def make_env(name: str, **settings: Any) -> ToolEnv:
    return env_class(name)(**settings)
