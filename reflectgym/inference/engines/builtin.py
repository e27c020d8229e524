"""The built-in engine. Programs join and leave one running batch of the model in this process."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from reflectgym.errors import ReflectGymError
from reflectgym.inference.adapters import Model, adapter_names, sampling, switch_adapter
from reflectgym.inference.attention import is_packed
from reflectgym.inference.cpu.patching import sampling_kernels
from reflectgym.inference.engines.base import NOT_FINITE, Engine, Program
from reflectgym.inference.engines.decoders import Decoder, PackedDecoder, PlainDecoder
from reflectgym.inference.engines.programs import Programs
from reflectgym.inference.footprint import cache_room
from reflectgym.inference.settings import InferenceSettings
from reflectgym.inference.tokens import Segment

DRAFT_CONTEXT = 4  # how many tokens a guess is made from
COPY_CHANCE = 0.85  # the chance that a passage which is being copied goes on
LEAST_CHANCE = 0.45  # a guess that is less likely than this costs more than it saves


@dataclass
class _Turn:
    segment: Segment
    ids: list[int]
    generator: random.Random  # each program has one, so its samples don't depend on the rest of the batch


class Drafter:
    """Guesses a turn's next few tokens, so that one pass of the model can check them all.

    It guesses what followed the same tokens in the batch's other actions, or else earlier in the episode.
    A guess is kept only where it is the token that was sampled, so guessing changes nothing but the speed.
    """

    def __init__(self, most_tokens: int, stop_tokens: Collection[int]) -> None:
        self.most_tokens, self.stop_tokens = most_tokens, stop_tokens
        self._followers: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def record(self, ids: Sequence[int]) -> None:
        """Note that the last of `ids` was just sampled."""
        if self.most_tokens:
            self._followers[tuple(ids[-DRAFT_CONTEXT - 1 : -1])][ids[-1]] += 1

    def draft(self, ids: list[int], room: int) -> list[int]:
        """Guess at most `room` tokens that follow `ids`."""
        guessed: list[int] = []
        chance = 1.0
        while len(guessed) < min(room, self.most_tokens):
            token, share = self._guess(ids + guessed)
            chance *= share
            # An action's last token is never read, so it needs no guess.
            if chance < LEAST_CHANCE or token in self.stop_tokens:
                break
            guessed.append(token)
        return guessed

    def _guess(self, ids: list[int]) -> tuple[int, float]:
        if seen := self._followers.get(tuple(ids[-DRAFT_CONTEXT:])):
            ((token, count),) = seen.most_common(1)
            return token, count / (seen.total() + 0.1)
        first, second, third = ([-1, -1, *ids[-3:]])[-3:]
        for end in range(len(ids) - 2, 1, -1):
            if ids[end] == third and ids[end - 1] == second and ids[end - 2] == first:
                return ids[end + 1], COPY_CHANCE
        return -1, 0.0


class BuiltinEngine(Engine):
    """Samples from a Hugging Face model, with continuous batching and shared prefixes.

    Args:
        model: The model, with any adapters that the segments name.
        settings: The temperature, the batch size and the most tokens in a turn.
        stop_tokens: The tokens that end a turn.
        max_tokens: The most tokens in a turn and its context together.
    """

    name = "builtin"

    def __init__(
        self, model: Model, settings: InferenceSettings, stop_tokens: Collection[int], max_tokens: int
    ) -> None:
        self.model, self.settings = model, settings
        self.stop_tokens, self.max_tokens = stop_tokens, max_tokens

    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        """Run every program to its end, as `Engine.run` describes. The model's mode is restored."""
        size, packed = max(1, min(self._most_in_play(), len(programs))), is_packed(self.model)
        # Keys and values depend on the adapter, so each has a cache of its own.
        decoders: dict[str, Decoder] = defaultdict(
            lambda: PackedDecoder(self.model, size) if packed else PlainDecoder(self.model)
        )
        drafter = Drafter(self.settings.draft_tokens if packed else 0, self.stop_tokens)
        generators, adapter = list(map(random.Random, seeds)), ""
        writing: dict[int, _Turn] = {}
        with (
            sampling(self.model),
            sampling_kernels(self.model),
            Programs(programs, size, on_done, patient=True) as playing,
        ):
            while playing.unfinished:
                for index, segment in playing.ready(0 if writing else None).items():
                    writing[index] = _Turn(segment, list(segment.context), generators[index])
                    decoders[segment.adapter].begin_turn(index)
                if not writing:
                    continue
                wanted = Counter(turn.segment.adapter for turn in writing.values())
                if adapter not in wanted:
                    adapter = wanted.most_common(1)[0][0]
                    switch_adapter(self.model, adapter)
                turns = {index: turn for index, turn in writing.items() if turn.segment.adapter == adapter}
                resting = {*writing, *playing.stepping} - turns.keys()
                playing.resume(ended := self._write(turns, resting, decoders[adapter], drafter))
                writing = {index: turn for index, turn in writing.items() if index not in ended}

    def _most_in_play(self) -> int:
        """The cache is dense, so a GPU must have room for every episode to reach its limit."""
        if self.model.device.type != "cuda":
            return self.settings.batch_size
        caches = max(1, len(adapter_names(self.model)))
        return min(self.settings.batch_size, cache_room(self.model) // (caches * self.max_tokens))

    def _write(
        self, turns: dict[int, _Turn], resting: set[int], decoder: Decoder, drafter: Drafter
    ) -> list[int]:
        """Run one pass for these turns, and return the indices of those that ended.

        Each turn gains a token, and one more for every token of its draft that was right.
        """
        drafts = {index: drafter.draft(turn.ids, self._room(turn) - 1) for index, turn in turns.items()}
        sequences = {index: turn.ids for index, turn in turns.items()}
        logits, rows = _first_rows(decoder, sequences, drafts, resting)
        complete = []
        while rows:
            samples = self._sample(logits[list(rows.values())], [turns[index].generator for index in rows])
            going_on = {}
            for (index, row), (token, logprob) in zip(rows.items(), samples, strict=True):
                turn = turns[index]
                turn.ids.append(token)
                turn.segment.sampled.append(token)
                turn.segment.logprobs.append(logprob)
                drafter.record(turn.ids)
                if token in self.stop_tokens or not self._room(turn):
                    turn.segment.cut = token not in self.stop_tokens
                    complete.append(index)
                elif drafts[index] and drafts[index].pop(0) == token:
                    going_on[index] = row + 1
            rows = going_on
        return complete

    def _room(self, turn: _Turn) -> int:
        """How many more tokens the turn may have."""
        written = len(turn.segment.sampled)
        return min(self.settings.max_action_tokens - written, self.max_tokens - len(turn.ids))

    def _sample(self, logits: Tensor, generators: list[random.Random]) -> Iterator[tuple[int, float]]:
        """Sample a token for each row, with its log-probability."""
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
            raise ReflectGymError(NOT_FINITE)
        return zip(tokens[:, 0].tolist(), chosen.tolist(), strict=True)


def _first_rows(
    decoder: Decoder,
    sequences: dict[int, list[int]],
    drafts: dict[int, list[int]],
    resting: set[int],
) -> tuple[Tensor, dict[int, int]]:
    """Return the logits, and the row at which each sequence's begin. Equal sequences share their rows."""
    first: dict[Hashable, int] = {}
    twin_of = {
        index: first.setdefault((len(ids), *ids, *drafts[index]) if decoder.shares_twins else index, index)
        for index, ids in sequences.items()
    }
    logits = decoder.next_logits({index: sequences[index] for index in first.values()}, drafts, resting)
    starts = accumulate((1 + len(drafts[index]) for index in first.values()), initial=0)
    start_of = dict(zip(first.values(), starts, strict=False))
    return logits, {index: start_of[twin] for index, twin in twin_of.items()}
