"""An environment as one of SkyRL-Gym's, and its tasks as the rows that SkyRL trains on."""

from collections.abc import Mapping
from typing import Any, ClassVar

from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop
from reflectgym.errors import InputError, ReflectGymError
from reflectgym.integrations.player import Player, shareable
from reflectgym.plugins import import_extra

_skyrl = import_extra("skyrl_gym", "skyrl")
_BaseTextEnv: Any = import_extra("skyrl_gym.envs.base_text_env", "skyrl").BaseTextEnv

Messages = list[dict[str, str]]


def register(name: str, env: ToolEnv) -> None:
    """Make an environment known to `skyrl_gym.make`.

    Args:
        name: Its id in SkyRL-Gym, which rows give as their `env_class`.
        env: The environment. All episodes under this name share its tasks, tools and indexes.
    """
    # SkyRL copies an entry's arguments for each episode, and wants a class to aggregate the metrics.
    _skyrl.register(name, type("SkyRLEnv", (SkyRLEnv,), {"shared": shareable(env)}))


def task_rows(name: str, env: ToolEnv) -> list[dict[str, Any]]:
    """List an environment's tasks as rows of a SkyRL data set. They hold no answers.

    Args:
        name: The name that the environment is registered under.
        env: The environment.

    Returns:
        A row for each task, with `prompt`, `env_class` and `task_id`.
    """
    return [{"prompt": [_user(task.question)], "env_class": name, "task_id": task.id} for task in env.tasks]


class SkyRLEnv(_BaseTextEnv):
    """One episode, of the task that `extras["task_id"]` names."""

    shared: ClassVar[ToolEnv]

    def __init__(self, env_config: Any = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if env_config:
            raise InputError("env_config does nothing here. Give settings to the environment you register.")
        if not extras or extras.get("task_id") is None:
            raise InputError("A row needs a task_id. Make the rows with task_rows.")
        needed = 1 if self.shared.single_turn else self.shared.most_steps
        self.max_turns = extras.get("max_turns", needed)
        if self.max_turns < needed:
            raise InputError(
                f"SkyRL's max_turns is {self.max_turns}, but an episode may take {needed} steps. "
                "Raise generator.max_turns, or lower the environment's max_steps."
            )
        self._player, self._task_id = Player(self.shared), extras["task_id"]

    def init(self, prompt: Messages) -> tuple[Messages, dict[str, Any]]:
        """Start the episode. Its first observation takes the place of the row's last message."""
        observation, info = self._player.reset(None, self._task_id)
        # Two splits or two versions of the data may use one id for different tasks.
        if len(prompt) and prompt[-1]["content"] != self._player.env.episode.task.question:
            raise InputError(
                f"The row of task {self._task_id} asks another question than that task of the "
                f"{self.shared.split} split. Make the rows again, from the environment that you register."
            )
        return [*prompt[:-1], _user(observation)], info

    def step(self, action: str) -> dict[str, Any]:
        """Play one action. The model is not shown the last observation, so that is only in `metadata`."""
        observation, reward, terminated, truncated, info = self._player.step(action)
        self.turns += 1
        done = terminated or truncated
        ending = {"final_observation": observation} if done else {}
        return {
            "observations": [] if done else [_user(observation)],
            "reward": reward,
            "done": done,
            "metadata": {**info, "terminated": terminated, "truncated": truncated, **ending},
        }

    def get_metrics(self) -> dict[str, float]:
        """End the episode if SkyRL has cut it short, since a mean without it would be too high."""
        if not self._player.is_sound:
            raise ReflectGymError("The episode has failed or has not begun, so it has no metrics.")
        if self._player.is_playing:
            self._player.env.end(Stop.TOKEN_BUDGET)
        return dict(self._player.env.episode.metrics)

    def close(self) -> None:
        """Close what this episode's tools opened."""
        self._player.env.close()


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
