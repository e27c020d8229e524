"""Rows and models that are given as Python objects. They become files, and the run keeps a copy."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from reflectgym.actions import Call
from reflectgym.errors import InputError
from reflectgym.io.cache import cache_root, cached, fingerprint
from reflectgym.io.files import file_digest
from reflectgym.io.hub import without_bars
from reflectgym.storage.run_folder import RunFolder, flattened

KIND = "given"
_STAGED = re.compile(rf".*/{KIND}/([0-9a-f]{{16}})/([^/]+)")


def stage_rows(key: str, rows: Any) -> str:
    """The path of rows, or of a mapping from each split's name to its rows.

    Rows are dictionaries, a pandas `DataFrame`, or a Hugging Face `Dataset`. A corpus may be plain texts.
    """

    def write(folder: Path) -> Path:
        if not isinstance(rows, Mapping):
            return _write_rows(key, rows, folder / "rows.jsonl")
        (folder / "splits").mkdir()
        for split, part in rows.items():
            if not re.fullmatch(r"\w+", str(split)):
                raise InputError(f"{key} has the key {split!r}. Give rows, or a dictionary of splits.")
            _write_rows(f"{key}[{split!r}]", part, folder / "splits" / f"{split}.jsonl")
        return folder / "splits"

    return _staged(write)


def stage_document(document: Mapping[str, Any]) -> str:
    """The path of a mapping that stands for a YAML file."""

    def write(folder: Path) -> Path:
        (folder / "document.yaml").write_text(json.dumps(document, default=_plain))
        return folder / "document.yaml"

    return _staged(write)


@without_bars()
def stage_model(key: str, given: Any) -> str:
    """The folder of a transformers model, or of a pair of a model and its tokenizer. Neither is changed."""
    model, *rest = given if isinstance(given, tuple | list) and given else (given,)
    if not hasattr(model, "save_pretrained"):
        raise InputError(f"{key} must be a name, a folder, or a pair of a model and its tokenizer.")
    if hasattr(model, "peft_config"):
        raise InputError(f"{key} has an adapter. Merge it first, with merge_and_unload().")
    source = str(getattr(model, "name_or_path", "") or "")

    def write(folder: Path) -> Path:
        # Its name decides its budget, as a folder's does.
        target = folder / (Path(source).name or "model")
        model.save_pretrained(str(target))
        if rest:
            rest[0].save_pretrained(str(target))
        elif not (target / "tokenizer_config.json").exists():
            raise InputError(f"{key} needs its tokenizer. Give both, as {key}=(model, tokenizer).")
        return target

    return _staged(write)


def keep_staged(settings: Mapping[str, Any], run: RunFolder) -> None:
    """Copy into the run what its settings name in the cache, which may be cleared."""
    for _, value in flattened(settings):
        if (copy := _copy_in(run, value)) and not copy.exists() and Path(value).is_relative_to(cache_root()):
            draft = copy.parent.with_suffix(".partial")
            shutil.copytree(Path(value).parent, draft, dirs_exist_ok=True)
            draft.rename(copy.parent)


def from_run(settings: Any, run: RunFolder) -> Any:
    """A run's settings, with the paths of its own copies wherever the cache no longer has them."""
    if isinstance(settings, Mapping):
        return {name: from_run(value, run) for name, value in settings.items()}
    copy = _copy_in(run, settings)
    return str(copy.resolve()) if copy and copy.exists() and not Path(settings).exists() else settings


def _copy_in(run: RunFolder, value: Any) -> Path | None:
    found = _STAGED.fullmatch(value) if isinstance(value, str) else None
    return found and run.path / KIND / found[1] / found[2]


def _staged(write: Callable[[Path], Path]) -> str:
    """The same content has the same path, so that a run can be resumed and compared."""
    with tempfile.TemporaryDirectory(prefix="reflectgym-") as scratch:
        path = write(Path(scratch))
        inside = [file for file in sorted(Path(scratch).rglob("*")) if file.is_file()]
        key = fingerprint([str(file.relative_to(scratch)), file_digest(file)] for file in inside)
        return cached(KIND, key, lambda to: shutil.move(path, to), lambda to: str(to.absolute() / path.name))


def _write_rows(key: str, rows: Any, path: Path) -> Path:
    if hasattr(rows, "iloc"):  # a DataFrame, whose missing values become None
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"{key} must be a path, or rows such as [{{'question': …, 'answer': …}}].")
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            row = {"text": row} if isinstance(row, str) and "corpus" in key else row
            if not isinstance(row, Mapping):
                raise InputError(f"Row {number} of {key} is {row!r:.60}, and not a dictionary of fields.")
            try:
                file.write(json.dumps(dict(row), default=_plain) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(f"Row {number} of {key} can't be saved with the run: {error}") from error
    if not path.stat().st_size:
        raise InputError(f"{key} has no rows.")
    return path


def _plain(value: Any) -> Any:
    if isinstance(value, Call):
        return {"name": value.name, "arguments": value.arguments}
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)
