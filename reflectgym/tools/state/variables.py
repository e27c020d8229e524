"""The variables that the user's code can reach, each with a digest that changes when its value does."""

import copyreg
import dis
import hashlib
import inspect
import pickle
import sqlite3
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from gymnasium import Env

from reflectgym.tools.state.defaults import Lookups, added_defaults
from reflectgym.tools.state.iterators import has_position, position_of
from reflectgym.tools.state.properties import without_cached
from reflectgym.tools.tool import Tool

SHARED = "__shared__"  # a module lists here the names that its episodes may share

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
# The objects of these packages are data. Those of others, such as clients, also keep books of their own.
_DATA_PACKAGES = {
    *("builtins", "collections", "types", "functools", "itertools", "random", "array", "_io", "queue"),
    *("datetime", "decimal", "fractions", "pathlib", "uuid", "numpy", "pandas", "networkx"),
}
_CLIENT_PACKAGES = {"httpx", "httpx2", "urllib3", "openai", "anthropic", "botocore"}
_IPYTHON_NAMES = {"In", "Out", "exit", "quit", "get_ipython"}
_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@dataclass(frozen=True)
class Variable:
    """A name as it stood at one moment."""

    name: str
    module: str  # whose code names it
    owner: Any  # held, so that no other object takes its id
    value: Any
    digest: bytes
    opaque: bool  # part of its value can't be read, so it may change unseen
    leaked: bool  # it holds keys that other code's lookups added, and this code may see them


Variables = dict[Hashable, Variable]


def variables_of(roots: Iterable[Any], *, package: str = "", thorough: bool = False) -> Variables:
    """All that these functions, classes and environments can reach through the user's code.

    `package` counts as the user's even if it is installed. `thorough` also reads libraries' objects.
    """
    return Walk(package, thorough).over(roots)


def is_users(namespace: Mapping[str, Any], package: str = "") -> bool:
    """Whether these are the globals of the user's own code, and not of a library or of reflectgym."""
    top, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if top == "reflectgym":
        return False
    if not isinstance(file, str):
        return top == "__main__" or ("__builtins__" in namespace and top not in sys.modules)
    return top == package or not (file.startswith(_INSTALLED) or "-packages" in file)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that some code mentions, with those of the functions inside it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def globals_used(function: FunctionType) -> set[str]:
    """The globals that a function reads or writes. One that calls `globals()` may use any public one."""
    home, names = function.__globals__, _globals_in(function.__code__)
    if "globals" in names:
        names |= {name for name in home if not name.startswith("_")} - _IPYTHON_NAMES
    return {name for name in names if name in home and not name.startswith("__")}


@lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> frozenset[str]:
    inner = (_globals_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    own = (step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_OPERATIONS)
    return frozenset(own).union(*inner)


class Walk:
    """Pickle reads the values, since it is fast and knows their types. Its bytes are only hashed."""

    def __init__(self, package: str = "", thorough: bool = False, keeps_objects: bool = False) -> None:
        self.package, self.thorough, self._keeps_objects = package, thorough, keeps_objects
        self.found: Variables = {}
        self.names: set[str] = set()
        self.objects: dict[int, Any] = {}  # with `keeps_objects`, all that the values hold, by id
        self.code: list[Any] = []  # functions, classes, modules and environments, in the order met
        self._met: set[int] = set()
        self._opaque = False
        # Whether to leave out what mere reading adds to a value, which a copy must hold too.
        self._skips_caches = not (thorough or keeps_objects)
        self._owners: set[int] = set()  # the objects whose cached property this walk reads
        self._met_default = self._leaked = False
        self._with_defaults: list[Hashable] = []  # the variables that hold a defaultdict
        self._lookups: Lookups | None = None

    def over(self, roots: Iterable[Any]) -> Variables:
        """Read these roots, and every variable that their code can reach."""
        for root in roots:
            inner = inspect.unwrap(root) if isinstance(root, FunctionType) else root
            self.read(getattr(inner, "__name__", type(inner).__name__), "", root, root)
        # A function may name an attribute of something that was met before it.
        size = None
        while size != (size := (len(self.code), len(self.names))):
            for item in self.code:
                self._visit(item)
        if self._with_defaults:
            # Only now is all the code known that could see a defaultdict's keys.
            functions = (item for item in self.code if isinstance(item, FunctionType))
            self._lookups = Lookups(one for one in functions if is_users(one.__globals__, self.package))
            for variable in [self.found.pop(key) for key in self._with_defaults]:
                self.read(variable.name, variable.module, variable.owner, variable.value)
            self._with_defaults, self._lookups = [], None
        return self.found

    def read(self, name: str, module: str, owner: Any, value: Any) -> None:
        """Note one variable, and the code in its value."""
        if (key := (id(owner), name)) in self.found:
            return
        digest = hashlib.sha256()
        self._opaque = self._met_default = self._leaked = False
        reader = _Reader(self, digest)
        try:
            reader.dump(self._lookups.visible(name, value) if self._lookups else value)
        except Exception:  # a class may raise anything to say that it can't be pickled
            self._opaque = True
        self.found[key] = Variable(name, module, owner, value, digest.digest(), self._opaque, self._leaked)
        self._with_defaults += [key] if self._met_default else []
        if self._keeps_objects:
            self.objects.update({number: held for number, (_, held) in reader.memo.copy().items()})

    def digest_of(self, value: Any) -> bytes | None:
        """The digest of one value, or None if part of it can't be read."""
        self.read("", "", value, value)
        variable = self.found[id(value), ""]
        return None if variable.opaque else variable.digest

    def is_data(self, value: Any) -> bool:
        """Whether all of an object's state can bear on a result, unlike that of a library's client."""
        return package_of(type(value)) in _DATA_PACKAGES or self._is_users_class(type(value))

    def stand_in(self, value: Any) -> Any:
        """What is pickled in the place of a value, or NotImplemented for the value itself."""
        kind = type(value)
        if id(value) in self._owners:
            return None
        if is_code(value):
            if id(value) not in self._met:
                self._met.add(id(value))
                self.code.append(value)
            return getattr(value, "__qualname__", kind.__qualname__)
        if is_library_function(value):
            return value.__name__
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, Tool):
            return value.function
        if isinstance(value, partial) and package_of(value.func) == "reflectgym":
            return None
        if isinstance(value, sqlite3.Connection):
            self._opaque = True
            return value.total_changes
        if isinstance(value, set | frozenset):
            return kind, list(value)
        package = package_of(kind)
        if package == "reflectgym" or isinstance(value, _LOCKS):
            return None
        if self.thorough and package in _CLIENT_PACKAGES:
            return repr(getattr(value, "cookies", None))  # its open connections change no result
        if kind is defaultdict and self._skips_caches:
            self._met_default = True
            self._leaked |= bool(added_defaults(value))
        if not (self.thorough or self.is_data(value) or has_position(value)):
            return None
        try:
            reduce = copyreg.dispatch_table.get(kind)
            parts = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            self._opaque = True
            return position_of(value) if has_position(value) and not self.thorough else None
        return _Reduced(self._without_caches(value, parts) if self._skips_caches else parts)

    def _without_caches(self, value: Any, parts: Any) -> Any:
        """The parts that pickle makes of an object, less what was added by reading its attributes."""
        if isinstance(parts, str) or len(parts) < 3 or not isinstance(parts[2], dict | None):
            return parts
        if not self._is_users_class(type(value)):
            return parts
        state = without_cached(value, parts[2] or {}, self._cached_digest)
        if self._lookups:
            state = {name: self._lookups.visible(name, held) for name, held in state.items()}
        return *parts[:2], state, *parts[3:]

    def _cached_digest(self, value: Any, *owners: Any) -> bytes:
        walk = Walk(self.package)
        walk._owners = self._owners | set(map(id, owners))
        walk.read("", "", value, value)
        for item in walk.code:
            self.stand_in(item)
        return walk.found[id(value), ""].digest

    def _visit(self, item: Any) -> None:
        if isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, ModuleType):
            if is_users(vars(item), self.package):
                self._read_all(vars(item), vars(item), self.names)
        elif isinstance(item, type):
            self._visit_class(item)
        elif isinstance(item, Env):
            if self._is_users_class(type(item)):
                self.stand_in(type(item))
                self._read_all(vars(item), home_of(type(item)), self.names)
        else:
            self.stand_in(inner := inspect.unwrap(item))
            # A cached function with no arguments hands one object to all its callers.
            mine = isinstance(inner, FunctionType) and is_users(inner.__globals__, self.package)
            if mine and not self.thorough and item.cache_info().currsize and _takes_nothing(inner):
                self.read(inner.__name__, inner.__module__, item, item())

    def _visit_function(self, function: FunctionType) -> None:
        home, code = function.__globals__, function.__code__
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            # The function may own a variable of this name already, as a root does.
            self.read(_name_of(wrapped), str(getattr(wrapped, "__module__", "")), vars(function), wrapped)
        if not is_users(home, self.package):
            return
        names = names_in(code)
        self.names |= names
        self._read_all(home, home, globals_used(function))
        for name in names & sys.modules.keys():  # it may import one itself
            self.stand_in(sys.modules[name])
        own = defaults_of(function)
        self.read(f"a default or attribute of {function.__name__}", home["__name__"], function, own)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name not in home.get(SHARED, ()):
                try:
                    self.read(name, home["__name__"], cell, cell.cell_contents)
                except ValueError:  # not assigned yet
                    continue

    def _visit_class(self, kind: type) -> None:
        for base in filter(self._is_users_class, kind.__mro__):
            home = home_of(base)
            for name, value in list(vars(base).items()):
                value = _function_behind(value)
                # An environment also holds its tasks, and the libraries' base classes keep books in a class.
                method = isinstance(value, FunctionType) and not issubclass(kind, Env)
                if (method or name in self.names) and name not in home.get(SHARED, ()):
                    self.read(name, base.__module__, base, value)

    def _read_all(self, owner: dict[str, Any], home: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in owner.keys() & names:
            if not name.startswith("__") and name not in home.get(SHARED, ()):
                self.read(name, home.get("__name__", ""), owner, owner[name])

    def _is_users_class(self, kind: type) -> bool:
        return is_users(home_of(kind), self.package)


@dataclass(frozen=True)
class _Reduced:
    parts: Any


class _Reader(pickle.Pickler):
    def __init__(self, walk: Walk, digest: Any) -> None:
        super().__init__(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
        self._walk = walk

    def reducer_override(self, value: Any) -> Any:
        if value is _stand_in:
            return NotImplemented
        found = self._walk.stand_in(value)
        if not isinstance(found, _Reduced):
            return _stand_in, (), (found,)
        if isinstance(found.parts, str):
            return _stand_in, (), (found.parts,)
        # As state, which is pickled after the object is noted, so that it may refer back to the object.
        parts = [*found.parts[:3], *(list(items or ()) for items in found.parts[3:5])]
        return _stand_in, (), parts


def _stand_in() -> None:
    """Pickle wants a function that would build each object. Nothing is ever built."""


def is_code(value: Any) -> bool:
    """Whether a walk follows the names in this, instead of reading it as data."""
    is_cached = hasattr(type(value), "cache_info") and hasattr(value, "__wrapped__")
    return is_cached or isinstance(value, FunctionType | type | ModuleType | Env)


def is_library_function(value: Any) -> bool:
    """Whether this is a method that a library offers as a function, as `random.choice` is."""
    if not isinstance(value, MethodType | BuiltinMethodType):
        return False
    home = home_of(type(value.__self__))
    return home.get(getattr(value, "__name__", "")) is value and not is_users(home)


def defaults_of(function: FunctionType) -> tuple[Any, Any, dict[str, Any]]:
    """The state that a function holds itself: its defaults and its attributes."""
    return function.__defaults__, function.__kwdefaults__, vars(function)


def _name_of(function: Any) -> str:
    """A method is named with its class, since its state is in the instance."""
    function = function.func if isinstance(function, partial) else function
    name = str(getattr(function, "__name__", type(function).__name__))
    is_bound = isinstance(function, MethodType) and not isinstance(function.__self__, type)
    return f"{type(function.__self__).__name__}.{name}" if is_bound else name


def _takes_nothing(function: FunctionType) -> bool:
    return not inspect.signature(function).parameters


def _function_behind(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, cached_property):
        return value.func
    return value.fget if isinstance(value, property) else value


def package_of(value: Any) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(value, "__module__", "")).partition(".")[0]


def home_of(kind: type) -> Mapping[str, Any]:
    """The globals of a class. Its methods know them even where `sys.modules` doesn't, as after a run."""
    for value in vars(kind).values():
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") == kind.__module__:
            return value.__globals__
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})
