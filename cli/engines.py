"""Checking, before any training, that it can be spread over the processes and sampled by vLLM."""

from importlib.util import find_spec

import requests

from reflectgym.cli.config import Config
from reflectgym.cli.launch import processes, require_one_process
from reflectgym.errors import InputError
from reflectgym.policies.settings import TINY
from reflectgym.trainers.settings import TrainSettings


def check_engines(config: Config, trains_one_policy: bool) -> None:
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
    if not train.vllm:
        return
    if not trains_one_policy:
        raise InputError("vLLM is sent one merged model, so it can't serve role adapters. Drop train.vllm=.")
    if config.model == TINY:
        raise InputError("vLLM loads a model by its name, and model=tiny has none. Drop train.vllm=.")
    check_vllm_is_there(train)


def check_vllm_is_there(settings: TrainSettings) -> None:
    if not find_spec("vllm"):
        raise InputError('train.vllm= needs vLLM, even for a server. In the checkout: pip install ".[vllm]"')
    if settings.vllm == "server":
        try:
            requests.get(f"{settings.vllm_url}/health", timeout=10).raise_for_status()
        except requests.RequestException as error:
            raise InputError(
                f"No vLLM server answers at train.vllm_url={settings.vllm_url}. Start it first."
            ) from error
