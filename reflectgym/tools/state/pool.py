"""Copies of the user's state, which calls borrow so that tools that only read need few of them."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar

from reflectgym.progress import warn
from reflectgym.tools.running import Scope, setting_up
from reflectgym.tools.state.variables import SHARED

SLOW_SECONDS = 0.5  # a copy or a check that takes longer is worth a word of advice


class Copy(Protocol):
    """One copy of the state behind some tools."""

    def is_clean(self) -> bool:
        """Whether it is still as it was made."""

    def is_current(self, scope: Scope) -> bool:
        """Whether a copy that was made for this episode now would be the same."""

    def discard(self) -> None:
        """Called when the episode that kept it has ended."""


C = TypeVar("C", bound=Copy)


class Pool(Generic[C]):
    """A call borrows an unchanged copy. If the call changes that copy, its episode keeps it."""

    def __init__(self, label: str, make: Callable[[], C]) -> None:
        self.idle: list[C] = []
        self._label, self._make = label, make
        self._returned = threading.Condition()
        self._lent, self._make_seconds, self._advised = 0, SLOW_SECONDS, False

    @contextmanager
    def lend(self, scope: Scope, key: Hashable) -> Iterator[C]:
        """The copy for one call. An episode keeps its changed copy under `key`."""
        if (kept := scope.held.get(key)) is not None:
            yield kept
            return
        with setting_up():
            copy = self._borrow(scope)
        try:
            yield copy
        finally:
            with setting_up():
                started = time.monotonic()
                clean = copy.is_clean()
                self._advise(time.monotonic() - started)
            if not clean:
                scope.own(key, partial(_kept, copy))
            with self._returned:
                self._lent -= 1
                self.idle += [copy] if clean else []
                self._returned.notify_all()

    def _borrow(self, scope: Scope) -> C:
        with self._returned:
            # Waiting for a copy is no loss while it takes less time than making one.
            self._returned.wait_for(lambda: self.idle or not self._lent, self._make_seconds)
            while self.idle:
                if (copy := self.idle.pop()).is_current(scope):
                    self._lent += 1
                    return copy
        started = time.monotonic()
        copy = self._make()
        self._make_seconds = time.monotonic() - started
        self._advise(self._make_seconds)
        with self._returned:
            self._lent += 1
        return copy

    def _advise(self, seconds: float) -> None:
        if seconds > SLOW_SECONDS and not self._advised:
            self._advised = True
            warn(
                f"Keeping the episodes of {self._label} apart took {seconds:.1f} s for one call. To save "
                f"that, list its models, tables and caches in {SHARED}, and keep its state in a class."
            )


@contextmanager
def _kept(copy: C) -> Iterator[C]:
    try:
        yield copy
    finally:
        copy.discard()
