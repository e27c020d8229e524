"""A Hugging Face chat model: as a policy that plays in token ids, and as the model behind an agent."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model, check_adapter, is_whole_model, load_adapters
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.engines import Engine, Program
from reflectgym.inference.engines.choice import build_engine
from reflectgym.inference.models import hub_revision, load_model, prepare_model
from reflectgym.inference.settings import VllmSettings
from reflectgym.inference.tokens import Segment
from reflectgym.io.cache import stable_number
from reflectgym.policies.dialogue import Dialogue, OnDone, OutOfTokens
from reflectgym.policies.rollout import Rollout, RolloutStore, recording_errors
from reflectgym.policies.settings import PolicySettings


class LocalPolicy:
    """Plays episodes with a chat model in this process.

    Args:
        model: The model, on its device. `load_policy` and `as_policy` prepare one.
        chat: The model's chat format.
        settings: The temperature, the token limits and the batch size.
        revision: The commit of a model from the hub, which results record.
        engine: What samples the tokens. By default it is the one that the settings name.
    """

    def __init__(
        self,
        model: Model,
        chat: ChatFormat,
        settings: PolicySettings,
        revision: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        self.model, self.chat, self.settings, self.revision = model, chat, settings, revision
        chat.add_stop_tokens(model.generation_config.eos_token_id)
        window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_tokens: int = min(settings.max_tokens, window or settings.max_tokens)
        self.vllm = VllmSettings()
        self._engine = engine
        self._observer: Callable[[ToolEnv], object] | None = None
        self._points: Sequence[tuple[Rollout, int]] = ()

    @property
    def engine(self) -> Engine:
        """What samples the tokens. It is made anew, since training replaces `model`."""
        return self._engine or build_engine(
            self.model, self.settings, self.chat.stop_tokens, self.max_tokens, self.vllm
        )

    def describe(self) -> dict[str, Any]:
        """The policy's part of a result's protocol."""
        decoding = {
            "temperature": self.settings.temperature,
            "max_action_tokens": self.settings.max_action_tokens,
            "max_tokens": self.max_tokens,
            "dtype": str(self.model.dtype).removeprefix("torch."),
        }
        revision = {"model_revision": self.revision} if self.revision else {}
        engine = {} if self.engine.name == "builtin" else {"engine": self.engine.name}
        return {"policy": "local", **engine, "decoding": decoding, **revision}

    def at_temperature(self, temperature: float) -> "LocalPolicy":
        """A policy with the same weights, which samples at this temperature."""
        other = LocalPolicy(
            self.model, self.chat, replace(self.settings, temperature=temperature), self.revision
        )
        other.vllm = self.vllm
        return other

    def with_engine(self, engine: Engine) -> "LocalPolicy":
        """A policy with the same weights, whose tokens this engine samples."""
        return LocalPolicy(self.model, self.chat, self.settings, self.revision, engine)

    def observed_by(self, observer: Callable[[ToolEnv], object]) -> "LocalPolicy":
        """The same policy, which shows `observer` each episode's environment before every action."""
        other = copy.copy(self)
        other._observer = observer
        return other

    def branching(self, points: Sequence[tuple[Rollout, int]]) -> "LocalPolicy":
        """The same policy, whose episode at each index first repeats so many steps of a rollout."""
        other = copy.copy(self)
        other._points = points
        return other

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, store: RolloutStore | None = None
    ) -> list[Rollout]:
        """Play an episode of each task. Each rank plays its share, and gets all the rollouts.

        Args:
            env: The environment.
            tasks: The tasks. One may be listed more than once.
            seed: The seed of sampling. An episode's own seed comes from this and its place in the list.
            store: Rollouts that are not played again. Each new one is added as it ends.

        Returns:
            A rollout for each task, in order.
        """
        store, begun = store or RolloutStore(), dict[int, Rollout]()
        left = ranks.from_first(store.left(tasks))
        mine = [left[place] for place in ranks.share(len(left))]
        programs = {
            index: self._episode(env, tasks[index], index, partial(begun.__setitem__, index))
            for index in mine
        }
        self._run(programs, seed, lambda index: store.add(index, begun[index]))
        if ranks.count() > 1:
            # A task may hold its environment's data, which every rank has already.
            own = [(index, _on_task(rollout, Task("", ""))) for index, rollout in store.done.items()]
            for index, rollout in ranks.gathered(own):
                if index not in store.done:
                    store.add(index, _on_task(rollout, tasks[index]))
        return store.in_order()

    def converse(self, dialogues: Sequence[Dialogue], seed: int, on_done: OnDone) -> None:
        """Answer each dialogue to its end, and then call `on_done` with its index and its segments."""
        segments: list[list[Segment]] = [[] for _ in dialogues]
        programs = dict(enumerate(map(self._dialogue, dialogues, segments)))
        self._run(programs, seed, lambda index: on_done(index, segments[index]))

    def _run(self, programs: Mapping[int, Program], seed: int, on_done: Callable[[int], object]) -> None:
        """Run the programs. Each one's seed comes from its number, whichever others run with it."""
        numbers = list(programs)
        seeds = [stable_number(seed, number) for number in numbers]
        self.engine.run(list(programs.values()), seeds, lambda place: on_done(numbers[place]))

    def _episode(
        self, env: ToolEnv, task: Task, index: int, on_start: Callable[[Rollout], object]
    ) -> Program:
        trunk, kept = self._points[index] if self._points else (None, 0)
        session = env.begin(task)
        episode = session.episode
        on_start(rollout := Rollout(episode))
        with recording_errors(session):
            context = self.chat.opening(episode.prompt)
            while len(context) < self.max_tokens:
                if self._observer:
                    self._observer(session)
                step = len(episode.steps)
                # A turn's log-probabilities hold only if the tools have answered as they did before.
                if trunk and step < kept and trunk.segments[step].context == context:
                    rollout.segments.append(segment := trunk.segments[step])
                    rollout.shared_steps += 1
                else:
                    rollout.segments.append(segment := Segment(context, step=step))
                    yield segment
                observation, *_ = session.step(self.chat.text(segment.sampled))
                if episode.stop:
                    return
                context = context + segment.sampled + self.chat.continuation(segment.sampled, observation)
            session.end(Stop.TOKEN_BUDGET)

    def _dialogue(self, dialogue: Dialogue, segments: list[Segment]) -> Program:
        with suppress(StopIteration):
            ask = next(dialogue)
            while True:
                context = self.chat.conversation(ask.turns)
                if len(context) >= self.max_tokens:
                    ask = dialogue.throw(OutOfTokens(len(context), self.max_tokens))
                    continue
                segments.append(segment := Segment(context, step=ask.step, adapter=ask.adapter))
                yield segment
                ask = dialogue.send(self.chat.text(segment.sampled))


