"""Sampling through TRL's vLLM integration, in token ids, a turn of every episode at a time."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from reflectgym.errors import ReflectGymError
from reflectgym.inference import ranks
from reflectgym.inference.engines.builtin import NOT_FINITE, Program, advance
from reflectgym.inference.tokens import Segment

MAX_TOOL_THREADS = 64


class VllmSampler:
    def __init__(self, generation: Any, stop_tokens: Collection[int], max_tokens: int) -> None:
        """`generation` is TRL's `VLLMGeneration`. vLLM draws from its own generator, so seeds go unused."""
        self.generation, self.stop_tokens, self.max_tokens = generation, stop_tokens, max_tokens

    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        turns = dict(enumerate(map(advance, programs)))
        with ThreadPoolExecutor(MAX_TOOL_THREADS) as workers:
            while True:
                open_turns = {index: segment for index, segment in turns.items() if segment}
                for index in turns.keys() - open_turns.keys():
                    on_done(index)
                # `generate` is collective, so a rank that has finished calls it until all have.
                if not any(ranks.gathered([bool(open_turns)])):
                    return
                self._write(list(open_turns.values()))
                following = workers.map(advance, [programs[index] for index in open_turns])
                turns = dict(zip(open_turns, following, strict=True))

    def _write(self, segments: Sequence[Segment]) -> None:
        contexts = [segment.context for segment in segments]
        _, completions, logprobs, *_ = self.generation.generate(contexts, None, num_generations=1)
        for segment, ids, candidates in zip(segments, completions, logprobs, strict=True):
            room = self.max_tokens - len(segment.context)
            segment.sampled = list(ids[:room])
            segment.logprobs = [of_token[0] for of_token in candidates[:room]]
            segment.cut = segment.sampled[-1] not in self.stop_tokens
            if None in segment.logprobs:
                raise ReflectGymError(NOT_FINITE)
