"""A Hugging Face chat model as a policy. Episodes join and leave one running batch."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from reflectgym.cache import stable_number
from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.errors import ReflectGymError
from reflectgym.policies.attention import is_packed
from reflectgym.policies.chat import ChatFormat
from reflectgym.policies.decoding import PackedDecoder, PlainDecoder
from reflectgym.policies.rollout import Rollout, Segment, recording_errors
from reflectgym.policies.settings import PolicySettings

# Waiting for quick tools keeps the batches, and so the arithmetic, the same in every run.
# A slower tool's episode steps aside until it is done.
TOOL_WAIT_SECONDS = 2.0


@dataclass
class _Game:
    env: ToolEnv
    rollout: Rollout
    generator: random.Random  # its own, so that its samples don't depend on the rest of the batch
    ids: list[int] = field(default_factory=list)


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

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, on_done: Callable[[], object] = lambda: None
    ) -> list[Rollout]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad(), ThreadPoolExecutor(self.settings.batch_size) as workers:
                return self._play(env, tasks, seed, on_done, workers)
        finally:
            self.model.train(was_training)

    def _play(
        self,
        env: ToolEnv,
        tasks: Sequence[Task],
        seed: int,
        on_done: Callable[[], object],
        workers: ThreadPoolExecutor,
    ) -> list[Rollout]:
        size = min(self.settings.batch_size, len(tasks))
        decoder = PackedDecoder(self.model, size) if is_packed(self.model) else PlainDecoder(self.model)
        waiting, rollouts = deque(enumerate(tasks)), []
        writing: dict[int, _Game] = {}
        stepping: dict[Future[None], tuple[int, _Game]] = {}

        def resume(index: int, game: _Game) -> None:
            if self._begin_turn(game):
                writing[index] = game
            else:
                on_done()

        while waiting or writing or stepping:
            while waiting and len(writing) + len(stepping) < size:
                index, task = waiting.popleft()
                started = env.begin(task)
                rollouts.append(Rollout(started.episode))
                resume(index, _Game(started, rollouts[-1], random.Random(stable_number(seed, index))))
            if writing:
                logits = decoder.next_logits({index: game.ids for index, game in writing.items()})
                acted = {
                    workers.submit(_step, writing[i].env, text): (i, writing.pop(i))
                    for i, text in self._sample(writing, logits)
                }
                wait(acted, TOOL_WAIT_SECONDS)
                stepping.update(acted)
            else:
                wait(stepping, return_when=FIRST_COMPLETED)
            for future in [future for future in stepping if future.done()]:
                future.result()
                resume(*stepping.pop(future))
        return rollouts

    def _begin_turn(self, game: _Game) -> bool:
        """Add the latest observation to a game's ids. False when its episode is over."""
        episode, segments = game.rollout.episode, game.rollout.segments
        if episode.stop or episode.error:
            return False
        with recording_errors(episode):
            if segments:
                game.ids += self.chat.continuation(segments[-1].sampled, episode.steps[-1].observation)
            else:
                game.ids += self.chat.opening(episode.prompt)
            if len(game.ids) < self.max_tokens:
                segments.append(Segment(list(game.ids), step=len(episode.steps)))
                return True
            game.env.end(Stop.TOKEN_BUDGET)
        return False

    def _sample(self, games: dict[int, _Game], logits: Tensor) -> list[tuple[int, str]]:
        """Give each game its next token, and return the actions that are now complete."""
        temperature = self.settings.temperature
        logprobs = (logits.float() / (temperature or 1)).log_softmax(-1)
        if temperature:
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
            draws = cumulative.new_tensor([[game.generator.random()] for game in games.values()])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        chosen = logprobs.gather(1, tokens)[:, 0]
        if chosen.isnan().any():
            raise ReflectGymError(
                "The model's output is not finite. If it is training, lower the learning rate."
            )
        complete = []
        for (index, game), token, logprob in zip(
            games.items(), tokens[:, 0].tolist(), chosen.tolist(), strict=True
        ):
            segment = game.rollout.segments[-1]
            game.ids.append(token)
            segment.sampled.append(token)
            segment.logprobs.append(logprob)
            cut = len(segment.sampled) >= self.settings.max_action_tokens or len(game.ids) >= self.max_tokens
            if cut or token == self.chat.end_of_turn:
                complete.append((index, self.chat.text(segment.sampled)))
        return complete


def _step(env: ToolEnv, action: str) -> None:
    with recording_errors(env.episode):
        env.step(action)