def _on_task(rollout: Rollout, task: Task) -> Rollout:
    return replace(rollout, episode=replace(rollout.episode, task=task))


def load_policy(name: str, settings: PolicySettings, adapter: Path | None = None) -> LocalPolicy:
    """Load a chat model as a policy.

    Args:
        name: A folder, or a model on the hub.
        settings: How the model is loaded and sampled from.
        adapter: The folder of a LoRA adapter to load onto it, or of a whole model that takes its place.

    Returns:
        The policy, with its model on its device.

    Raises:
        InputError: The model or the adapter can't be loaded whole.
    """
    if adapter is not None and is_whole_model(adapter):
        name, adapter = str(adapter), None
    if adapter is not None:
        check_adapter(adapter)
    model, chat = load_model(name, settings)
    return LocalPolicy(prepare_model(model, settings, adapter), chat, settings, hub_revision(name))


def as_policy(
    model: Model, chat: ChatFormat, settings: PolicySettings, adapter: Path | None = None
) -> LocalPolicy:
    """Make a policy of a model that is in memory.

    Args:
        model: The model. It is moved to its device and switched to packed attention, in place.
        chat: The model's chat format.
        settings: How the model is sampled from.
        adapter: The folder of a LoRA adapter to load onto it.

    Returns:
        The policy.
    """
    return LocalPolicy(prepare_model(model, settings, adapter), chat, settings)


@contextmanager
def with_adapters(base: LocalPolicy, folder: Path, names: Sequence[str]) -> Iterator[LocalPolicy]:
    """Load saved adapters onto a policy's weights for the length of a `with` block."""
    model = load_adapters(base.model, folder, names)
    try:
        yield LocalPolicy(model, base.chat, base.settings, base.revision)
    finally:
        model.unload()
