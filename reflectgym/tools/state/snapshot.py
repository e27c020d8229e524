"""A deep copy of live functions and objects, with the globals and closures that the functions use.

A notebook's code can't be run again, so its state is copied instead. Classes and modules are not copied.
What their code reaches stays shared, and a call that changes it stops the run.
"""

import sqlite3
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from reflectgym.errors import InputError
from reflectgym.tools.running import Scope, setting_up
from reflectgym.tools.state.iterators import has_position
from reflectgym.tools.state.variables import (
    SHARED,
    Walk,
    defaults_of,
    globals_used,
    home_of,
    is_code,
    is_library_function,
    is_users,
    names_in,
    package_of,
)
from reflectgym.tools.tool import Tool

_REMEDY = f"If it can't change a result, as a cache can't, set {SHARED} = [\"NAME\"] beside the tools."


@dataclass
class _Slot:
    """One variable, in the user's code and in the copy."""

    key: Hashable  # as `Walk` knows the user's variable
    name: str
    original: Callable[[], Any]
    read: Callable[[], Any]
    write: Callable[[Any], None]
    copied: set[int] = field(default_factory=set)  # the ids of the objects that were copied for it
    clean: Hashable = None  # the copy's state when it was made
    source: Hashable = None  # the original's state at that time


class Snapshot:
    """One copy of all that some roots reach. Roots that share an object also share its copy."""

    def __init__(self) -> None:
        self.tools: dict[Hashable, Tool] = {}  # those that were made of its copies
        self._memo: dict[int, Any] = {}  # deepcopy's; an object that maps to itself is not copied
        self._roots: dict[int, Any] = {}
        self._slots: dict[Hashable, _Slot] = {}
        self._namespaces: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # originals and copies
        self._bindings: list[dict[str, Any]] = []  # the copied namespaces, as they began
        self._shared: dict[int, tuple[str, Any]] = {}  # code and connections, which are not copied
        self._names: set[str] = set()  # all that the copied functions mention, attributes included
        self._doubled: list[_Slot] = []  # copied variables whose originals shared code still uses
        self._newest_scope = -1

    def copy_of(self, root: Any, name: str) -> Any:
        """The copy of a function or an object, which is made at the first request."""
        if id(root) not in self._roots:
            write = partial(self._roots.__setitem__, id(root))
            self._add(_Slot(id(root), name, lambda: root, partial(self._roots.get, id(root)), write))
        return self._roots[id(root)]

    def is_clean(self) -> bool:
        """Whether no call has changed it."""
        return all(map(self._is_unchanged, self._slots.values())) and all(
            _same_bindings(namespace, first)
            for (_, namespace), first in zip(self._namespaces.values(), self._bindings, strict=True)
        )

    def is_current(self, scope: Scope) -> bool:
        """Whether the originals are as they were. The user may change them between episodes."""
        if scope.number <= self._newest_scope:
            return True
        self._newest_scope = scope.number
        return all(self._state(slot.original()) == slot.source for slot in self._slots.values())

    def discard(self) -> None:
        """Nothing outside refers to it, so there is nothing to undo."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Stop the run if a call changes something that is not the episode's alone."""
        with setting_up():
            self._check_doubled()
            before = self._shared_walk().found
        try:
            yield
        finally:
            with setting_up():
                for key, variable in self._shared_walk().found.items():
                    if variable.leaked or (key in before and before[key].digest != variable.digest):
                        raise _leak(variable.name)
                self._check_doubled()

    def _add(self, root: _Slot) -> None:
        survey, slots = _Survey(self._memo, self._shared), [root]
        self._slots[root.key] = root
        for slot in slots:  # the list grows while it is read
            survey.variable = slot.name
            survey.read(slot.name, "", slot, slot.original())
            for connection in survey.connections:
                _check_thread(connection, slot.name)
            while survey.functions:
                for found in self._copy_function(survey.functions.pop()):
                    if self._slots.setdefault(found.key, found) is found:
                        slots.append(found)
        # What shared code reaches keeps its identity, so that the copy and that code agree about it.
        for value in self._shared_walk(keeps_objects=True).objects.values():
            self._memo.setdefault(id(value), value)
        for slot in slots:
            self._fill(slot)
        for slot in slots:
            slot.clean, slot.source = self._state(slot.read()), self._state(slot.original())
        self._bindings = [dict(namespace) for _, namespace in self._namespaces.values()]
        walk = self._shared_walk(keeps_objects=True)
        self._doubled = [
            slot
            for slot in self._slots.values()
            if slot.key in walk.found or not slot.copied.isdisjoint(walk.objects)
        ]

    def _fill(self, slot: _Slot) -> None:
        known = len(self._memo)
        try:
            slot.write(deepcopy(slot.original(), self._memo))
        except Exception as error:
            raise InputError(
                f"Each episode needs its own {slot.name}, which can't be copied ({error}). "
                f"Make it in the __init__ of a class, and give that class as the tools. {_REMEDY}"
            ) from error
        slot.copied = set(islice(self._memo, known, None))

    def _copy_function(self, function: FunctionType) -> Iterator[_Slot]:
        """Make a function with globals and cells of its own, and give the variables to be put in them."""
        home, code = function.__globals__, function.__code__
        _, namespace = self._namespaces.setdefault(id(home), (home, dict(home)))
        self._names |= names_in(code)
        for name in names_in(code) & sys.modules.keys():  # it may import a module itself
            self._shared[id(sys.modules[name])] = name, sys.modules[name]
        originals = function.__closure__ or ()
        cells = tuple(self._memo.setdefault(id(cell), CellType()) for cell in originals)
        copy = self._memo[id(function)] = FunctionType(code, namespace, function.__name__, None, cells)
        for attribute in ("__qualname__", "__module__", "__doc__", "__annotations__"):
            setattr(copy, attribute, getattr(function, attribute))
        name = f"a default or attribute of {function.__name__}"
        own = (partial(defaults_of, function), partial(defaults_of, copy), partial(_set_defaults, copy))
        yield _Slot((id(function), name), name, *own)
        declared = home.get(SHARED, ())
        self._memo.update({id(home[name]): home[name] for name in declared if name in home})
        for name in sorted(globals_used(function) - set(declared)):
            access = (partial(home.get, name), partial(namespace.get, name))
            yield _Slot((id(home), name), name, *access, partial(namespace.__setitem__, name))
        for name, original, cell in zip(code.co_freevars, originals, cells, strict=True):
            if name in declared:
                cell.cell_contents = self._memo[id(_contents(original))] = _contents(original)
            else:
                access = (partial(_contents, original), partial(_contents, cell))
                yield _Slot((id(original), name), name, *access, partial(setattr, cell, "cell_contents"))

    def _state(self, value: Any) -> Hashable:
        """What changes when the value does. It is None where part of the value can't be read."""
        if self._memo.get(id(value)) is value or isinstance(value, FunctionType):
            return id(value)
        walk = _Digest(self._memo)
        digest = walk.digest_of(value)
        # A library's object may hold one of the user's functions, which deepcopy then left as it was.
        copies = {id(namespace) for _, namespace in self._namespaces.values()}
        for item in walk.code:
            is_known = id(item) in self._memo or id(getattr(item, "__globals__", None)) in copies
            if isinstance(item, FunctionType) and not is_known:
                self._shared[id(item)] = item.__name__, item
        return digest

    def _is_unchanged(self, slot: _Slot) -> bool:
        return slot.clean is not None and self._state(slot.read()) == slot.clean

    def _check_doubled(self) -> None:
        for slot in self._doubled:
            if self._state(slot.read()) != slot.clean:
                raise _leak(slot.name)

    def _shared_walk(self, keeps_objects: bool = False) -> Walk:
        walk = Walk(keeps_objects=keeps_objects)
        walk.names |= self._names
        for name, item in self._shared.values():
            if is_code(item):
                walk.stand_in(item)
            else:
                walk.read(name, "", item, item)
        walk.over([])
        return walk


