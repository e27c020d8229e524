"""The user's Python files and modules as tools whose state is private to an episode."""

import inspect
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper
from pathlib import Path
from types import ModuleType
from typing import Any

from reflectgym.plugins import load_attribute, load_module
from reflectgym.tools.documents.functions import (
    as_tool,
    members_of,
    split_source,
    tool_from_function,
    tools_of_module,
)
from reflectgym.tools.running import Scope, current_scope, on_release, setting_up
from reflectgym.tools.state.objects import opened
from reflectgym.tools.state.pool import Pool
from reflectgym.tools.state.shared import Watch
from reflectgym.tools.state.variables import (
    SHARED,
    Variable,
    Variables,
    Walk,
    is_users,
    names_in,
    variables_of,
)
from reflectgym.tools.tool import Tool

_numbers = itertools.count(1)
# Sources that name one module share its state within an episode. A forked process has its own.
_copies: dict[tuple[ModuleType, int], "_Copies"] = {}


def python_tools(source: str) -> list[Tool]:
    """The tools of a module, a function or a class. Calls outside an episode share one state."""
    tools, outside = tools_of_module(source), Scope()
    module_name, attribute = split_source(source)
    module = load_module(module_name)
    if attribute and inspect.isclass(kind := load_attribute(source)):
        instances = _Instances(kind, module.__name__.partition(".")[0])
        return [Tool(tool.spec, _bound(instances.call, outside, tool.spec.name)) for tool in tools]
    if not is_users(vars(module), module.__name__.partition(".")[0]):
        return tools
    copies = _copies_of(module, module_name.endswith(".py"))
    return [
        Tool(tool.spec, _bound(copies.call, outside, source, number)) for number, tool in enumerate(tools)
    ]


