"""A Hugging Face chat model: as a policy that plays in token ids, and as the model behind an agent."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.policies.chat import ChatFormat
from reflectgym.policies.dialogue import Dialogue, OutOfTokens
from reflectgym.policies.rollout import Rollout, Segment, recording_errors
from reflectgym.policies.sampler import Program, Sampler
from reflectgym.policies.settings import PolicySettings


class LocalPolicy:
    def __init__(self, model: Any, chat: ChatFormat, settings: PolicySettings) -> None:
        self.model, self.chat, self.settings = model, chat, settings
        window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_tokens: int = min(settings.max_tokens, window or settings.max_tokens)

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
        rollouts: list[Rollout] = []  # programs start in order
        self._run([self._episode(env, task, rollouts) for task in tasks], seed, on_done)
        return rollouts

    def converse(
        self, dialogues: Sequence[Dialogue], seed: int, on_done: Callable[[], object]
    ) -> list[list[Segment]]:
        segments: list[list[Segment]] = [[] for _ in dialogues]
        self._run(list(map(self._dialogue, dialogues, segments)), seed, on_done)
        return segments

    def _run(self, programs: Sequence[Program], seed: int, on_done: Callable[[], object]) -> None:
        Sampler(self.model, self.settings, self.chat.end_of_turn, self.max_tokens).run(
            programs, seed, on_done
        )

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
