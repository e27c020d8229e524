"""A Hugging Face chat model: as a policy that plays in token ids, and as the model behind an agent."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from reflectgym.cache import stable_number
from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.policies import ranks
from reflectgym.policies.chat import ChatFormat
from reflectgym.policies.dialogue import Dialogue, OutOfTokens
from reflectgym.policies.rollout import Rollout, Segment, recording_errors
from reflectgym.policies.sampler import Program, Sampler
from reflectgym.policies.settings import PolicySettings
from reflectgym.policies.vllm_sampler import VllmSampler


class LocalPolicy:
    def __init__(self, model: Any, chat: ChatFormat, settings: PolicySettings) -> None:
        self.model, self.chat, self.settings = model, chat, settings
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
        return {"policy": "local", "decoding": decoding}

    def at_temperature(self, temperature: float) -> "LocalPolicy":
        return LocalPolicy(self.model, self.chat, replace(self.settings, temperature=temperature))

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, on_done: Callable[[], object] = lambda: None
    ) -> list[Rollout]:
        """Each rank plays its share of the tasks, and gets all the rollouts."""
        mine = ranks.share(len(tasks))
        rollouts: list[Rollout] = []  # programs start in order

        def on_own_done() -> None:
            for _ in range(min(ranks.count(), next(unreported))):
                on_done()  # the other ranks are about as far

        unreported = count(len(tasks), -ranks.count())
        self._run([self._episode(env, tasks[index], rollouts) for index in mine], mine, seed, on_own_done)
        if ranks.count() == 1:
            return rollouts
        # A task may hold its environment's data, which every rank has already.
        sent = ranks.gathered([_on_task(rollout, Task("", "")) for rollout in rollouts])
        return [_on_task(rollout, task) for rollout, task in zip(sent, tasks, strict=True)]

    def converse(
        self, dialogues: Sequence[Dialogue], seed: int, on_done: Callable[[], object]
    ) -> list[list[Segment]]:
        segments: list[list[Segment]] = [[] for _ in dialogues]
        self._run(list(map(self._dialogue, dialogues, segments)), range(len(dialogues)), seed, on_done)
        return segments

    def _run(
        self, programs: Sequence[Program], numbers: range, seed: int, on_done: Callable[[], object]
    ) -> None:
        sampler = self.engine or Sampler(self.model, self.settings, self.chat.end_of_turn, self.max_tokens)
        sampler.run(programs, [stable_number(seed, number) for number in numbers], on_done)

    def _episode(self, env: ToolEnv, task: Task, rollouts: list[Rollout]) -> Program:
        game = env.begin(task)
        episode = game.episode
        rollouts.append(rollout := Rollout(episode))
        with recording_errors(game):
            context = self.chat.opening(episode.prompt)
            while len(context) < self.max_tokens:
                rollout.segments.append(segment := Segment(context, step=len(episode.steps)))
                yield segment
                observation, *_ = game.step(self.chat.text(segment.sampled))
                if episode.stop:
                    return
                context = context + segment.sampled + self.chat.continuation(segment.sampled, observation)
            game.end(Stop.TOKEN_BUDGET)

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
