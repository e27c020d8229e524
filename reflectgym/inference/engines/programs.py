"""Running programs in threads, so that a slow tool holds up only its own episode."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self

from reflectgym.inference.engines.base import Program
from reflectgym.inference.tokens import Segment

Step = Future[Segment | None]

IDLE_SECONDS, IDLE_SHARE = 0.3, 0.1  # a run may stand idle so long, and for this share of the time it works
LONGEST_WAIT_SECONDS = 2.0  # even for tools that compute
SLOWDOWN = 5  # on a crowded machine, a second of computing may take so many


def _idle_clock() -> float:
    """A clock that goes forward only while this process is all but idle."""
    return time.monotonic() - SLOWDOWN * time.process_time()


class Patience:
    """Waits for tools while that costs little, and gives up for good at the first that is slow.

    Waiting keeps the batches, and so the rounding, the same in every run. A tool that computes needs the
    same cores as the model, so only idle time counts against it.
    """

    def __init__(self) -> None:
        self._left, self._since = IDLE_SECONDS, time.monotonic()

    def wait_for(self, steps: Collection[Step]) -> None:
        """Return when the steps are done, or when patience has run out."""
        if self._left > 0:
            self._left += IDLE_SHARE * (time.monotonic() - self._since)
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while self._left > 0 and not all(step.done() for step in steps):
            idle = _idle_clock()
            wait(steps, min(self._left, IDLE_SECONDS))
            self._left = self._left - max(0, _idle_clock() - idle) if time.monotonic() < deadline else 0
        self._since = time.monotonic()


class Programs:
    """Keeps some programs in play, and hands out their turns as they come.

    Args:
        programs: The programs, none of which has started.
        size: The most programs in play at once.
        on_done: Called with a program's index when it has ended.
        patient: Whether to wait for quick tools, so that turns come in the same order in every run.
    """

    def __init__(
        self, programs: Sequence[Program], size: int, on_done: Callable[[int], object], patient: bool
    ) -> None:
        self._programs, self._size, self._on_done = programs, size, on_done
        self._patience = Patience() if patient else None
        self._workers = ThreadPoolExecutor(size)
        self._waiting, self._in_play = deque(range(len(programs))), 0
        self._steps: dict[Step, int] = {}
        self._patience_for_starts = Patience()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    @property
    def unfinished(self) -> bool:
        """Whether any program has yet to end."""
        return bool(self._waiting or self._in_play)

    @property
    def stepping(self) -> Collection[int]:
        """The programs that are busy with their tools."""
        return self._steps.values()

    def resume(self, indices: Iterable[int]) -> None:
        """Let these programs go on, now that their turns are written."""
        for index in indices:
            self._steps[self._workers.submit(next, self._programs[index], None)] = index

    def ready(self, timeout: float | None = 0) -> dict[int, Segment]:
        """The new turns, by program. If every program is busy, wait so long for the first."""
        turns: dict[int, Segment] = {}

        def take(index: int, segment: Segment | None) -> None:
            if segment:
                turns[index] = segment
            else:
                self._in_play -= 1
                self._on_done(index)

        if timeout != 0 and not (self._waiting and self._in_play < self._size):
            wait(self._steps, timeout, FIRST_COMPLETED)
        if self._patience:
            self._patience.wait_for(self._steps)
        for step in [step for step in self._steps if step.done()]:
            take(self._steps.pop(step), step.result())
        while self._waiting and self._in_play < self._size:
            self._in_play += 1
            index = self._waiting.popleft()
            if index == 0:  # it begins alone, since it may build an index for the rest
                take(index, next(self._programs[index], None))
                continue
            step = self._workers.submit(next, self._programs[index], None)
            self._patience_for_starts.wait_for([step])
            if step.done():
                take(index, step.result())
            else:
                self._steps[step] = index
        return turns
