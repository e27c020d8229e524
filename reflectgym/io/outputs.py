"""Writing a command's files into a folder that may be the user's. Only what we wrote is ever replaced."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.io.files import file_digest, replacing, write_atomically

RECORD = ".reflectgym-outputs.json"  # the digests of what we wrote in a folder, by each file's name

Recogniser = Callable[[Path], bool]


def check_outputs(folder: Path, names: Iterable[str], recognises: Recogniser) -> None:
    """Refuse if one of these names is taken by a file that we didn't write, or that was edited since.

    `recognises` tells our files by their content where the folder has no record of them.
    """
    record = _record(folder)
    for path in (folder / name for name in names):
        if (path.exists() or path.is_symlink()) and not _is_ours(path, record, recognises):
            cause = "has been changed since it was written" if path.name in record else "is not reflectgym's"
            raise InputError(f"{path} {cause}, and is never overwritten. Move it, or choose another out=.")


def write_outputs(folder: Path, files: Mapping[str, str | bytes | None], recognises: Recogniser) -> None:
    """Write all the files, or refuse before any is touched. None removes our earlier file of that name."""
    contents = {
        name: content.encode(errors="backslashreplace") if isinstance(content, str) else content
        for name, content in files.items()
        if content is not None
    }
    check_outputs(folder, contents, recognises)
    record = _record(folder)
    earlier = {name for name in files if _is_ours(folder / name, record, recognises)}
    # Until every file is in place, both its earlier and its new content count as ours.
    both = {name: [file_digest(folder / name)] for name in earlier}
    new = {name: [hashlib.sha256(content).hexdigest()] for name, content in contents.items()}
    both |= {name: both.get(name, []) + digests for name, digests in new.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / RECORD, json.dumps(record | both))
        for name, content in contents.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
        for name in earlier - contents.keys():
            (folder / name).unlink()
        write_atomically(folder / RECORD, json.dumps(record | new))
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}. Choose another out=.") from error


def opens_with(path: Path, start: str) -> bool:
    """Whether this is a file whose text begins so."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start.encode())) == start.encode()


def _is_ours(path: Path, record: Mapping[str, list[str]], recognises: Recogniser) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    return file_digest(path) in record[path.name] if path.name in record else recognises(path)


def _record(folder: Path) -> dict[str, list[str]]:
    path = folder / RECORD
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Delete it, or choose another out=.") from error
