"""Live functions, classes and instances as tools whose state is private to an episode."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from reflectgym.errors import InputError
from reflectgym.tools.documents.functions import (
    check_constructor,
    function_behind,
    members_of,
    method_names,
    methods_of,
    tool_from_function,
)
from reflectgym.tools.results import finished
from reflectgym.tools.running import Scope, current_scope, setting_up
from reflectgym.tools.state.pool import Pool
from reflectgym.tools.state.snapshot import Snapshot
from reflectgym.tools.tool import Tool

_for_one_episode: ContextVar[bool] = ContextVar("for_one_episode", default=False)


def hook_tools(hook: Callable[[], Iterable[Any]], for_one_episode: bool) -> list[Tool]:
    """The tools that an environment's hook returns, as `Tool`s, functions or instances.

    What `episode_tools` makes is private already. It is not copied, so `grade` sees what the calls changed.
    """
    token = _for_one_episode.set(for_one_episode)
    try:
        return [tool for one in hook() for tool in ([one] if isinstance(one, Tool) else object_tools(one))]
    finally:
        _for_one_episode.reset(token)


def object_tools(source: object) -> list[Tool]:
    """The tools of a function, a class, an instance, a module, a `Tool`, or a list of these.

    Calls outside an episode share one state, which is a copy too.
    """
    return list(_tools(source, Scope()))


@contextmanager
def opened(kind: type) -> Iterator[Any]:
    """A new instance, which is entered and left if it is a context manager."""
    instance = kind()
    with instance if isinstance(instance, AbstractContextManager) else nullcontext():
        yield instance


def _tools(source: Any, outside: Scope) -> Iterator[Tool]:
    if isinstance(source, ModuleType):
        source = members_of(source, source.__name__)
    if isinstance(source, list | tuple):
        for member in source:
            yield from _tools(member, outside)
    elif isinstance(source, Tool):
        yield source if _for_one_episode.get() else _private_tool(source, outside)
    elif inspect.isclass(source):
        check_constructor(source)
        root = _Root(source, source.__name__, outside)
        for name, method in methods_of(source).items():
            yield Tool(tool_from_function(method).spec, root.calling(partial(_method_tool, name)))
    elif _is_function(source) and _for_one_episode.get() and not _is_module_level(source):
        yield _function_tool(source)
    elif _is_function(source):
        tool = _function_tool(source)
        yield Tool(tool.spec, _Root(source, tool.spec.name, outside).calling(_function_tool))
    elif (names := method_names(type(source))) and _for_one_episode.get():
        yield from (_method_tool(name, source) for name in names)
    elif names:
        root = _Root(source, type(source).__name__, outside)
        for name in names:
            yield Tool(_method_tool(name, source).spec, root.calling(partial(_method_tool, name)))
    else:
        raise InputError(
            f"An object of type {type(source).__name__} has no tools. "
            "Give a typed function, or a class or an instance with typed public methods."
        )


def _is_function(source: object) -> bool:
    return callable(source) and (hasattr(source, "__wrapped__") or not method_names(type(source)))


def _is_module_level(function: object) -> bool:
    return inspect.isfunction(function) and not function.__closure__


def _private_tool(tool: Tool, outside: Scope) -> Tool:
    """The same document, over a copy of the function."""
    if (function := function_behind(tool)) is not None:
        make = tool_from_function
    else:
        function, make = tool.function, partial(Tool, tool.spec)
    if getattr(function, "__globals__", {}).get("__name__", "").startswith("reflectgym."):
        return tool  # a library tool has no state, and one from `load_tools` has its own already
    return Tool(tool.spec, _Root(function, tool.spec.name, outside).calling(make))


def _function_tool(function: Callable[..., Any]) -> Tool:
    tool = tool_from_function(function, hide_bound=True)
    if tool.spec.name == "<lambda>":
        raise InputError(
            "A lambda has no name, types or docstring to show to the policy. Write the tool with def."
        )
    return tool


def _method_tool(name: str, instance: object) -> Tool:
    return tool_from_function(getattr(instance, name))


def _instance_or_itself(value: Any, scope: Scope) -> Any:
    return scope.own(id(value), partial(opened, value)) if inspect.isclass(value) else value


class _Root:
    """A function, an instance or a class, whose calls run on the episode's copy of it."""

    def __init__(self, value: Any, name: str, outside: Scope) -> None:
        self._value, self._name, self._outside = value, name, outside
        self._pool = Pool(name, self._snapshot)

    def calling(self, make: Callable[[Any], Tool]) -> Callable[..., Any]:
        """A tool's function. `make` gives the tool of a copy."""

        def call(**arguments: Any) -> Any:
            scope = current_scope() or self._outside
            # All roots have one key, so those that an episode calls share its changed state.
            with self._pool.lend(scope, Snapshot) as snapshot:
                with setting_up():
                    copy = snapshot.copy_of(self._value, self._name)
                with snapshot.watching():
                    with setting_up():
                        if inspect.isclass(copy) or call not in snapshot.tools:
                            snapshot.tools[call] = make(_instance_or_itself(copy, scope))
                    return finished(snapshot.tools[call].function(**arguments))

        return call

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.copy_of(self._value, self._name)
        return snapshot
