"""Tools that can run, from a library tool's name, an MCP server, a Python file or a live object."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from reflectgym.errors import InputError, did_you_mean
from reflectgym.plugins import provided
from reflectgym.tools.documents.reading import names_python
from reflectgym.tools.images import image_to_text_tool
from reflectgym.tools.library.calculator import calculator_tool
from reflectgym.tools.library.graph import graph_tool
from reflectgym.tools.library.sandbox import python_tool
from reflectgym.tools.library.sql import sql_tool
from reflectgym.tools.library.table import table_tool
from reflectgym.tools.library.web_search import web_search_tool
from reflectgym.tools.mcp.servers import mcp_tools
from reflectgym.tools.state.modules import python_tools
from reflectgym.tools.state.objects import object_tools
from reflectgym.tools.tool import Tool

# A maker's positional parameter, if it has one, is what follows the colon.
LIBRARY: Mapping[str, Callable[..., Tool]] = {
    "calculator": calculator_tool,
    "python": python_tool,
    "sql": sql_tool,
    "graph": graph_tool,
    "table": table_tool,
    "web_search": web_search_tool,
    "image_to_text": image_to_text_tool,
}
_FORMS = f"Name a .py file, a module, mcp:COMMAND, mcp:URL, or one of: {', '.join(LIBRARY)}."


def load_tools(source: object, *, mcp_seconds: float = 30.0) -> list[Tool]:
    """Load tools that can run, so that each episode has their state to itself.

    A class gives each episode a new instance, and an instance gives it a deep copy. A function gives it
    a copy of the globals and the closure that it uses. Tools that share an object share its copy.
    State that can't be copied is watched, and a call that changes it raises `InputError`.

    Args:
        source: A library tool such as `calculator` or `sql:DATABASE`; `mcp:COMMAND` or `mcp:URL`;
            `file.py` or `package.module`, with or without `:name`; or a function, a class, an instance,
            a module or a `Tool`. The tools of a class or an instance are its public methods.
        mcp_seconds: How long a call of an MCP server may take.

    Returns:
        The tools, in the order in which the source defines them.

    Raises:
        InputError: The source has no tools, or one of them can't be described.
        ServiceError: An MCP server did not start or answer.
    """
    if not isinstance(source, str | os.PathLike):
        tools, label = object_tools(source), getattr(source, "__name__", type(source).__name__)
    elif (live := provided(label := os.fspath(source).strip())) is not None:
        tools = object_tools(live)
    else:
        tools = _named_tools(label, mcp_seconds)
    names = [tool.spec.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{label} has two tools named {repeated[0]}. Rename one.")
    return tools


def _named_tools(source: str, mcp_seconds: float) -> list[Tool]:
    kind, _, argument = source.partition(":")
    if kind == "mcp":
        return mcp_tools(argument.strip(), seconds=mcp_seconds)
    if kind in LIBRARY:
        return [_library_tool(kind, argument.strip())]
    hint = did_you_mean(kind, [*LIBRARY, "mcp"])
    if not names_python(source):
        cause = "has no code to run" if Path(source).exists() else "is not a source of tools"
        raise InputError(f"{source} {cause}. {_FORMS}{hint}")
    try:
        return python_tools(source)
    except InputError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == kind:
            raise InputError(f"There is no tool or module named {kind}. {_FORMS}{hint}") from None
        raise


def _library_tool(kind: str, argument: str) -> Tool:
    parameters = inspect.signature(LIBRARY[kind]).parameters.values()
    wanted = [p.name.upper() for p in parameters if p.kind is not p.KEYWORD_ONLY]
    if bool(wanted) != bool(argument):
        raise InputError(f"Write this tool as {':'.join([kind, *wanted])}.")
    return LIBRARY[kind](argument) if argument else LIBRARY[kind]()
