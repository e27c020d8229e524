"""BFCL's official wheel: fetching it, checking its hash, and loading its backends without installing it."""

import builtins
import hashlib
import io
import json
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.cache import cached
from reflectgym.io.hub import Unreachable
from reflectgym.masking import mask_message
from reflectgym.progress import note

REQUIREMENT = "bfcl-eval==2026.3.23"
FILE = "bfcl_eval-2026.3.23-py3-none-any.whl"
SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
BACKENDS = "bfcl_eval.eval_checker.multi_turn_eval.func_source_code"
PIP_SECONDS = 120
# The backends are given a model's text, so they get no way to run it or to reach a file.
_WITHHELD = ("eval", "exec", "compile", "open")


@dataclass(frozen=True, repr=False)
class Wheel:
    """The bytes that passed the check. Nothing is read from the file again, so it can't be swapped."""

    content: bytes
    sha256: str

    def read(self, name: str) -> bytes:
        """One of its files."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return archive.read(name)

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The rows of a data file. They are JSON Lines, despite their names."""
        lines = self.read(f"bfcl_eval/data/{name}.json").splitlines()
        return [json.loads(line) for line in lines if line.strip()]

    def backend(self, module: str, name: str) -> type:
        """A backend's class."""
        kind: type = getattr(_module(self, f"{BACKENDS}.{module}"), name)
        return kind


def open_wheel(path: Path) -> Wheel:
    """Read the wheel, or the one in a folder. Any other file is refused."""
    file = path / FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{path} has no {FILE}. {_how_to_fetch()}")
    content = file.read_bytes()
    if (digest := hashlib.sha256(content).hexdigest()) != SHA256:
        raise InputError(
            f"{file} is not BFCL's official wheel, so its code is not run: "
            f"its SHA-256 is {digest}. {_how_to_fetch()}"
        )
    return Wheel(content, digest)


def download_wheel() -> Path:
    """A cached folder that holds the wheel. pip fetches it, so the user's own index and proxy apply."""
    return cached("downloads", f"bfcl-eval-{SHA256[:16]}", _fetch, lambda folder: folder)


def _fetch(folder: Path) -> None:
    note(f"Downloading {FILE} with pip. It is not installed.")
    with tempfile.TemporaryDirectory() as scratch:
        (pinned := Path(scratch, "pinned.txt")).write_text(f"{REQUIREMENT} --hash=sha256:{SHA256}\n")
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        command += ["--require-hashes", "--requirement", str(pinned), "--dest", str(folder.resolve())]
        command += ["--no-input", "--disable-pip-version-check", "--retries=1"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=PIP_SECONDS)
        except subprocess.TimeoutExpired:
            said = f"pip took over {PIP_SECONDS} seconds"
        else:
            if not done.returncode and (folder / FILE).is_file():
                return
            lines = done.stderr.strip().splitlines() or ["pip gave no such file"]
            said = next((line for line in lines if line.startswith("ERROR")), lines[-1])
    raise Unreachable(f"Can't download {FILE} ({mask_message(said)[:200]}). {_how_to_fetch()}")


def _how_to_fetch() -> str:
    return (
        f"On a machine with access, `pip download --no-deps {REQUIREMENT}` fetches that file, "
        f"whose SHA-256 is {SHA256}. Put it in a folder."
    )


@cache
def _module(wheel: Wheel, name: str) -> ModuleType:
    """It stays out of `sys.modules`, so an installed `bfcl_eval` neither replaces it nor is replaced."""

    def importing(wanted: str, *arguments: Any, **options: Any) -> Any:
        if wanted.startswith(f"{BACKENDS}."):
            return _module(wheel, wanted)
        return builtins.__import__(wanted, *arguments, **options)

    module, path = ModuleType(name), f"{name.replace('.', '/')}.py"
    allowed = {key: value for key, value in vars(builtins).items() if key not in _WITHHELD}
    vars(module)["__builtins__"] = {**allowed, "__import__": importing}
    exec(compile(wheel.read(path), f"{FILE}/{path}", "exec", dont_inherit=True), vars(module))
    return module
