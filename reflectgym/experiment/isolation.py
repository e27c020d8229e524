"""Leaving the process as it was found. The libraries behind a run seed, set and cache things globally."""

import os
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from reflectgym.plugins import importing_afresh, providing
from reflectgym.tools.running import releasing_tools


@contextmanager
def isolated(objects: Mapping[str, Any]) -> Iterator[None]:
    """Provide the user's objects to a run, and afterwards undo what the run changed in the process."""
    with ExitStack() as undo:
        undo.enter_context(providing(objects))
        undo.enter_context(warnings.catch_warnings())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(_restore_environment, dict(os.environ))
        undo.enter_context(importing_afresh())
        undo.enter_context(releasing_tools())
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.enter_context(_torch_kept())
        undo.enter_context(_accelerate_kept())
        yield


def _restore_environment(before: Mapping[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@contextmanager
def _torch_kept() -> Iterator[None]:
    """Where the run is the first to import torch, its generator ends up unseeded, as it would have been."""
    if torch := sys.modules.get("torch"):
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices=gpus), torch.enable_grad():
            yield
        return
    try:
        yield
    finally:
        if torch := sys.modules.get("torch"):
            torch.seed()


@contextmanager
def _accelerate_kept() -> Iterator[None]:
    """Accelerate keeps the device and the precision in its classes. Ours and the user's must not meet."""
    before = [dict(state) for state in _accelerate_states()]
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    for state in () if is_launched else _accelerate_states():
        state.clear()
    try:
        yield
    finally:
        for index, state in enumerate(_accelerate_states()):
            state.clear()
            state.update(before[index] if before else {})


def _accelerate_states() -> list[dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState")
    return [getattr(module, name)._shared_state for name in names] if module else []
