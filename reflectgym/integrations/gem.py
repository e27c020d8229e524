"""An environment as one of GEM's."""

import random
from functools import partial
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.integrations.player import Player, shareable
from reflectgym.plugins import import_extra
from reflectgym.policies import RandomPolicy

_gem = import_extra("gem", "gem")
_Env: Any = _gem.Env


def register(name: str, env: ToolEnv) -> None:
    """Make an environment known to `gem.make` and `gem.make_vec`.

    Args:
        name: Its id in GEM.
        env: The environment. All that GEM makes under this name share its tasks, tools and indexes.
    """
    _gem.register(name, partial(GemEnv, shareable(env)))


class GemEnv(_Env):
    """What `gem.make` returns. `seed`, which `gem.make_vec` passes, seeds the choice of tasks."""

    def __init__(self, shared: ToolEnv, seed: int | None = None) -> None:
        super().__init__()
        self._player, self._first_seed, self._random = Player(shared), seed, random.Random(seed)

    def reset(self, seed: int | None = None, task_id: str | None = None) -> tuple[str, dict[str, Any]]:
        """Start the task with this id, or else one that is drawn at random."""
        seed, self._first_seed = self._first_seed if seed is None else seed, None
        return self._player.reset(seed, task_id)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play one action, as `ToolEnv.step` does."""
        return self._player.step(action)

    def sample_random_action(self) -> str:
        """Write a well-formed action out of words that the episode has shown."""
        return RandomPolicy().act(self._player.env, self._random)

    def close(self) -> None:
        """Close what this episode's tools opened."""
        self._player.env.close()
