"""Running under `torchrun` or `accelerate launch`. Every process works, and the first one writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta

from reflectgym.errors import InputError
from reflectgym.progress import console

PATIENCE = timedelta(hours=2)  # for the slowest rank, which may be indexing a corpus or waiting for tools


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main_process() -> bool:
    return processes() == 1 or os.environ.get("RANK", "0") == "0"


def require_one_process(job: str) -> None:
    if processes() > 1:
        raise InputError(
            f"Only a local policy is trained or evaluated in several processes. {job} takes one."
        )


@contextmanager
def joined(device: str) -> Iterator[None]:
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
