"""One client's session, as an OpenEnv `Environment`."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any
from uuid import uuid4

from fastapi import HTTPException
from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field

from reflectgym.envs import ToolEnv
from reflectgym.errors import InputError, ReflectGymError, ServiceError
from reflectgym.integrations.player import Player
from reflectgym.progress import warn
from reflectgym.settings import Count, read_value


class TextAction(Action):
    """What the model wrote."""

    text: str


class TextObservation(Observation):
    """What the model reads next."""

    text: str
    # Some trainers show the model the whole observation, and a step's rewards tell whether it was right.
    # OpenEnv still sends this beside the observation.
    metadata: dict[str, Any] = Field(default_factory=dict, exclude=True)


class ServedEnv(Environment):
    """The episodes of one session. It also lists the tasks, by their ids alone."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, shared: ToolEnv, task_ids: Set[str]) -> None:
        super().__init__()
        self._shared, self._task_ids = shared, task_ids
        self._player, self._state = Player(shared), State()

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        task_id: str | None = None,
        split: str | None = None,
        index: int | None = None,
        **unknown: Any,
    ) -> TextObservation:
        """Start the task with this id or this index, or else one that is drawn at random."""
        self._player.is_sound = False  # after a reset that is refused, no action may reach the old episode
        if unknown:
            raise InputError(f"reset takes seed, task_id, split and index, and not {min(unknown)[:60]}.")
        if split not in (None, self._shared.split):
            raise InputError(self._other_split())
        task_id = self._chosen(task_id, index)
        seed, state = read_value(Count | None, seed, "seed"), State(episode_id=episode_id or uuid4().hex)
        with _keeping_details():
            text, info = self._player.reset(seed, task_id)
        self._state = state
        return TextObservation(text=text, metadata=info)

    def step(self, action: TextAction, timeout_s: float | None = None, **_: Any) -> TextObservation:
        """Play one action. `metadata` is Gymnasium's info, with `terminated` and `truncated`."""
        # OpenEnv's client connects again without a word, so this is all it learns of a closed session.
        if not self._player.is_playing:
            raise InputError(
                "This session has no episode under way: it is over, it failed, or the client connected anew, "
                "as it does after serve.idle_seconds of silence. Call reset."
            )
        with _keeping_details():
            text, reward, terminated, truncated, info = self._player.step(action.text)
        self._state.step_count += 1
        metadata = {**info, "terminated": terminated, "truncated": truncated}
        return TextObservation(text=text, reward=reward, done=terminated or truncated, metadata=metadata)

    @property
    def state(self) -> State:
        """The episode's id, and how many actions it has had."""
        return self._state

    def close(self) -> None:
        """Close what this episode's tools opened."""
        self._player.env.close()

    def get_metadata(self) -> EnvironmentMetadata:
        """Say what is served."""
        description = f"The {self._shared.split} split of reflectgym's {self._shared.name}."
        return EnvironmentMetadata(
            name=self._shared.name, description=description, version=version("reflectgym")
        )

    def list_splits(self) -> list[str]:
        """Name the one split that is served."""
        return [self._shared.split]

    def num_tasks(self, split: str) -> int:
        """Count the tasks."""
        return len(self._indexes(split))

    def list_tasks(self, split: str) -> list[dict[str, str]]:
        """Give each task as the arguments of `reset` that start it."""
        return self.get_task_range(split)

    def get_task(self, split: str, index: int) -> dict[str, str]:
        """Give one of `list_tasks`."""
        return {"task_id": self._shared.tasks[self._indexes(split)[index]].id}

    def get_task_range(
        self, split: str, start: int | None = None, stop: int | None = None
    ) -> list[dict[str, str]]:
        """Give a slice of `list_tasks`."""
        return [{"task_id": self._shared.tasks[index].id} for index in self._indexes(split)[start:stop]]

    def _indexes(self, split: str) -> range:
        if split != self._shared.split:
            raise HTTPException(404, self._other_split())
        return range(len(self._shared.tasks))

    def _other_split(self) -> str:
        return f"This server has only the {self._shared.split} split. Start another with serve.split=."

    def _chosen(self, task_id: str | None, index: int | None) -> str | None:
        tasks = self._shared.tasks
        if index is not None:
            if task_id is not None or type(index) is not int or not 0 <= index < len(tasks):
                raise InputError(f"Give either a task_id, or an index from 0 to {len(tasks) - 1}.")
            return tasks[index].id
        if task_id is not None and str(task_id) not in self._task_ids:
            raise InputError(f"The {self._shared.split} split has no task {task_id!s:.80}.")
        return task_id


@contextmanager
def _keeping_details() -> Iterator[None]:
    """An error's text may quote a gold answer, so only the server's log gets it."""
    try:
        yield
    except Exception as error:
        reference = uuid4().hex[:8]
        warn(f"Episode failed ({reference}). {type(error).__name__}: {error}")
        is_outage = isinstance(error, ServiceError)
        cause = "A service behind a tool or a reward is down" if is_outage else "The environment failed"
        raise ReflectGymError(
            f"{type(error).__name__}: {cause}, so this episode has no score. "
            f"Call reset. The server's log has the details, under {reference}."
        ) from None
