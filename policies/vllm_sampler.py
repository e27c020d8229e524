"""Sampling through TRL's vLLM integration, in token ids, a turn of every episode at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from reflectgym.errors import ReflectGymError
from reflectgym.policies import ranks
from reflectgym.policies.rollout import Segment
from reflectgym.policies.sampler import NOT_FINITE, Program, advance

MAX_TOOL_THREADS = 64


class VllmSampler:
    def __init__(self, generation: Any, end_of_turn: int, max_tokens: int) -> None:
        """`generation` is TRL's `VLLMGeneration`. vLLM draws from its own generator, so seeds go unused."""
        self.generation, self.end_of_turn, self.max_tokens = generation, end_of_turn, max_tokens

    def run(self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[], object]) -> None:
        turns = [(program, advance(program)) for program in programs]
        with ThreadPoolExecutor(MAX_TOOL_THREADS) as workers:
            while True:
                open_turns = {program: segment for program, segment in turns if segment}
                for _ in range(len(turns) - len(open_turns)):
                    on_done()
                # `generate` is collective, so a rank that has finished calls it until all have.
                if not any(ranks.gathered([bool(open_turns)])):
                    return
                self._write(list(open_turns.values()))
                turns = list(zip(open_turns, workers.map(advance, open_turns), strict=True))

    def _write(self, segments: Sequence[Segment]) -> None:
        contexts = [segment.context for segment in segments]
        _, completions, logprobs, *_ = self.generation.generate(contexts, None, num_generations=1)
        for segment, ids, candidates in zip(segments, completions, logprobs, strict=True):
            room = self.max_tokens - len(segment.context)
            segment.sampled = list(ids[:room])
            segment.logprobs = [of_token[0] for of_token in candidates[:room]]
            segment.cut = segment.sampled[-1] != self.end_of_turn
            if None in segment.logprobs:
                raise ReflectGymError(NOT_FINITE)
