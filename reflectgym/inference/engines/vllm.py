"""The `vllm` engine: in this process, or as a server. Each run begins by sending it the merged weights."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch

from reflectgym.errors import InputError, ServiceError
from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model
from reflectgym.inference.engines.queued import POLL_SECONDS, Queue, QueuedEngine, Reply, Request
from reflectgym.inference.merging import checkpoint_tensors
from reflectgym.inference.settings import InferenceSettings, VllmSettings

MOST_BATCHED_TOKENS = 4096  # vLLM's own default would reserve much of its share for activations


class VllmEngine(QueuedEngine):
    """Sends vLLM each turn as a request of its own.

    Args:
        model: The model. vLLM loads it by its name, and is then sent its weights.
        settings: The temperature, the batch size and the most tokens in a turn.
        stop_tokens: The tokens that end a turn.
        max_tokens: The most tokens in a turn and its context together.
        vllm: Where vLLM runs.
    """

    name = "vllm"

    def __init__(
        self,
        model: Model,
        settings: InferenceSettings,
        stop_tokens: Collection[int],
        max_tokens: int,
        vllm: VllmSettings,
    ) -> None:
        super().__init__(model, settings, stop_tokens, max_tokens)
        self.vllm = vllm

    @contextmanager
    def queue(self, seed: int, size: int) -> Iterator[Queue]:
        """Bring vLLM's weights up to date. All ranks must call this."""
        # A turn ends just where the built-in engine would end it.
        sampling = {
            "temperature": self.settings.temperature,
            "stop_token_ids": sorted(self.stop_tokens),
            "ignore_eos": True,
        }
        if self.vllm.url:
            with ThreadPoolExecutor(size) as threads:
                yield _Served(self._updated_server(self.vllm.url), sampling, threads)
            return
        llm = _start(
            model=self.model.name_or_path,
            dtype=str(self.model.dtype).removeprefix("torch."),
            trust_remote_code=self.settings.trust_remote_code,
            tensor_parallel_size=self.vllm.tensor_parallel,
            gpu_memory_utilization=self.vllm.memory,
            max_model_len=self.max_tokens,
            max_num_seqs=(most := self.settings.batch_size * self.vllm.tensor_parallel),
            max_num_batched_tokens=max(most, min(MOST_BATCHED_TOKENS, most * self.max_tokens)),
        )
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": checkpoint_tensors(self.model)})
        llm.reset_prefix_cache()
        queue = _Colocated(
            llm.llm_engine, sampling, self.vllm.tensor_parallel, self.model.device.type == "cpu"
        )
        try:
            yield queue
        finally:
            queue.abort()

    def _updated_server(self, url: str) -> Any:
        ranks.gathered([])  # no rank is still sampling from the old weights
        client = _connect(url, self.model.device)
        if ranks.index() == 0:
            shapes = [
                (name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
                for name, tensor in checkpoint_tensors(self.model)
            ]
            client.update_named_params(shapes, checkpoint_tensors(self.model))
            client.reset_prefix_cache()
        ranks.gathered([])
        return client


@lru_cache(maxsize=1)
def _start(**options: Any) -> Any:
    """vLLM takes a minute to start, so it stays for all the stages of a run."""
    # In this process it can be handed tensors.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import LLM

    torch.cuda.empty_cache()  # vLLM measures the free memory
    launcher = "external_launcher" if ranks.count() > 1 else "uni"
    return LLM(
        **options,
        distributed_executor_backend=launcher,
        logprobs_mode="processed_logprobs",
        language_model_only=True,
    )


@cache
def _connect(url: str, device: torch.device) -> Any:
    from trl.generation.vllm_client import VLLMClient

    client = VLLMClient(base_url=url)
    try:
        if client.get_server_info()["model_config"]["logprobs_mode"] != "processed_logprobs":
            raise RuntimeError("Restart it with --logprobs-mode processed_logprobs.")
        if ranks.index() == 0:
            client.init_communicator(device)
    except RuntimeError as error:
        raise InputError(f"The server at train.vllm_url={url} can't be used. {error}") from error
    return client


class _Served(Queue):
    def __init__(self, client: Any, sampling: dict[str, Any], threads: ThreadPoolExecutor) -> None:
        self._client, self._sampling, self._threads = client, sampling, threads
        self._sent: set[Future[Reply]] = set()

    def add(self, request: Request) -> None:
        self._sent.add(self._threads.submit(self._post, request))

    def replies(self) -> list[Reply]:
        done, self._sent = wait(self._sent, POLL_SECONDS, FIRST_COMPLETED)
        return [future.result() for future in done]

    def _post(self, request: Request) -> Reply:
        options = {**self._sampling, "seed": request.seed}
        try:
            reply = self._client.generate(
                [request.context], max_tokens=request.most_tokens, generation_kwargs=options
            )
        except Exception as error:  # TRL raises a bare one for a refusal
            raise ServiceError(f"The vLLM server at {self._client.base_url} failed: {error}") from error
        return request.index, reply["completion_ids"][0], [found[0] for found in reply["logprobs"][0]]


class _Colocated(Queue):
    """The ranks that share one copy of vLLM must give it the same requests, and step it together."""

    def __init__(self, engine: Any, sampling: dict[str, Any], sharers: int, on_cpu: bool) -> None:
        self._engine, self._sampling, self._sharers, self._on_cpu = engine, sampling, sharers, on_cpu
        self._new: list[Request] = []
        self._open: dict[str, tuple[int, int]] = {}  # the rank and the program of each request

    def add(self, request: Request) -> None:
        self._new.append(request)

    def goes_on(self, unfinished: bool) -> bool:
        from vllm import SamplingParams
        from vllm.distributed import get_tp_group
        from vllm.sampling_params import RequestOutputKind

        states = [(ranks.index(), self._new, unfinished)] * self._sharers
        if self._sharers > 1:
            torch.distributed.all_gather_object(states, states[0], get_tp_group().cpu_group)
        self._new = []
        for rank, requests, _ in states:
            for request in requests:
                sampling = SamplingParams(
                    **self._sampling,
                    max_tokens=request.most_tokens,
                    # On a CPU, vLLM fails on a request with a seed whose prompt it reads in pieces.
                    seed=None if self._on_cpu else request.seed,
                    logprobs=0,
                    detokenize=False,
                    output_kind=RequestOutputKind.FINAL_ONLY,
                )
                self._open[name := f"{rank}-{request.index}"] = rank, request.index
                prompt = {"type": "token", "prompt_token_ids": request.context}
                self._engine.add_request(name, prompt, sampling)
        return any(unfinished for *_, unfinished in states)

    def serves_others(self) -> bool:
        return bool(self._open)

    def replies(self) -> Iterator[Reply]:
        for output in self._engine.step() if self._open else ():
            (rank, index), (turn,) = self._open.pop(output.request_id), output.outputs
            if rank == ranks.index():
                chosen = zip(turn.token_ids, turn.logprobs, strict=True)
                yield index, turn.token_ids, [found[token].logprob for token, found in chosen]

    def abort(self) -> None:
        """Drop what a run that failed has left, since the engine outlives it."""
        if self._open:
            self._engine.abort_request(list(self._open))
