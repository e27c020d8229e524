"""Running under `torchrun` or `accelerate launch`, and with vLLM. Only the first process writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from importlib.util import find_spec

import requests

from reflectgym.errors import InputError
from reflectgym.experiment.config import Config
from reflectgym.policies.settings import TINY
from reflectgym.progress import console
from reflectgym.trainers.settings import TrainSettings

PATIENCE = timedelta(hours=2)  # for the slowest rank, which may be indexing a corpus or waiting for tools


def processes() -> int:
    """How many processes the launcher started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main_process() -> bool:
    """Whether this process writes the run folder."""
    return processes() == 1 or os.environ.get("RANK", "0") == "0"


def require_one_process(job: str) -> None:
    """Refuse a job that can't be spread over the processes."""
    if processes() > 1:
        raise InputError(
            f"Only a local policy is trained or evaluated in several processes. {job} takes one."
        )


@contextmanager
def joined(device: str) -> Iterator[None]:
    """Join the other processes for a while, and keep all but the first quiet."""
    if processes() == 1:
        yield
        return
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise InputError("DeepSpeed is not supported. To shard the model, use examples/fsdp.yaml.")
    if os.environ.get("ACCELERATE_USE_FSDP") == "true" and os.environ.get("FSDP_VERSION") != "2":
        raise InputError("Only FSDP 2 is supported. Set fsdp_version: 2, as examples/fsdp.yaml does.")
    import torch
    from accelerate import PartialState

    on_cpu = device == "cpu" or not torch.cuda.is_available()
    state = PartialState(cpu=on_cpu, timeout=PATIENCE)
    if state.num_processes != processes():
        raise InputError(f"WORLD_SIZE is {processes()}, but this process could join no others. Use torchrun.")
    if is_main_process():
        yield
    else:
        console.quiet = True
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            yield
    state.destroy_process_group()


def check_batches(config: Config, trains_one_policy: bool) -> None:
    """Check, before any training, that its batches divide among the processes."""
    train, ranks = config.train, processes()
    if not trains_one_policy:
        require_one_process(f"algo={config.algo.name}")
    if config.warmup.episodes and config.warmup.batch_size % ranks:
        raise InputError(f"warmup.batch_size={config.warmup.batch_size} must divide among {ranks} processes.")
    if train.steps and (per_update := train.episodes_per_step // train.updates_per_step) % ranks:
        raise InputError(
            f"An update's {per_update} episodes must divide among {ranks} processes. "
            "Change train.tasks_per_step."
        )


def check_engine(config: Config, has_roles: bool) -> None:
    """Check, before any work, that the engine can serve the job."""
    engine, train = config.policy.engine, config.train
    if train.vllm and engine != "vllm":
        raise InputError(f"train.vllm={train.vllm} asks for vLLM, and policy.engine={engine} for another.")
    remedy = "Drop train.vllm= and policy.engine=."
    if has_roles and engine in ("transformers", "vllm"):
        raise InputError(f"The {engine} engine takes one merged model, and so no role adapters. {remedy}")
    if engine != "vllm":
        return
    if config.model == TINY and not config.run:
        raise InputError(f"vLLM loads a model by its name, and model=tiny has none. {remedy}")
    if train.vllm == "colocate" and processes() % train.vllm_tensor_parallel:
        raise InputError(
            f"train.vllm_tensor_parallel={train.vllm_tensor_parallel} needs a process for each GPU, and "
            f"there are {processes()}. Start a multiple of it with torchrun."
        )
    check_vllm_is_there(train)


def check_vllm_is_there(settings: TrainSettings) -> None:
    """Check that vLLM is installed, and that its server answers."""
    if not find_spec("vllm"):
        raise InputError('This engine needs vLLM, even for a server. In the checkout: pip install ".[vllm]"')
    if settings.vllm == "server":
        try:
            requests.get(f"{settings.vllm_url}/health", timeout=10).raise_for_status()
        except requests.RequestException as error:
            raise InputError(
                f"No vLLM server answers at train.vllm_url={settings.vllm_url}. Start it first."
            ) from error
