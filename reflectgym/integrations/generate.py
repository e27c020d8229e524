"""An engine over transformers' `generate`, for a model that another trainer owns and we must not change."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from reflectgym.inference.adapters import Model
from reflectgym.inference.engines.base import Engine, Program, advance
from reflectgym.inference.engines.vllm import MAX_TOOL_THREADS
from reflectgym.inference.tokens import Segment


class GenerateEngine(Engine):
    """Samples one turn of every program at a time.

    Args:
        model: The model. It samples without dropout, and its mode is restored.
        config: A `GenerationConfig`, with the temperature, the padding and the most tokens in a turn.
        stop_tokens: The tokens that end a turn.
        max_tokens: The most tokens in a turn and its context together.
    """

    def __init__(self, model: Model, config: Any, stop_tokens: Collection[int], max_tokens: int) -> None:
        self.model, self.config, self.stop_tokens, self.max_tokens = model, config, stop_tokens, max_tokens

    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        """Run every program to its end. `generate` draws from torch's generator, so `seeds` go unused."""
        was_training, playing = self.model.training, list(range(len(programs)))
        self.model.eval()
        try:
            with ThreadPoolExecutor(MAX_TOOL_THREADS) as workers:
                while playing:
                    following = workers.map(advance, [programs[index] for index in playing])
                    turns = dict(zip(playing, following, strict=True))
                    playing = [index for index, segment in turns.items() if segment]
                    for index in turns.keys() - playing:
                        on_done(index)
                    self._write([segment for segment in turns.values() if segment])
        finally:
            self.model.train(was_training)

    def _write(self, segments: Sequence[Segment]) -> None:
        """A turn near the limit is sampled apart, or the others would carry it past the model's window."""
        by_room: dict[int, list[Segment]] = defaultdict(list)
        for segment in segments:
            room = self.max_tokens - len(segment.context)
            by_room[min(room, self.config.max_new_tokens or room)].append(segment)
        for room, batch in by_room.items():
            for segment, (ids, logprobs) in zip(batch, self._sample(batch, room), strict=True):
                length = next((n for n, token in enumerate(ids, 1) if token in self.stop_tokens), len(ids))
                segment.sampled, segment.logprobs = ids[:length], logprobs[:length]
                segment.cut = segment.sampled[-1] not in self.stop_tokens

    def _sample(self, segments: Sequence[Segment], room: int) -> list[tuple[list[int], list[float]]]:
        width = max(len(segment.context) for segment in segments)

        def padded(rows: list[list[int]], padding: int) -> Tensor:
            return torch.tensor([[padding] * (width - len(r)) + r for r in rows], device=self.model.device)

        ids = self.model.generate(
            input_ids=padded([segment.context for segment in segments], self.config.pad_token_id),
            attention_mask=padded([[1] * len(segment.context) for segment in segments], 0),
            generation_config=self._config_for(room),
            logits_processor=[recorder := _Recorder(self.config.temperature)],
        )
        # Some devices run a step ahead of the check for the end, and then take that step back.
        written = ids[:, width:]
        logprobs = recorder.finish(ids)[:, : written.shape[1]]
        return list(zip(written.tolist(), logprobs.tolist(), strict=True))

    def _config_for(self, room: int) -> Any:
        config = copy.deepcopy(self.config)
        config.update(max_new_tokens=room, eos_token_id=sorted(self.stop_tokens), use_cache=True)
        return config


class _Recorder:
    """A logits processor that notes each sampled token's log-probability, and changes nothing.

    `output_scores` would keep a row of the whole vocabulary for every token.
    """

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._last: Tensor | None = None
        self._chosen: list[Tensor] = []

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._note(ids)
        self._last = (scores.float() / self._temperature).log_softmax(-1)
        return scores

    def finish(self, ids: Tensor) -> Tensor:
        self._note(ids)
        return torch.cat(self._chosen, dim=1)

    def _note(self, ids: Tensor) -> None:
        if self._last is not None:
            self._chosen.append(self._last.gather(1, ids[:, -1:]))
