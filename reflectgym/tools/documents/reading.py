"""Reading tool documents from a file, a folder or a Python module."""

from pathlib import Path

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.io.files import read_json_values, suffix_of
from reflectgym.io.yaml_files import read_yaml_values
from reflectgym.progress import warn
from reflectgym.tools.documents.functions import tools_of_module
from reflectgym.tools.documents.names import with_distinct_names
from reflectgym.tools.documents.parsing import FORMATS, NoToolsError, tools_in

YAML_SUFFIXES = (".yaml", ".yml")
DOCUMENT_SUFFIXES = (".json", ".jsonl", ".ndjson", *YAML_SUFFIXES)


def read_tools(source: str | Path, *more: str | Path) -> list[ToolSpec]:
    """The tools of files, folders or Python modules, each under a name of its own."""
    return with_distinct_names(spec for one in (source, *more) for spec in _read_source(str(one)))


def names_python(source: str) -> bool:
    """Whether this is `file.py` or `package.module`, with or without `:function`."""
    module, _, function = source.rpartition(":")
    module = module if module and function.isidentifier() else source
    path = Path(module).expanduser()
    dotted = all(part.isidentifier() for part in module.split("."))
    return module.endswith(".py") or (
        dotted and not path.is_file() and suffix_of(path) not in DOCUMENT_SUFFIXES
    )


def _read_source(source: str) -> list[ToolSpec]:
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_folder(path)
    if names_python(source):
        return [tool.spec for tool in tools_of_module(source)]
    return _read_file(path)


def _read_file(path: Path) -> list[ToolSpec]:
    try:
        values = read_yaml_values(path) if suffix_of(path) in YAML_SUFFIXES else read_json_values(path)
    except InputError as error:
        raise InputError(f"{error} {FORMATS}" if path.exists() else str(error)) from error
    try:
        specs = tools_in(values)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    if not specs:
        raise NoToolsError(f"{path} has no tools. {FORMATS}")
    return specs


def _read_folder(folder: Path) -> list[ToolSpec]:
    specs, skipped = [], []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and suffix_of(path) in DOCUMENT_SUFFIXES and not hidden:
            try:
                specs += _read_file(path)
            except NoToolsError:
                skipped.append(str(name))  # data sets keep their queries beside their tools
    if not specs:
        raise InputError(f"{folder} has no JSON or YAML tool documents. {FORMATS} Name a Python file itself.")
    if skipped:
        warn(f"These files in {folder} hold no tools, and were left out: {', '.join(skipped)}.")
    return specs
