"""Decoding JSON a piece at a time, so that a row past the limit is refused before it fills the memory."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from reflectgym.errors import InputError
from reflectgym.limits import too_large

CHUNK_CHARS = 1 << 20
_LONGEST_TOKEN = 16  # but for strings and numbers; within this of the buffer's end, a token may be cut
_NOT_SPACE = re.compile(r"[^ \t\n\r]")


class JsonStream:
    """The values of a text file, none of which may take more than `most_chars` of it."""

    def __init__(self, file: TextIO, name: str, most_chars: int, parse_float: Callable[[str], Any]) -> None:
        self._file, self._name, self._most_chars = file, name, most_chars
        self._decoder = json.JSONDecoder(parse_float=parse_float)
        self._buffer, self._position, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is not white space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def items(self) -> Iterator[Any]:
        """The items of the array that starts here."""
        self._take("[")
        if self.peek() != "]":
            yield self.value()
            while self.peek() != "]":
                self._take(",")
                yield self.value()
        self._take("]")

    def value(self) -> Any:
        """The whole value that starts here."""
        self.peek()
        while True:
            near_end = len(self._buffer) - _LONGEST_TOKEN
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos > near_end or error.msg.startswith("Unterminated string")
                if cut and self._read_more():
                    continue
                raise self._invalid(error.msg, error.pos) from error
            except ValueError as error:  # such as an integer of thousands of digits
                raise self._invalid(str(error), self._position) from error
            except RecursionError:
                raise InputError(f"{self._name} nests too deeply to be read as JSON.") from None
            if end <= near_end or isinstance(value, dict | list) or not self._read_more():
                self._position = end
                return value

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {mark!r}", self._position)
        self._position += 1

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        if held > self._most_chars:
            raise too_large(f"The row at line {self._line(self._position)} of {self._name}", self._most_chars)
        # Doubling keeps the time linear, though a long value is decoded again after each read.
        if more := self._file.read(min(max(CHUNK_CHARS, held), self._most_chars + 1 - held)):
            self._lines_before = self._line(self._position) - 1
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _line(self, position: int) -> int:
        return self._lines_before + self._buffer.count("\n", 0, position) + 1

    def _invalid(self, cause: str, position: int) -> InputError:
        if self._buffer.startswith("```", position):
            cause = "Remove the Markdown code fence"
        elif self._buffer.startswith(("//", "/*", "#"), position):
            cause = "Remove the comment"
        elif self._buffer.startswith(("]", "}"), position):
            cause += ". Look for a comma after the last item"
        return InputError(f"{self._name} is not valid JSON at line {self._line(position)}: {cause}.")
