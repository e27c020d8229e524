"""One client's episodes, over tasks and tools that many clients share."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from reflectgym.envs import ToolEnv
from reflectgym.errors import InputError
from reflectgym.settings import Count, read_value


def shareable(env: ToolEnv) -> ToolEnv:
    """A copy that plays no episode, and so stays as it is whatever the user does with `env`."""
    if not isinstance(env, ToolEnv):
        raise InputError(
            f"This takes a ToolEnv, and not a {type(env).__name__}. Make one with reflectgym.envs.make_env."
        )
    env.rubric.check()
    return env.with_tasks(env.tasks)


class Player:
    """Plays as the environment itself does, but an episode that has raised can't go on.

    Other trainers may catch an error and step again. That episode would be scored with a step that
    never finished.
    """

    def __init__(self, shared: ToolEnv) -> None:
        self.env = copy.copy(shared)
        self.env.np_random = np.random.default_rng()
        self.is_sound = False  # whether an episode has begun, and nothing in it has raised

    @property
    def is_playing(self) -> bool:
        """Whether an episode waits for an action."""
        return self.is_sound and not self.env.episode.stop

    def reset(self, seed: int | None, task_id: str | None) -> tuple[str, dict[str, Any]]:
        """Start the task with this id, or else one that is drawn at random."""
        self.is_sound = False
        started = self.env.reset(seed=read_value(Count | None, seed, "seed"), options={"task_id": task_id})
        self.is_sound = True
        return started

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play one action, as `ToolEnv.step` does."""
        if not self.is_playing:
            raise gym.error.ResetNeeded("The episode is over, has failed or has not begun. Start a new one.")
        self.is_sound = False
        outcome = self.env.step(action)
        self.is_sound = True
        return outcome
