"""Where each of millions of texts stands, as sorted hashes on disk. A dictionary takes seconds to read."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from reflectgym.io.cache import stable_number


class TextTable:
    """Finds the rows that hold a text, without reading the whole file."""

    def __init__(self, path: Path) -> None:
        self._hashes, self._rows = np.load(path, mmap_mode="r")

    @staticmethod
    def write(path: Path, texts: Iterable[str]) -> None:
        """Save the table of these texts."""
        hashes = np.fromiter(map(stable_number, texts), np.uint64)
        rows = hashes.argsort(kind="stable").astype(np.uint64)
        np.save(path, np.stack([hashes[rows], rows]))

    def __len__(self) -> int:
        return len(self._rows)

    def rows_of(self, text: str) -> list[int]:
        """The rows that hold this text, in order."""
        wanted = np.uint64(stable_number(text))
        start, end = self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")
        return self._rows[start:end].tolist()
