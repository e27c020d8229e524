"""What an unfinished run keeps so that it can go on. A run that finishes deletes it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import read_json_values, write_atomically


@dataclass(frozen=True)
class ResumeFolder:
    """The `resume/` folder of a run."""

    folder: Path

    def path(self, name: str) -> Path:
        """The path of a file in the folder, which is created if need be."""
        self.folder.mkdir(exist_ok=True)
        return self.folder / name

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