def _bound(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Unlike a `partial`, a function is kept as it is by a deep copy of its environment."""
    return lambda **arguments: method(*first, **arguments)


class _Instances:
    """A class keeps its state in the instance, so its module is loaded once, and watched."""

    def __init__(self, kind: type, package: str) -> None:
        self._kind, self._watch = kind, Watch()
        self._read = partial(variables_of, [kind], package=package)

    def call(self, outside: Scope, name: str, /, **arguments: Any) -> Any:
        scope = current_scope()
        with self._watch.over(scope, self._read) if scope else nullcontext():
            instance = (scope or outside).own(self._kind, partial(opened, self._kind))
            return tool_from_function(getattr(instance, name)).function(**arguments)


class _Copy:
    """One execution of a module, which knows whether a call has changed it."""

    def __init__(self, module: ModuleType, owner: "_Copies") -> None:
        self.module, self._owner = module, owner
        self._tools: dict[tuple[str, int], Tool] = {}
        self._cached: dict[int, tuple[Any, bytes | None]] = {}
        for name, value in list(vars(module).items()):
            mine = hasattr(type(value), "cache_info") and value.__module__ == module.__name__
            if mine and name not in vars(module).get(SHARED, ()):
                setattr(module, name, self._noting_results(value))
        self._imported = _imported_names(module)
        self._clean = self.digests()

    def tool(self, source: str, number: int) -> Tool:
        if (source, number) not in self._tools:
            self._tools[source, number] = as_tool(members_of(self.module, source)[number])
        return self._tools[source, number]

    def digests(self) -> dict[Any, bytes | None]:
        """Of its own variables. None stands for a value that can't be read."""
        found = self._variables(thorough=True)
        return {key: None if v.opaque else v.digest for key, v in found.items() if self._is_own(v)}

    def is_clean(self) -> bool:
        known = None not in self._clean.values() and self.digests() == self._clean
        return known and all(old and self.digest_of(value) == old for value, old in self._cached.values())

    def is_current(self, scope: Scope) -> bool:
        return True

    def discard(self) -> None:
        # The garbage collector may get here while other code is reading `sys.modules`.
        self._owner.spent.append(self.module.__name__)

    def shared_variables(self) -> Variables:
        """Those of the modules that it imports, which every copy shares."""
        found = self._variables(thorough=False)
        return {key: variable for key, variable in found.items() if not self._is_own(variable)}

    def _variables(self, thorough: bool) -> Variables:
        walk, namespace = Walk(self._owner.package, thorough), vars(self.module)
        walk.names |= names_in(self._owner.code)
        for name, (home, known_as) in self._imported.items():
            if name not in namespace.get(SHARED, ()) and known_as not in vars(home).get(SHARED, ()):
                walk.read(known_as, home.__name__, vars(home), namespace.get(name))
        for name, value in list(namespace.items()):
            # Reading its data twice would double the cost of a call.
            if name in self._imported or (not thorough and _is_large(value)):
                walk.read(name, self.module.__name__, namespace, id(value))
        walk.names |= namespace.keys()
        return walk.over([self.module])

    def _is_own(self, variable: Variable) -> bool:
        return variable.module == self.module.__name__ or variable.owner is self.module

    def digest_of(self, value: Any) -> bytes | None:
        return Walk(self._owner.package, thorough=True).digest_of(value)

    def _noting_results(self, cached: Any) -> Any:
        """A new entry in a cache changes no result. A change to what the cache handed out does."""

        def noting(*arguments: Any, **keywords: Any) -> Any:
            value = cached(*arguments, **keywords)
            if not isinstance(value, str | int | float | None) and id(value) not in self._cached:
                self._cached[id(value)] = value, self.digest_of(value)
            return value

        update_wrapper(noting, cached)
        vars(noting).update(cache_info=cached.cache_info, cache_clear=cached.cache_clear)
        return noting


class _Copies:
    """The executions of one module. One that only reads what it loaded is not loaded for each episode."""

    def __init__(self, module: ModuleType, is_file: bool) -> None:
        self.package, self._original = module.__name__.partition(".")[0], module
        file = getattr(module, "__file__", None) or ""
        self._has_source = file.endswith(".py") and module.__name__ != "__main__"
        text = Path(file).read_bytes() if self._has_source else b""
        self.code = compile(text, file, "exec", dont_inherit=True)
        self.spent: deque[str] = deque()  # the names of copies whose episodes have ended
        self._watch, self._deciding, self._forgetting = Watch(), threading.Lock(), threading.Lock()
        self._pool = Pool(module.__name__.partition("@")[0], self._load)
        self._pool.idle += [_Copy(module, self)] if is_file else []
        self._can_copy: bool | None = True if is_file else None
        self._tools: dict[str, list[Tool]] = {}  # those of the original, where it can't be copied

    def call(self, outside: Scope, source: str, number: int, /, **arguments: Any) -> Any:
        scope = current_scope()
        with setting_up(), self._deciding:
            if self._can_copy is None:
                self._can_copy = self._is_self_contained()
        if not self._can_copy:
            if source not in self._tools:
                self._tools[source] = [as_tool(member) for member in members_of(self._original, source)]
            function = self._tools[source][number].function
            read = partial(variables_of, [function], package=self.package)
            with self._watch.over(scope, read) if scope else nullcontext():
                return function(**arguments)
        with (
            self._pool.lend(scope or outside, self) as copy,
            self._watch.over(scope, copy.shared_variables) if scope else nullcontext(),
        ):
            with setting_up():
                function = copy.tool(source, number).function
            return function(**arguments)

    def _load(self) -> _Copy:
        with self._forgetting:
            while self.spent:
                if (name := self.spent.pop()) != self._original.__name__:
                    sys.modules.pop(name, None)
        original = vars(self._original)
        module = ModuleType(f"{self._original.__name__}@{next(_numbers)}")
        vars(module).update(
            {k: original[k] for k in ("__file__", "__package__", "__path__") if k in original}
        )
        # Dataclasses and pydantic look a module up by name.
        sys.modules[module.__name__] = module
        on_release(self, self._forget_copies)
        exec(self.code, vars(module))
        vars(module).update({name: original[name] for name in original.get(SHARED, ()) if name in original})
        return _Copy(module, self)

    def _forget_copies(self) -> None:
        self._pool.idle.clear()
        for name in list(sys.modules):
            if name.rpartition("@")[0] == self._original.__name__:
                del sys.modules[name]

    def _is_self_contained(self) -> bool:
        """A module that other code imports, or has set up since, must stay the one that they know."""
        name = self._original.__name__
        if not self._has_source:
            return False
        for other in _user_modules(self.package):
            if other is not self._original and not name.startswith(f"{other.__name__}."):
                values = list(vars(other).values())
                if any(
                    v is self._original or (inspect.isfunction(v) and v.__module__ == name) for v in values
                ):
                    return False
        self._pool.idle.append(copy := self._load())
        fresh = vars(copy.module)
        return all(
            key in fresh and copy.digest_of(fresh[key]) == copy.digest_of(value)
            for key, value in vars(self._original).items()
            if not key.startswith("__") and not isinstance(value, ModuleType)
        )


def _copies_of(module: ModuleType, is_file: bool) -> _Copies:
    key = (module, os.getpid())

    def forget() -> None:
        del _copies[key]
        if is_file:  # it served as the first copy, so an episode may have changed it
            sys.modules.pop(module.__name__, None)

    if key not in _copies:
        _copies[key] = _Copies(module, is_file)
        on_release(key, forget)
    return _copies[key]


def _user_modules(package: str) -> list[ModuleType]:
    """Those that can be imported, which leaves out files and copies."""
    modules = (module for name, module in sys.modules.copy().items() if "@" not in name)
    return [module for module in modules if type(module) is ModuleType and is_users(vars(module), package)]


def _imported_names(module: ModuleType) -> dict[str, tuple[ModuleType, str]]:
    """Where each `from other import value` came from. All copies hold that one object."""
    homes = {
        id(value): (other, name)
        for other in _user_modules(module.__name__.partition(".")[0].partition("@")[0])
        if other.__name__ != module.__name__.partition("@")[0]
        for name, value in list(vars(other).items())
        if not name.startswith("__") and not isinstance(value, str | int | float | None | ModuleType)
    }
    return {name: homes[id(value)] for name, value in vars(module).items() if id(value) in homes}


def _is_large(value: Any) -> bool:
    return hasattr(value, "shape") or (isinstance(value, dict | list | set | tuple) and len(value) > 1000)
