"""Tools that can run, named by one string: a library tool, an MCP server, or the user's Python."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path

from reflectgym.errors import InputError, did_you_mean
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


def load_tools(source: str, *, mcp_seconds: float = 30.0) -> list[Tool]:
    source = source.strip()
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
        tools = python_tools(source)
    except InputError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == kind:
            raise InputError(f"There is no tool or module named {kind}. {_FORMS}{hint}") from None
        raise
    names = [tool.spec.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{source} has two tools named {repeated[0]}. Rename one.")
    return tools


def _library_tool(kind: str, argument: str) -> Tool:
    parameters = inspect.signature(LIBRARY[kind]).parameters.values()
    wanted = [p.name.upper() for p in parameters if p.kind is not p.KEYWORD_ONLY]
    if bool(wanted) != bool(argument):
        raise InputError(f"Write this tool as {':'.join([kind, *wanted])}.")
    return LIBRARY[kind](argument) if argument else LIBRARY[kind]()
