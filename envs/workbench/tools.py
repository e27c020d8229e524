"""WorkBench's 27 tools, bound to one episode's office."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from reflectgym.envs.workbench import analytics, boards, mail
from reflectgym.envs.workbench.office import Office
from reflectgym.episode import ToolSpec
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (mail, analytics, boards)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
}
# A write returns its effect beside its text.
LOOK_UPS = frozenset(name for name, f in FUNCTIONS.items() if f.__annotations__["return"] is str)


@cache
def spec_of(name: str) -> ToolSpec:
    """A tool's document, without its first parameter, the office."""
    spec = tool_from_function(partial(FUNCTIONS[name], None)).spec
    return ToolSpec(spec.name, spec.description, spec.parameters)


def office_tools(office: Office) -> list[Tool]:
    """All the tools, working on this office."""
    return [Tool(spec_of(name), partial(function, office)) for name, function in FUNCTIONS.items()]
