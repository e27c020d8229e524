"""An engine over a stock TRL trainer's own generation, which samples as that trainer's config says."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model
from reflectgym.inference.engines.queued import Queue, QueuedEngine, Reply, Request
from reflectgym.inference.tokens import Segment
from reflectgym.policies.local import LocalPolicy


class TrainersEngine(QueuedEngine):
    """Gives a policy's turns to one of the queues below."""

    name = "trl"

    def __init__(self, policy: LocalPolicy, queue: Queue) -> None:
        super().__init__(policy.model, policy.settings, policy.chat.stop_tokens, policy.max_tokens)
        self._queue = queue

    def queue(self, seed: int, size: int) -> AbstractContextManager[Queue]:
        """The trainer has its own generator, and keeps its weights up to date."""
        return nullcontext(self._queue)

    def holding(self) -> AbstractContextManager[object]:
        """The trainer sends vLLM the weights itself, so a sharded model stays sharded."""
        return nullcontext() if isinstance(self._queue, VllmQueue) else super().holding()

    def checker(self) -> Callable[[Segment, Queue], None]:
        """Check nothing, since the trainer may cut the distribution's tail. It logs the gap itself."""
        return lambda *_: None


class _InBatches(Queue):
    """Writes all the turns that are ready in one call. A turn whose tool is slow joins a later one."""

    patient = True

    def __init__(self) -> None:
        self._requests: list[Request] = []

    def add(self, request: Request) -> None:
        self._requests.append(request)

    def _take(self) -> list[Request]:
        requests, self._requests = self._requests, []
        return requests


class VllmQueue(_InBatches):
    """Samples through the trainer's `VLLMGeneration`. Every rank must make each of its calls."""

    def __init__(self, generation: Any) -> None:
        super().__init__()
        self._generation = generation

    def goes_on(self, unfinished: bool) -> bool:
        """Whether any rank has an episode left."""
        return any(ranks.gathered([unfinished]))

    def replies(self) -> Iterator[Reply]:
        """Write the turns that any rank has."""
        requests = self._take()
        if any(ranks.gathered([bool(requests)])):
            contexts = [request.context for request in requests]
            _, completions, logprobs, *_ = self._generation.generate(contexts, None, num_generations=1)
            for request, ids, found in zip(requests, completions, logprobs, strict=True):
                room = request.most_tokens
                yield request.index, ids[:room], [of_token[0] for of_token in found[:room]]


class GenerateQueue(_InBatches):
    """Samples with `generate`, which serves any model that the trainer can load.

    Args:
        model: The model.
        config: A `GenerationConfig`, with the temperature, the padding and the most tokens in a turn.
        stop_tokens: The tokens that end a turn.
    """

    def __init__(self, model: Model, config: Any, stop_tokens: Collection[int]) -> None:
        super().__init__()
        self.model, self.config, self.stop_tokens = model, config, stop_tokens

    def replies(self) -> Iterator[Reply]:
        """A turn near the limit is sampled apart, or the others would carry it past the model's window."""
        by_room: dict[int, list[Request]] = defaultdict(list)
        for request in self._take():
            room = request.most_tokens
            by_room[min(room, self.config.max_new_tokens or room)].append(request)
        for room, batch in by_room.items():
            for request, (ids, logprobs) in zip(batch, self._sample(batch, room), strict=True):
                length = next((n for n, token in enumerate(ids, 1) if token in self.stop_tokens), len(ids))
                yield request.index, ids[:length], logprobs[:length]

    def _sample(self, requests: Sequence[Request], room: int) -> list[tuple[list[int], list[float]]]:
        width = max(len(request.context) for request in requests)

        def padded(rows: list[list[int]], padding: int) -> Tensor:
            return torch.tensor([[padding] * (width - len(r)) + r for r in rows], device=self.model.device)

        ids = self.model.generate(
            input_ids=padded([request.context for request in requests], self.config.pad_token_id),
            attention_mask=padded([[1] * len(request.context) for request in requests], 0),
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
