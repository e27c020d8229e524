"""How a command ends when it is told to stop, or when the disk is full."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from reflectgym.errors import ReflectGymError

STOPPED = 130  # the exit status
GRACE_SECONDS = 20  # W&B's agent and SLURM send SIGKILL 30 seconds after SIGTERM
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C. Work is saved as it is done, so nothing need wait for a tool or for W&B."""
    deadline = threading.Timer(GRACE_SECONDS, _leave)
    deadline.daemon = True

    def stop(*_: object) -> None:
        # Only once: under a sweep, a run gets the terminal's Ctrl-C and then the sweep's SIGTERM.
        if not deadline.is_alive():
            deadline.start()
            raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        deadline.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """By its text, since libraries written in Rust or C++ raise errors of their own."""
    try:
        yield
    except Exception as error:
        if not any(text in str(error) for text in _NO_ROOM):
            raise
        raise ReflectGymError(
            f"A file could not be written ({error}). Make room, and go on with out=RUN resume=true."
        ) from error


def _leave() -> None:
    print("Stopped.", file=sys.stderr, flush=True)
    os._exit(STOPPED)
