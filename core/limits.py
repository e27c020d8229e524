"""Limits on what users bring. Each is far above real use."""

from typing import Any

from reflectgym.errors import InputError

MAX_ROW_CHARS = 50_000_000  # a row may hold a picture
MAX_FILE_CHARS = 200_000_000  # of a file that is not read row by row, unpacked
MAX_DOCUMENT_CHARS = 5_000_000  # of one tool
MAX_DEPTH = 100


def too_large(what: str, most_chars: int) -> InputError:
    """The error for input past a limit on its size."""
    return InputError(f"{what} is over {most_chars:,} characters, which is the limit. Shorten it.")


def check_size(value: Any, most_chars: int, what: str) -> None:
    """A JSON-like value is as large as its text and bytes, and one more for each other item."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes):
                size += len(item)
                continue
            size += 1
            if isinstance(item, list | tuple | dict):
                below += item
            if isinstance(item, dict):
                below += item.values()
        if size > most_chars:
            raise too_large(what, most_chars)
        if not (level := below):
            return
    raise InputError(f"{what} nests more than {MAX_DEPTH} deep, which is the limit. Flatten it.")
