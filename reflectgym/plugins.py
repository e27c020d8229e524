"""Loading the user's own code, named as `package.module:attribute` or `file.py:attribute`."""

import ast
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from reflectgym.errors import InputError, did_you_mean
from reflectgym.io.files import read_bytes
from reflectgym.masking import mask_message

MAIN = "__main__"  # the module of a notebook or a script
UNSAVED = "unsaved"  # stands for the module of an object that has no name to be loaded by
IN_MEMORY = (f"{MAIN}:", f"{UNSAVED}:")  # how a reference starts whose object has no file of its own

_provided: ContextVar[Mapping[str, Any]] = ContextVar("provided")
_fresh_files: ContextVar[set[Path] | None] = ContextVar("fresh_files", default=None)


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """For a while, each of these references stands for the live object that the user gave."""
    token = _provided.set(objects)
    try:
        yield
    finally:
        _provided.reset(token)


@contextmanager
def importing_afresh() -> Iterator[None]:
    """For a while, code that is named by its file or module is read anew, as a new process would read it.

    A run records the files as they are now, so it must not use what was imported before an edit.
    """
    before, writes_none = dict(sys.modules), sys.dont_write_bytecode
    token = _fresh_files.set(files := set[Path]())
    sys.dont_write_bytecode = True  # cached bytecode would hide an edit made within the same second
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_none
        _fresh_files.reset(token)
        for name in _modules_of(files, sys.modules):
            del sys.modules[name]
        sys.modules.update({name: before[name] for name in _modules_of(files, before)})


def _forget(module: str) -> None:
    """Drop a module, and what it imports from its own folder or the working one, once in a run."""
    if (fresh := _fresh_files.get()) is None or not (found := source_files(module)):
        return
    top = found[0].parents[0 if module.endswith(".py") else module.count(".")]
    near = {file for file in found if {top, Path.cwd()} & set(file.parents) and not is_installed(file)}
    for name in _modules_of(near - fresh, sys.modules):
        del sys.modules[name]
    fresh |= near
    importlib.invalidate_caches()


def _modules_of(files: set[Path], modules: Mapping[str, Any]) -> list[str]:
    names = {file.name for file in files}
    paths = ((name, getattr(one, "__dict__", {}).get("__file__")) for name, one in list(modules.items()))
    found = ((name, Path(path)) for name, path in paths if isinstance(path, str) and name != MAIN)
    return [name for name, path in found if path.name in names and path.resolve() in files] if files else []


def provided(reference: str) -> Any:
    """The live object behind a reference, or None where it is to be loaded from its file or module."""
    if reference in (objects := _provided.get({})):
        return objects[reference]
    home, _, name = reference.partition(":")
    if home == MAIN and hasattr(sys.modules[MAIN], name):
        return getattr(sys.modules[MAIN], name)
    if home in (MAIN, UNSAVED):
        raise InputError(
            f"The run was given {name} as a Python object, which is not here. Give that setting again, "
            "as an object or as file.py:name. The run's code/ folder has its source."
        )
    return None


def load_module(name: str) -> ModuleType:
    """Import a dotted module name or a `.py` file."""
    # A console script, unlike `python train.py`, does not look in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        _forget(name)
        return _load_file(Path(name).expanduser()) if name.endswith(".py") else importlib.import_module(name)
    except Exception as error:
        cause = mask_message(f"{type(error).__name__}: {error}")
        raise InputError(f"Can't import {name}: {cause}") from error


def load_attribute(reference: str) -> Any:
    """The object that `package.module:name` or `file.py:name` stands for."""
    if (found := provided(reference)) is not None:
        return found
    module_name, _, attribute = reference.rpartition(":")
    if not module_name or not attribute:
        raise InputError(f"Write {reference!r} as package.module:name or file.py:name.")
    return attribute_of(load_module(module_name), module_name, attribute)


def attribute_of(module: ModuleType, module_name: str, attribute: str) -> Any:
    """A module's attribute, or an error that offers the nearest name."""
    if not hasattr(module, attribute):
        raise InputError(f"{module_name} has no {attribute}.{did_you_mean(attribute, dir(module))}")
    return getattr(module, attribute)


def _load_file(path: Path) -> ModuleType:
    name = f"{path.stem}@{path.resolve().parent}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        # Dataclasses and pydantic look a module up by name while it is still being executed.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Cached bytecode would hide an edit of the same size that is made within a second.
            code = compile(path.read_bytes(), str(spec.origin), "exec", dont_inherit=True)
            exec(code, vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def source_files(module: str) -> list[Path]:
    """The file of `file.py` or `package.module`, and then all of the user's own that it imports."""
    if module.endswith(".py"):
        found = [path.resolve()] if (path := Path(module).expanduser()).is_file() else []
    else:
        found = list(_files_of(module, None))[::-1]
    for file in found:  # the list grows while it is read
        imported = () if is_installed(file) else dict.fromkeys(_imported_by(file))
        found += [other for other in imported if other not in found and not is_installed(other)]
    return found


def _imported_by(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(read_bytes(file))
    except (SyntaxError, ValueError):
        return  # importing it gives the user the message
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, file.parent)
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[min(max(node.level, 1), len(file.parents)) - 1]
            for alias in node.names:
                yield from _files_of(".".join(filter(None, [node.module, alias.name])), folder)


def _files_of(module: str, beside: Path | None) -> Iterator[Path]:
    """The file of each package on the way to a module, and its own."""
    top, *below = module.split(".")
    if top == "reflectgym" or top in sys.stdlib_module_names or not top.isidentifier():
        return
    spec = PathFinder.find_spec(top, [*([str(beside)] if beside else []), *sys.path, os.getcwd()])
    if spec is None and top != "__main__":
        spec = importlib.util.find_spec(top)  # an editable install has a finder of its own
    while spec:
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve()
        inside = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(below.pop(0), inside) if below and inside else None


def is_installed(file: Path) -> bool:
    """Whether a file belongs to Python or to an installed package, and so is not the user's own."""
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or _STANDARD_LIBRARY in file.parents


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"Can't import {module} ({error}). Run: pip install 'reflectgym[{extra}]'"
        ) from error
