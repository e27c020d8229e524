"""Finding the tools in a parsed document, whichever format it has."""

from collections.abc import Iterator
from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.tools.documents import declarations, openapi, seal_tools, toolbench
from reflectgym.tools.documents.names import with_distinct_names

FORMATS = (
    "The formats are typed Python functions, OpenAI (chat, responses and legacy functions), "
    "MCP tools/list, OpenAPI 3.0 and 3.1, ToolBench, BFCL and Seal-Tools."
)
_READERS = (openapi, seal_tools, toolbench, declarations)
# Where requests, JSON-RPC replies, server lists and BFCL tasks keep their tools.
_WRAPPERS = ("tools", "functions", "function", "result", "servers")


class NoToolsError(InputError):
    """Nothing in a document is a tool, as opposed to a tool in it being faulty."""


def parse_tools(value: Any) -> list[ToolSpec]:
    """The tools of a parsed document, or of a list of them. `value` is left unchanged."""
    return with_distinct_names(tools_in(value))


def tools_in(value: Any) -> list[ToolSpec]:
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


def _reader_of(item: Any) -> Any:
    return next((reader for reader in _READERS if isinstance(item, dict) and reader.recognises(item)), None)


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


def _read(reader: Any, item: dict[str, Any]) -> list[ToolSpec]:
    name = item.get("name") or item.get("api_name")
    where = f"Tool {name}: " if name else ""
    try:
        specs: list[ToolSpec] = reader.read(item)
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
