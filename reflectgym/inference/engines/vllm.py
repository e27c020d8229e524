"""The engine that samples through TRL's vLLM integration."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from reflectgym.errors import ReflectGymError
from reflectgym.inference import ranks
from reflectgym.inference.engines.base import NOT_FINITE, Engine, Program, advance
from reflectgym.inference.tokens import Segment

if TYPE_CHECKING:
    from trl.generation.vllm_generation import VLLMGeneration

MAX_TOOL_THREADS = 64


class VllmEngine(Engine):
    """Sends vLLM one turn of every program at a time.

    Args:
        generation: TRL's connection to vLLM. It holds the temperature and the most tokens in a turn.
        stop_tokens: The tokens that end a turn.
        max_tokens: The most tokens in a turn and its context together.
    """

    def __init__(self, generation: "VLLMGeneration", stop_tokens: Collection[int], max_tokens: int) -> None:
        self.generation, self.stop_tokens, self.max_tokens = generation, stop_tokens, max_tokens

    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        """Run every program to its end. vLLM draws from its own generator, so `seeds` go unused."""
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
