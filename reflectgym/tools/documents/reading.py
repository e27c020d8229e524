"""Finding the tools in a parsed document, a file, a folder or a Python module, whichever format it has."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.io.files import read_json_values, suffix_of
from reflectgym.io.yaml_files import read_yaml_values
from reflectgym.progress import warn
from reflectgym.tools.documents.formats import (
    is_declaration,
    is_seal_tool,
    is_toolbench,
    read_declaration,
    read_seal_tool,
    read_toolbench,
)
from reflectgym.tools.documents.functions import tools_of_module
from reflectgym.tools.documents.names import with_distinct_names
from reflectgym.tools.documents.openapi import is_openapi, read_openapi

Reader = Callable[[dict[str, Any]], list[ToolSpec]]

YAML_SUFFIXES = (".yaml", ".yml")
DOCUMENT_SUFFIXES = (".json", ".jsonl", ".ndjson", *YAML_SUFFIXES)
FORMATS = (
    "The formats are typed Python functions, OpenAI (chat, responses and legacy functions), "
    "MCP tools/list, OpenAPI 3.0 and 3.1, ToolBench, BFCL and Seal-Tools."
)
_READERS = (
    (is_openapi, read_openapi),
    (is_seal_tool, read_seal_tool),
    (is_toolbench, read_toolbench),
    (is_declaration, read_declaration),
)
# Where requests, JSON-RPC replies, server lists and BFCL tasks keep their tools.
_WRAPPERS = ("tools", "functions", "function", "result", "servers")


class NoToolsError(InputError):
    """Nothing in a document is a tool, as opposed to a tool in it being faulty."""


def parse_tools(value: Any) -> list[ToolSpec]:
    """Read the tools of a document that is already parsed.

    Args:
        value: A document in any of the formats, or a list of them. It is left unchanged.

    Returns:
        The tool documents. Identical ones are merged, and others that share a name are numbered.

    Raises:
        InputError: Something in it is not a tool, or a tool is faulty.
    """
    return with_distinct_names(_tools_in(value))


def _tools_in(value: Any) -> list[ToolSpec]:
    specs: list[ToolSpec] = []
    strays = []
    try:
        for item in _items(value):
            if reader := _reader_of(item):
                specs += _read(reader, item)
            else:
                strays.append(item)
    except RecursionError:
        raise InputError("The document nests too deeply, or contains itself. Use $ref to recur.") from None
    if strays:
        error = InputError if specs else NoToolsError
        raise error(f"{_sketch(strays[0])} is not a tool document. {FORMATS}")
    return specs


def _reader_of(item: Any) -> Reader | None:
    return next((read for recognises, read in _READERS if isinstance(item, dict) and recognises(item)), None)


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _items(item)
        return
    wrappers = []
    if isinstance(value, dict) and not _reader_of(value):
        wrappers = [key for key in _WRAPPERS if isinstance(value.get(key), list | dict)]
    for key in wrappers:
        yield from _items(value[key])
    if not wrappers:
        yield value


def _read(reader: Reader, item: dict[str, Any]) -> list[ToolSpec]:
    name = item.get("name") or item.get("api_name")
    where = f"Tool {name}: " if name else ""
    try:
        specs = reader(item)
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    except KeyError as error:
        raise InputError(f"{where}An entry lacks the field {error}. Add it.") from error
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{where}A field has the wrong type ({error}). Check it against its format."
        ) from error
    for spec in specs:
        if not isinstance(spec.name, str) or not spec.name.strip():
            raise InputError(f"A tool has the name {spec.name!r}. Give it one that is text.")
        if spec.call_limit is not None and (type(spec.call_limit) is not int or spec.call_limit < 1):
            raise InputError(f"Tool {spec.name}: the call limit must be a whole number, 1 or more.")
    return specs


def _sketch(item: Any) -> str:
    if isinstance(item, dict):
        return f"An object with the fields [{', '.join(map(str, item))[:100]}]"
    return f"The value {str(item)[:60]!r}"


def read_tools(source: str | Path, *more: str | Path) -> list[ToolSpec]:
    """Read tool documents. To get tools that can run, use `load_tools`.

    Args:
        source: A JSON or YAML file, a folder of them, or a Python file or module.
        *more: Further sources.

    Returns:
        The tool documents. Identical ones are merged, and others that share a name are numbered.

    Raises:
        InputError: A source can't be read, holds no tools, or holds a faulty one.
    """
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
        specs = _tools_in(values)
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
