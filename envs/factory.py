"""Finding an environment by its name, and making it."""

from typing import Any

from reflectgym.envs.loop.env import ToolEnv
from reflectgym.errors import InputError, check_choice
from reflectgym.plugins import load_attribute
from reflectgym.registry import ENVIRONMENTS


def env_class(name: str) -> type[ToolEnv]:
    """Find an environment's class.

    Args:
        name: A built-in name such as `toolworld`, or `package.module:Class`, or `file.py:Class`.

    Returns:
        A subclass of `ToolEnv`.

    Raises:
        InputError: The name is unknown, or it names something else.
    """
    if ":" not in name:
        check_choice("env", name.lower(), ENVIRONMENTS)
    found = load_attribute(ENVIRONMENTS.get(name.lower(), name))
    found = type(found) if isinstance(found, ToolEnv) else found
    if not (isinstance(found, type) and issubclass(found, ToolEnv)):
        raise InputError(f"env={name} is not a subclass of reflectgym.envs.ToolEnv.")
    return found


def make_env(name: str, **settings: Any) -> ToolEnv:
    """Make an environment, without the wrappers that `gymnasium.make` adds.

    Args:
        name: A built-in name such as `toolworld`, or `package.module:Class`, or `file.py:Class`.
        **settings: The arguments of `ToolEnv`, and the environment's own settings.

    Returns:
        The environment, with its tasks and tools loaded.

    Raises:
        InputError: The name, a setting or the data can't be used.
    """
    return env_class(name)(**settings)
