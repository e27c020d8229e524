"""How far an iterator or an open file has been read, which pickle can't tell."""

import gc
import io
import itertools
import sqlite3
import sys
from collections.abc import Iterator
from types import AsyncGeneratorType, CellType, CodeType, FrameType, GeneratorType
from typing import Any

_readings = itertools.count()
# Those of `re.finditer` and `os.scandir`, which show nothing of their position.
_SEALED = ("SRE_Scanner", "ScandirIterator")


def _always_changed() -> int:
    """Stands for state that can't be shown to be as it was. It is new at each reading."""
    return next(_readings)


def has_position(value: object) -> bool:
    """Whether reading from this moves it on. A database's cursor starts anew with each query."""
    is_iterator = isinstance(value, Iterator | AsyncGeneratorType) or type(value).__name__ in _SEALED
    return is_iterator and not isinstance(value, sqlite3.Cursor)


def position_of(value: Any) -> Any:
    """A value that changes when an iterator that can't be pickled moves on."""
    if type(value).__name__ in _SEALED:
        return _always_changed()
    if isinstance(value, io.IOBase):
        return _file_position(value)
    frame = getattr(value, "gi_frame" if isinstance(value, GeneratorType) else "ag_frame", None)
    # Unlike a generator's locals, these include the iterators of its loops.
    held = [part for part in gc.get_referents(value) if not isinstance(part, FrameType | CodeType)]
    return frame and frame.f_lasti, [_unboxed(part) for part in held]


def _unboxed(part: object) -> object:
    return gc.get_referents(part) if isinstance(part, CellType) else part


def _file_position(file: io.IOBase) -> int | None:
    """None for a file that gives a tool nothing to read, such as a log."""
    if file.closed or not file.readable() or file in (sys.stdin, sys.stdout, sys.stderr):
        return None
    try:
        return file.tell()
    except OSError:  # a pipe, or a text file that is being read with `next`
        return _always_changed()
