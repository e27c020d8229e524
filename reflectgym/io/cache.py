"""Fingerprints, and a cache of folders that are found again by them."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from platformdirs import user_cache_path

from reflectgym.io.files import file_digest
from reflectgym.progress import warn

T = TypeVar("T")
CONTENTS = ".contents"
SETTLED_SECONDS = 3  # some file systems keep dates to 2 seconds, within which a second change would not show


def fingerprint(items: Iterable[Any]) -> str:
    """A short digest of JSON-like items, the same in every process."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, sort_keys=True, default=str).encode() + b"\n")
    return digest.hexdigest()[:16]


def stable_number(*key: object) -> int:
    """A 64-bit number that depends on the key alone. Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest())


def cache_root() -> Path:
    """The folder that `REFLECTGYM_CACHE` names, or else the user's cache folder."""
    return Path(os.environ.get("REFLECTGYM_CACHE") or user_cache_path("reflectgym"))


def cached(kind: str, key: str, write: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """Read a cache folder, first writing it if it is missing or damaged. Safe across processes."""
    folder = cache_root() / kind / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            try:
                _check(folder)
            except (OSError, ValueError, TypeError, AttributeError) as error:
                warn(f"The cache {folder} is damaged ({error}). Building it again.")
                shutil.rmtree(folder)
            else:
                return read(folder)
        draft = folder.with_name(f"{key}.partial")
        shutil.rmtree(draft, ignore_errors=True)  # of a process that was killed
        try:
            draft.mkdir()
            write(draft)
            files = [path for path in draft.rglob("*") if path.is_file()]
            contents = {str(path.relative_to(draft)): [_stamp(path), file_digest(path)] for path in files}
            (draft / CONTENTS).write_text(json.dumps(contents))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return read(folder)


def remembered_digest(path: Path) -> str:
    """`file_digest`, read through only once while the file stays untouched."""
    status = path.stat()
    if time.time() - max(status.st_ctime, status.st_mtime) < SETTLED_SECONDS:
        return file_digest(path)
    # The inode's own date shows even a copy that keeps the size and the date of the file it replaces.
    key = fingerprint([path.resolve(), status.st_ino, status.st_ctime_ns, _stamp(path)])
    return cached(
        "digest",
        key,
        lambda folder: (folder / "digest").write_text(file_digest(path)),
        lambda folder: (folder / "digest").read_text(),
    )


def _check(folder: Path) -> None:
    """Only a file whose size or date has changed is read through, so a large index still opens at once."""
    for name, (stamp, digest) in json.loads((folder / CONTENTS).read_text()).items():
        if _stamp(folder / name) != stamp and file_digest(folder / name) != digest:
            raise ValueError(f"{name} has changed")


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]
