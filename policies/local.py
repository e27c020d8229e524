"""A Hugging Face chat model: as a policy that plays in token ids, and as the model behind an agent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.inference import ranks
from reflectgym.inference.adapters import check_adapter, load_adapters
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.engines.builtin import Program, Sampler
from reflectgym.inference.engines.vllm import VllmSampler
from reflectgym.inference.models import hub_revision, load_model, prepare_model
from reflectgym.inference.tokens import Segment
from reflectgym.io.cache import stable_number
from reflectgym.policies.dialogue import Dialogue, OnDone, OutOfTokens
from reflectgym.policies.rollout import Rollout, RolloutStore, recording_errors
from reflectgym.policies.settings import PolicySettings


class LocalPolicy:
    def __init__(
        self, model: Any, chat: ChatFormat, settings: PolicySettings, revision: str | None = None
    ) -> None:
        """`revision` is the commit of a model from the hub."""
        self.model, self.chat, self.settings, self.revision = model, chat, settings, revision
        chat.add_stop_tokens(model.generation_config.eos_token_id)
        window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_tokens: int = min(settings.max_tokens, window or settings.max_tokens)
        self.engine: VllmSampler | None = None  # samples in the model's place

    def describe(self) -> dict[str, Any]:
        decoding = {
            "temperature": self.settings.temperature,
            "max_action_tokens": self.settings.max_action_tokens,
            "max_tokens": self.max_tokens,
            "dtype": str(self.model.dtype).removeprefix("torch."),
        }
        revision = {"model_revision": self.revision} if self.revision else {}
        return {"policy": "local", "decoding": decoding, **revision}

    def at_temperature(self, temperature: float) -> "LocalPolicy":
        return LocalPolicy(
            self.model, self.chat, replace(self.settings, temperature=temperature), self.revision
        )

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, store: RolloutStore | None = None
    ) -> list[Rollout]:
        """Each rank plays its share of the tasks, and gets all the rollouts."""
        store, begun = store or RolloutStore(), dict[int, Rollout]()
        left = ranks.from_first(store.left(tasks))
        mine = [left[place] for place in ranks.share(len(left))]
        programs = {
            index: self._episode(env, tasks[index], partial(begun.__setitem__, index)) for index in mine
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
        segments: list[list[Segment]] = [[] for _ in dialogues]
        programs = dict(enumerate(map(self._dialogue, dialogues, segments)))
        self._run(programs, seed, lambda index: on_done(index, segments[index]))

    def _run(self, programs: Mapping[int, Program], seed: int, on_done: Callable[[int], object]) -> None:
        """A program's randomness comes from its number, whichever others run with it."""
        sampler = self.engine or Sampler(self.model, self.settings, self.chat.stop_tokens, self.max_tokens)
        numbers = list(programs)
        seeds = [stable_number(seed, number) for number in numbers]
        sampler.run(list(programs.values()), seeds, lambda place: on_done(numbers[place]))

    def _episode(self, env: ToolEnv, task: Task, on_start: Callable[[Rollout], object]) -> Program:
        session = env.begin(task)
        episode = session.episode
        on_start(rollout := Rollout(episode))
        with recording_errors(session):
            context = self.chat.opening(episode.prompt)
            while len(context) < self.max_tokens:
                rollout.segments.append(segment := Segment(context, step=len(episode.steps)))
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
    """`name` is a folder or a model on the hub."""
    if adapter is not None:
        check_adapter(adapter)
    model, chat = load_model(name, settings)
    return LocalPolicy(prepare_model(model, settings, adapter), chat, settings, hub_revision(name))


def as_policy(
    model: Any, chat: ChatFormat, settings: PolicySettings, adapter: Path | None = None
) -> LocalPolicy:
    return LocalPolicy(prepare_model(model, settings, adapter), chat, settings)


@contextmanager
def with_adapters(base: LocalPolicy, folder: Path, names: Sequence[str]) -> Iterator[LocalPolicy]:
    """The same weights in memory, with saved adapters on them for a while."""
    model = load_adapters(base.model, folder, names)
    try:
        yield LocalPolicy(model, base.chat, base.settings, base.revision)
    finally:
        model.unload()
