"""Measuring in a process of its own. This imports no library, so that their imports are measured too."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(off_stdout, function, *arguments).result()


def off_stdout(function, *arguments):
    with redirect_stdout(sys.stderr):
        return function(*arguments)


def peak_gb():
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )
