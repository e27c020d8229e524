"""What a tool can know of the call that it serves: the episode's scope, the deadline, and the run's end."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from reflectgym.errors import InputError, ReflectGymError, ServiceError
from reflectgym.outages import is_outage

T = TypeVar("T")

_numbers = itertools.count()
_releases: list[dict[Hashable, Callable[[], object]]] = []  # one for each open `releasing_tools`


class Scope:
    """What one episode has opened, such as its instance of a class or its server."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.held: dict[Hashable, Any] = {}
        self.changed: dict[Hashable, Any] = {}  # shared variables, as this episode's calls left them
        self._closing = ExitStack()
        self._opening = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        if self.held:
            raise TypeError("An episode whose tools have state of their own can't be copied.")
        return Scope, ()

    def own(self, key: Hashable, opener: Callable[[], AbstractContextManager[T]]) -> T:
        """The episode's own one of something. It is opened at its first use, and closed with the scope."""
        with setting_up(), self._opening:
            if key not in self.held:
                self.held[key] = self._closing.enter_context(opener())
            found: T = self.held[key]
            return found

    def close(self) -> None:
        """Close all that the episode opened, the latest first."""
        self.held = {}
        self._closing.close()


@dataclass
class RunningCall:
    """One call, as both its own thread and the thread that waits for it see it."""

    scope: Scope | None  # None outside an episode
    deadline: float
    # The frames of its coroutines, which no thread's stack shows while they wait.
    suspended: Callable[[], list[FrameType]] = field(default=list)
    service_is_down: Callable[[], bool] | None = None  # set by a tool that can ask its service


RUNNING: ContextVar[RunningCall | None] = ContextVar("running", default=None)


@contextmanager
def releasing_tools() -> Iterator[None]:
    """At the end, close the servers that tools started meanwhile, and drop the modules that they loaded.

    A tool that is called later opens what it needs again.
    """
    callbacks: dict[Hashable, Callable[[], object]] = {}
    _releases.append(callbacks)
    try:
        yield
    finally:
        _releases[:] = [other for other in _releases if other is not callbacks]
        with ExitStack() as closing:
            for callback in list(callbacks.values()):
                closing.callback(callback)


def on_release(key: Hashable, callback: Callable[[], object]) -> None:
    """Have the innermost `releasing_tools` call this at its end, once for each key."""
    if _releases:
        _releases[-1][key] = callback


def current_scope() -> Scope | None:
    """The scope of the episode that made this call."""
    running = RUNNING.get()
    return running.scope if running else None


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Stop the call's clock for work that the policy didn't ask for, such as loading a model."""
    running = RUNNING.get()
    if running is None or running.deadline == math.inf:
        yield
        return
    left, running.deadline = running.deadline - time.monotonic(), math.inf
    try:
        yield
    finally:
        running.deadline = time.monotonic() + left


@contextmanager
def setting_up() -> Iterator[None]:
    """Work in which the policy's arguments play no part. Neither its time nor its failure is the policy's."""
    try:
        with off_the_clock():
            yield
    except ReflectGymError:
        raise
    except Exception as error:
        message = f"Can't give an episode its own tools: {type(error).__name__}: {error}"
        raise (ServiceError(message) if is_outage(error) else InputError(message)) from error