class _Survey(Walk):
    """Sorts what a value holds into functions to copy, data to copy, and things to leave as they are."""

    def __init__(self, memo: dict[int, Any], shared: dict[int, tuple[str, Any]]) -> None:
        super().__init__()
        self._skips_caches = False
        self.variable = ""  # the name of the one that is being read
        self.functions: list[FunctionType] = []
        self.connections: list[sqlite3.Connection] = []
        self._memo, self._shared = memo, shared

    def stand_in(self, value: Any) -> Any:
        if id(value) in self._memo:
            return None
        if isinstance(value, FunctionType) and is_users(value.__globals__):
            self.functions += [] if value in self.functions else [value]
        elif is_code(value) or isinstance(value, Tool | BuiltinMethodType | sqlite3.Connection):
            self._memo[id(value)], self._shared[id(value)] = value, (self.variable, value)
            self.connections += [value] if isinstance(value, sqlite3.Connection) else []
        elif is_library_function(value) or type(value) is object or package_of(type(value)) == "reflectgym":
            self._memo[id(value)] = value
        elif isinstance(value, MethodType):
            self._shared[id(value.__func__)] = self.variable, value.__func__
            return value.__self__
        elif self.is_data(value):
            attributes = getattr(value, "__dict__", {})
            for name in attributes.keys() & home_of(type(value)).get(SHARED, ()):
                self._memo[id(attributes[name])] = attributes[name]
            self.stand_in(type(value))
            return super().stand_in(value)
        elif not _can_copy(value):  # a lock, or a client with open connections
            self._memo[id(value)] = value
            if has_position(value):
                self._shared[id(value)] = self.variable, value
        return None


class _Digest(Walk):
    """Reads a value thoroughly, apart from the objects in it that were not copied."""

    def __init__(self, memo: dict[int, Any]) -> None:
        super().__init__(thorough=True)
        self._memo = memo

    def stand_in(self, value: Any) -> Any:
        return id(value) if self._memo.get(id(value)) is value else super().stand_in(value)


def _can_copy(value: Any) -> bool:
    with suppress(Exception):  # a class may raise anything to say that it can't be copied
        deepcopy(value)
        return True
    return False


def _check_thread(connection: sqlite3.Connection, name: str) -> None:
    """Otherwise every call would crash, and would count against the policy."""
    try:
        connection.cursor().close()
    except sqlite3.ProgrammingError:
        raise InputError(
            f"A tool runs in a thread of its own, where the database of {name} can't be used. "
            "Keep it open, and connect with check_same_thread=False."
        ) from None


def _same_bindings(namespace: dict[str, Any], first: dict[str, Any]) -> bool:
    names = (namespace.keys() | first.keys()) - {*namespace.get(SHARED, ()), "__warningregistry__"}
    return all(name in first and name in namespace and namespace[name] is first[name] for name in names)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _set_defaults(function: FunctionType, values: tuple[Any, Any, Any]) -> None:
    function.__defaults__, function.__kwdefaults__, function.__dict__ = values


def _leak(name: str) -> InputError:
    return InputError(
        f"Episodes share {name}, and a tool changes it, so one episode's score would depend on another's "
        "calls. What a class's methods, a library's decorator or a module refer to can't be copied for "
        "each episode, nor can a connection. Make it in the __init__ of a class, and give that class as "
        f"the tools. {_REMEDY}"
    )
