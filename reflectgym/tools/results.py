"""A tool's return value as JSON: all of it, where `str` would abbreviate it or give an address."""

import asyncio
import inspect
import re
import sys
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import FrameType
from typing import Any

from pydantic_core import to_jsonable_python

from reflectgym.errors import ToolError
from reflectgym.tools.running import RUNNING
from reflectgym.tools.tool import ToolResult

MAX_RESULT_CHARS = 1_000_000
TOO_LONG = f"The result is over {MAX_RESULT_CHARS:,} characters. Ask for less."
_ADDRESS = re.compile(r"\bat 0x[0-9a-fA-F]+")


def finished(value: Any) -> Any:
    """What a function returned, awaited if need be, as text, a `ToolResult` or what JSON can hold."""
    if inspect.iscoroutine(value):
        value = _awaited(_followed(value))
    if isinstance(value, str | ToolResult):
        return value
    return to_jsonable_python(_in_order(value), fallback=_whole)


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """A thread that runs a loop already, as a notebook's does, can't start another."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, asyncio.run, coroutine).result()


async def _followed(coroutine: Coroutine[Any, Any, Any]) -> Any:
    if running := RUNNING.get():
        loop = asyncio.get_running_loop()
        running.suspended = lambda: [f for task in asyncio.all_tasks(loop) for f in _frames(task.get_coro())]
    return await coroutine


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _in_order(value: Any) -> Any:
    """The order of a set differs from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda item: (0, item) if isinstance(item, int | float) else (1, repr(item)))
    if isinstance(value, dict):
        return {key: _in_order(item) for key, item in value.items()}
    return [_in_order(item) for item in value] if isinstance(value, list | tuple) else value


def _whole(value: Any) -> Any:
    """One step from an object that pydantic doesn't know towards JSON."""
    kind = type(value)
    if isinstance(size := getattr(value, "size", 0), int) and size > MAX_RESULT_CHARS and _is_array(value):
        raise ToolError(TOO_LONG)
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        return _rows(value, numbered=value.index.names == [None] and value.index.dtype.kind == "i")
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        return value.astype(str).tolist()  # times in nanoseconds would become bare integers
    for method in ("to_pylist", "to_dicts", "tolist", "to_list"):  # Arrow, Polars, NumPy and torch
        if hasattr(kind, method):
            return getattr(value, method)()
    if isinstance(value, Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__")):
        return _in_order(dict(value))
    text = str(value)
    only_repr = kind.__str__ is object.__str__
    shortened = ("..." in text or "…" in text) and (only_repr or _is_array(value))
    if not (shortened or _ADDRESS.search(text) or (only_repr and isinstance(value, Iterable))):
        return text
    if isinstance(value, Iterable) and not _is_array(value):
        return _in_order(list(value))
    names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
    fields = {name: getattr(value, name) for name in names if name[0] != "_" and hasattr(value, name)}
    if not fields or callable(value) or _is_array(value):
        raise TypeError(f"The tool returned a {kind.__name__}, which can't be shown. Return text or JSON.")
    return _in_order(fields)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__getitem__")


def _rows(table: Any, numbered: bool) -> Any:
    """A table of pandas. Its index is left out only where it counts the rows from 0."""
    cells = table.astype(object).where(table.notna(), None)
    labelled = not (numbered and table.index.tolist() == list(range(len(table))))
    if table.ndim == 1:
        if not labelled:
            return cells.tolist()
        return cells.to_dict() if table.index.is_unique else [list(pair) for pair in cells.items()]
    cells = cells.reset_index(allow_duplicates=True) if labelled else cells
    return cells.to_dict("records") if cells.columns.is_unique else [list(cells), *cells.to_numpy().tolist()]
