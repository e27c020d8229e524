"""What an unfinished run keeps so that it can go on. A run that finishes deletes it."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import read_json_values, write_atomically

LISTING = ".saved"  # the names of the files that the run has saved


@dataclass(frozen=True)
class ResumeFolder:
    """The `resume/` folder of a run."""

    folder: Path

    def path(self, name: str) -> Path:
        """The path of a file in the folder, which is created if need be."""
        self.folder.mkdir(exist_ok=True)
        with (self.folder / LISTING).open("a", encoding="utf-8") as listing:
            listing.write(f"\n{name}")
        return self.folder / name

    def clear(self) -> None:
        """Delete what the run saved here. Anything that the user has put beside it stays."""
        if (listing := self.folder / LISTING).exists():
            names = set(listing.read_text(encoding="utf-8").splitlines())
            for path in self.folder.iterdir():
                if path.name in names or path.name.removeprefix(".").removesuffix(".partial") in names:
                    path.unlink()
            listing.unlink()
        with suppress(OSError):  # it is gone already, or is not empty
            self.folder.rmdir()

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` returns, as JSON. A resumed run gets what it returned the first time."""
        path = self.path(f"{name}.json")
        if not path.exists():
            write_atomically(path, json.dumps(make()))
        return read_json_values(path)[0]

    def pin(self, name: str, inputs: Iterable[Any]) -> None:
        """Refuse to go on with work whose inputs are no longer the same."""
        key = fingerprint(inputs)
        if self.once(f"{name}.inputs", lambda: key) != key:
            raise InputError(
                f"The data or tools have changed since {self.folder.parent} was started. Choose another out=."
            )
