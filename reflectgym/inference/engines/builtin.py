"""Sampling for many programs at once. They join and leave one running batch."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from reflectgym.errors import ReflectGymError
from reflectgym.inference.adapters import switch_adapter
from reflectgym.inference.attention import is_packed
from reflectgym.inference.cpu.linears import sampling_linears
from reflectgym.inference.engines.decoding import PackedDecoder, PlainDecoder, StaticDecoder
from reflectgym.inference.engines.drafts import Drafter
from reflectgym.inference.ranks import whole_weights
from reflectgym.inference.tokens import Segment
from reflectgym.policies.settings import PolicySettings

# It yields a segment with its context, and is resumed once that has been sampled.
Program = Generator[Segment, None, None]

# Waiting for quick tools keeps the batches, and so the arithmetic, the same in every run.
# A slower tool's episode steps aside until it is done.
TOOL_WAIT_SECONDS = 2.0
NOT_FINITE = "The model's output is not finite. If it is training, lower the learning rate."


@dataclass
class _Turn:
    segment: Segment
    ids: list[int]
    generator: random.Random  # the program's own, so that its samples don't depend on the rest of the batch


class Sampler:
    def __init__(
        self, model: Any, settings: PolicySettings, stop_tokens: Collection[int], max_tokens: int
    ) -> None:
        self.model, self.settings = model, settings
        self.stop_tokens, self.max_tokens = stop_tokens, max_tokens

    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        was_training = self.model.training
        self.model.eval()
        try:
            with (
                torch.no_grad(),
                whole_weights(self.model),
                sampling_linears(self.model),
                ThreadPoolExecutor(self.settings.batch_size) as workers,
            ):
                self._run(programs, seeds, on_done, workers)
        finally:
            self.model.train(was_training)

    def _run(
        self,
        programs: Sequence[Program],
        seeds: Sequence[int],
        on_done: Callable[[int], object],
        workers: ThreadPoolExecutor,
    ) -> None:
        size, packed = min(self.settings.batch_size, len(programs)), is_packed(self.model)
        static = packed and self.settings.static_cache
        fast_decoder = StaticDecoder if static else PackedDecoder
        # Keys and values depend on the adapter, so each has a cache of its own.
        decoders: dict[str, PackedDecoder | PlainDecoder] = defaultdict(
            lambda: fast_decoder(self.model, size) if packed else PlainDecoder(self.model)
        )
        drafter = Drafter(self.settings.draft_tokens if packed and not static else 0, self.stop_tokens)
        waiting, adapter = deque(range(len(programs))), ""
        writing: dict[int, _Turn] = {}
        stepping: dict[Future[Segment | None], tuple[int, random.Random]] = {}

        def resume(index: int, generator: random.Random, segment: Segment | None) -> None:
            if segment is None:
                on_done(index)
            else:
                writing[index] = _Turn(segment, list(segment.context), generator)
                decoders[segment.adapter].begin_turn(index)

        while waiting or writing or stepping:
            while waiting and len(writing) + len(stepping) < size:
                index = waiting.popleft()
                resume(index, random.Random(seeds[index]), next(programs[index], None))
            if writing:
                wanted = Counter(turn.segment.adapter for turn in writing.values())
                if adapter not in wanted:
                    adapter = wanted.most_common(1)[0][0]
                    switch_adapter(self.model, adapter)
                acted = {
                    workers.submit(advance, programs[index]): (index, writing.pop(index).generator)
                    for index in self._write(writing, adapter, decoders[adapter], drafter)
                }
                wait(acted, TOOL_WAIT_SECONDS)
                stepping.update(acted)
            else:
                wait(stepping, return_when=FIRST_COMPLETED)
            for future in [future for future in stepping if future.done()]:
                resume(*stepping.pop(future), future.result())

    def _write(
        self, writing: dict[int, _Turn], adapter: str, decoder: PackedDecoder | PlainDecoder, drafter: Drafter
    ) -> list[int]:
        """One pass gives the adapter's turns a token, and more while a draft holds. Returns those done."""
        turns = {index: turn for index, turn in writing.items() if turn.segment.adapter == adapter}
        if isinstance(decoder, StaticDecoder):
            # Reading an observation is no step of the fixed shape, so new turns wait and then start together.
            turns = {index: turn for index, turn in turns.items() if turn.segment.sampled} or turns
        drafts = {index: drafter.draft(turn.ids, self._room(turn) - 1) for index, turn in turns.items()}
        sequences = {index: turn.ids for index, turn in turns.items()}
        logits, rows = _first_rows(decoder, sequences, drafts, resting=writing.keys() - turns.keys())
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
            raise ReflectGymError(NOT_FINITE)
        return zip(tokens[:, 0].tolist(), chosen.tolist(), strict=True)


def _first_rows(
    decoder: PackedDecoder | PlainDecoder,
    sequences: dict[int, list[int]],
    drafts: dict[int, list[int]],
    resting: set[int],
) -> tuple[Tensor, dict[int, int]]:
    """The logits, and where each sequence's begin. Sequences that are still alike share theirs."""
    first: dict[Hashable, int] = {}
    twin_of = {
        index: first.setdefault((len(ids), *ids, *drafts[index]) if decoder.shares_twins else index, index)
        for index, ids in sequences.items()
    }
    logits = decoder.next_logits({index: sequences[index] for index in first.values()}, drafts, resting)
    starts = accumulate((1 + len(drafts[index]) for index in first.values()), initial=0)
    start_of = dict(zip(first.values(), starts, strict=False))
    return logits, {index: start_of[twin] for index, twin in twin_of.items()}


def advance(program: Program) -> Segment | None:
    return next(program, None)
