"""A Hugging Face chat model as a policy. Episodes join and leave one running batch."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import accumulate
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
from reflectgym.policies.drafts import Drafter
from reflectgym.policies.merged import merged_linears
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
            with (
                torch.no_grad(),
                merged_linears(self.model),
                ThreadPoolExecutor(self.settings.batch_size) as workers,
            ):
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
        packed = is_packed(self.model)
        decoder = PackedDecoder(self.model, size) if packed else PlainDecoder(self.model)
        drafter = Drafter(self.settings.draft_tokens if packed else 0, self.chat.end_of_turn)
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
                acted = {
                    workers.submit(_step, writing[i].env, text): (i, writing.pop(i))
                    for i, text in self._write(writing, decoder, drafter)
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

    def _write(
        self, games: dict[int, _Game], decoder: PackedDecoder | PlainDecoder, drafter: Drafter
    ) -> list[tuple[int, str]]:
        """One pass gives each game a token, and more while its draft holds. Returns the finished actions."""
        drafts = {index: drafter.draft(game.ids, self._room(game) - 1) for index, game in games.items()}
        logits = decoder.next_logits({index: game.ids for index, game in games.items()}, drafts)
        starts = accumulate((1 + len(draft) for draft in drafts.values()), initial=0)
        rows, complete = dict(zip(games, starts, strict=False)), []
        while rows:
            samples = self._sample(logits[list(rows.values())], [games[index].generator for index in rows])
            going_on = {}
            for (index, row), (token, logprob) in zip(rows.items(), samples, strict=True):
                game, segment = games[index], games[index].rollout.segments[-1]
                game.ids.append(token)
                segment.sampled.append(token)
                segment.logprobs.append(logprob)
                drafter.record(game.ids)
                if token == self.chat.end_of_turn or not self._room(game):
                    segment.cut = token != self.chat.end_of_turn
                    complete.append((index, self.chat.text(segment.sampled)))
                elif drafts[index] and drafts[index].pop(0) == token:
                    going_on[index] = row + 1
            rows = going_on
        return complete

    def _room(self, game: _Game) -> int:
        """How many more tokens the action may have."""
        written = len(game.rollout.segments[-1].sampled)
        return min(self.settings.max_action_tokens - written, self.max_tokens - len(game.ids))

    def _sample(self, logits: Tensor, generators: list[random.Random]) -> Iterator[tuple[int, float]]:
        """A token for each row, with its log-probability."""
        temperature = self.settings.temperature
        logprobs = (logits.float() / (temperature or 1)).log_softmax(-1)
        if temperature:
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
            draws = cumulative.new_tensor([[generator.random()] for generator in generators])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        chosen = logprobs.gather(1, tokens)[:, 0]
        if chosen.isnan().any():
            raise ReflectGymError(
                "The model's output is not finite. If it is training, lower the learning rate."
            )
        return zip(tokens[:, 0].tolist(), chosen.tolist(), strict=True)


def _step(env: ToolEnv, action: str) -> None:
    with recording_errors(env.episode):
        env.step(action)
