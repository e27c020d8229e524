"""Calling a reward of any kind: plain or async, of one episode or of many."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_STARTING = threading.Lock()


def batched(function: Function) -> Function:
    """Mark a reward that scores many finished episodes in one call.

    ```python
    @reflectgym.batched
    def fluent(episodes):
        return scorer([episode.answer or "" for episode in episodes])
    ```

    Args:
        function: Takes a list of episodes, and returns a score or None for each. It may be async. In the
            place of a score it may put an exception, which then counts for that episode alone.

    Returns:
        The same function.
    """
    function.is_batched = True  # type: ignore[attr-defined]
    return function


def is_batched(function: object) -> bool:
    """Whether a reward takes a list of finished episodes."""
    return getattr(function, "is_batched", False) is True


def called(function: Callable[[Any], Any], argument: Any) -> Any:
    """What a reward returns, awaited if need be."""
    result = function(argument)
    if not inspect.isawaitable(result):
        return result
    with _STARTING:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(_awaited(result), loop).result()


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """All async rewards share one loop, since a client belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reflectgym-rewards", daemon=True).start()
    return loop
