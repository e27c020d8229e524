"""The `transformers` engine: that library's continuous batching, over a merged copy of the model."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from reflectgym.errors import ReflectGymError
from reflectgym.inference.engines import varlen
from reflectgym.inference.engines.queued import POLL_SECONDS, Queue, QueuedEngine, Reply, Request
from reflectgym.inference.footprint import cache_room
from reflectgym.inference.merging import merged_copy

# Only whole pages are shared, so small ones save more. The flash-attn packages need large ones.
PAGE_TOKENS, PACKAGE_PAGE_TOKENS = 32, 256


def flash_package() -> str | None:
    """The attention of an installed flash-attn package. It reads the paged cache in place, and is faster."""
    if is_flash_attn_3_available():
        return "flash_attention_3"
    return "flash_attention_2" if is_flash_attn_2_available() else None


class TransformersEngine(QueuedEngine):
    """Samples with a paged cache and shared prefixes, and on a GPU decodes through CUDA graphs.

    The copy and the cache last for one run, so that training has their memory in between.
    """

    name = "transformers"

    @contextmanager
    def queue(self, seed: int, size: int) -> Iterator[Queue]:
        """Start the library's thread on the weights as they are now."""
        plain, on_gpu = merged_copy(self.model), self.model.device.type == "cuda"
        if package := varlen.has_flash_kernel(plain) and flash_package():
            plain.set_attn_implementation(package)
        else:
            plain.config._attn_implementation = varlen.IMPLEMENTATION
        page = PACKAGE_PAGE_TOKENS if package else PAGE_TOKENS
        pages = math.ceil(self.max_tokens / page) + 1  # of the longest episode
        batching = ContinuousBatchingConfig(
            page_size=page,
            num_blocks=max(pages, min(size * pages, cache_room(plain) // page)),
            max_requests_per_batch=size,
            max_blocks_per_request=pages + pages % 2 if package else 0,
            # A pass that reads an observation has too many shapes to record each.
            use_cuda_graph=(False, varlen.has_flash_kernel(plain)),
            return_logprobs=True,
            seed=seed,
            auto_switch_to_flash=False,
            disable_nccl_graph_mixing=False,
        )
        temperature = self.settings.temperature
        sampling = {"do_sample": True, "temperature": float(temperature)} if temperature else {}
        generation = GenerationConfig(
            **{"do_sample": False, **sampling}, eos_token_id=sorted(self.stop_tokens) or -1
        )
        if on_gpu:  # the library works on a stream of its own
            torch.cuda.synchronize(plain.device)
        with torch.random.fork_rng([plain.device] * on_gpu):  # it seeds torch's own generator
            manager = plain.init_continuous_batching(generation, batching)
            manager.start()
            try:
                yield _Batching(manager)
            finally:
                manager.stop(hard_stop=True)


class _Batching(Queue):
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._indices: dict[str, int] = {}

    def add(self, request: Request) -> None:
        name = self._manager.add_request(request.context, max_new_tokens=request.most_tokens)
        self._indices[name] = request.index

    def replies(self) -> Iterator[Reply]:
        timeout = POLL_SECONDS if self._indices else 0
        while result := self._manager.get_result(timeout=timeout):
            self._raise(result.error)
            yield self._indices.pop(result.request_id), result.generated_tokens, result.logprobs
            timeout = 0
        self._raise(self._manager.background_thread_status.fatal_error)

    def paused(self) -> AbstractContextManager[object]:
        return self._manager.pause()

    def _raise(self, error: object) -> None:
        if error is not None:
            raise ReflectGymError(
                f"The transformers engine failed ({error}). reflectgym doctor checks these settings, "
                "and policy.engine=builtin does without it."
            )
