"""Naming the user's functions, classes and instances in a config, and telling when they have changed."""

import ast
import inspect
import re
import sys
import textwrap
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from reflectgym.io.cache import fingerprint
from reflectgym.plugins import MAIN, UNSAVED, is_installed

_PLAIN = (str, bytes, int, float, complex, bool, type(None), Path)


def reference_to(value: Any) -> str:
    """Text by which a later run can load the object. One that has no such name is marked as unsaved."""
    if isinstance(value, ModuleType) and (file := getattr(value, "__file__", None)):
        return value.__name__ if "." in value.__name__ else str(Path(file).resolve())
    home, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__name__", "")
    is_there = isinstance(name, str) and getattr(home, name, None) is value
    if home and is_there and home.__name__ != MAIN and _is_as_in_its_file(value):
        file = getattr(home, "__file__", None)
        by_name = not file or "." in home.__name__ or is_installed(Path(file)) or hasattr(home, "__path__")
        return f"{home.__name__ if by_name else Path(str(file)).resolve()}:{name}"
    names = [key for key, other in vars(sys.modules[MAIN]).items() if other is value and key[0] != "_"]
    if names:
        return f"{MAIN}:{name if name in names else names[0]}"
    label = re.sub(r"\W", "", str(name or type(value).__name__))
    return f"{UNSAVED}:{label}_{digest_of(value)[:8]}"


def digest_of(value: Any) -> str:
    """A digest of the object's code, and of the user's own code and plain data that this refers to."""
    return fingerprint(_described(value, {}))


def source_of(value: Any) -> str:
    """The source of the user's functions that the object is made of, where Python still has it."""
    seen: dict[int, Any] = {}
    list(_described(value, seen))
    found = []
    for part in seen.values():
        with suppress(OSError, TypeError):
            found += [textwrap.dedent(inspect.getsource(part))] * isinstance(part, FunctionType)
    return "\n\n".join(dict.fromkeys(found))


def _described(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value
    yield getattr(value, "__name__", None) if isinstance(value, type | FunctionType) else type(value).__name__
    if isinstance(value, set | frozenset):
        yield sorted(fingerprint(_described(item, {})) for item in value)
    for part in _parts_of(value):
        yield from _described(part, seen)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property | staticmethod | classmethod):
        return [getattr(value, "fget", None) or getattr(value, "__func__", None)]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if not _is_the_users(value):
        return _content_of(value)
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables_of(value)]
    if isinstance(value, type):
        return [*value.__bases__, {k: v for k, v in vars(value).items() if k == "__doc__" or _counts(k, v)}]
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    attributes = {**slots, **getattr(value, "__dict__", {})}
    return [type(value), {name: one for name, one in attributes.items() if _counts(name, one)}]


def _content_of(value: Any) -> list[Any]:
    """The data in a library's object. A client or a model, which has only an address to show, has none."""
    if isinstance(value, type | FunctionType | set | frozenset):
        return []
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if hasattr(value, "to_csv") and hasattr(value, "iloc"):
        return [value.to_csv()]
    if hasattr(value, "tobytes") and str(getattr(value, "dtype", "")) != "object":
        return [value.tobytes()]
    if hasattr(value, "tolist"):
        return [value.tolist()]
    if is_dataclass(value) or isinstance(value, SimpleNamespace):
        return [getattr(value, "__dict__", {})]
    return [] if "0x" in (shown := repr(value)) else [shown]


def _counts(name: str, value: Any) -> bool:
    return isinstance(value, FunctionType) or not (name.startswith("__") or name == "_abc_impl")


def _variables_of(function: FunctionType) -> list[Any]:
    """What it reads from its closure and its module, less the caches and logs that `__shared__` lists."""
    names = dict.fromkeys(name for code in _codes_in(function.__code__) for name in code.co_names)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            found[name] = cell.cell_contents
    for name, module in list(found.items()):
        if isinstance(module, ModuleType) and _is_the_users(module):
            found |= {f"{name}.{inner}": vars(module)[inner] for inner in names if inner in vars(module)}
    return [value for name, value in found.items() if name not in function.__globals__.get("__shared__", ())]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes_in(inner) if isinstance(inner, CodeType) else ()


def _is_the_users(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    name = name if isinstance(name, str) else type(value).__module__
    if name.partition(".")[0] in ("reflectgym", *sys.stdlib_module_names) and name != MAIN:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == MAIN or not (file and is_installed(Path(file)))


def _is_as_in_its_file(value: Any) -> bool:
    """Files stand for an object only if nobody has edited them, or set their variables, since import."""
    seen: dict[int, Any] = {}
    list(_described(value, seen))
    functions = [one for one in seen.values() if isinstance(one, FunctionType) and _is_the_users(one)]
    by_file: dict[str, list[FunctionType]] = {}
    for function in functions:
        by_file.setdefault(function.__code__.co_filename, []).append(function)
    return all(_agree(Path(file), found) for file, found in by_file.items() if Path(file).is_file())


def _agree(file: Path, functions: list[FunctionType]) -> bool:
    try:
        tree = ast.parse(file.read_bytes())
        codes = set(_codes_in(compile(tree, str(file), "exec", dont_inherit=True)))
    except SyntaxError:
        return False
    read = {name for one in functions for code in _codes_in(one.__code__) for name in code.co_names}
    written: dict[str, Any] = {}
    for node in tree.body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(target, ast.Name) and node.value:
            written.pop(target.id, None)
            with suppress(ValueError, TypeError):  # it is no literal
                written[target.id] = ast.literal_eval(node.value)
    live = functions[0].__globals__
    names = read & written.keys() - set(live.get("__shared__", ()))
    return all(one.__code__ in codes for one in functions) and all(
        digest_of(live.get(name)) == digest_of(written[name]) for name in names
    )
