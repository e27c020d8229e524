"""Finding the files of the user's own code, without running any of it."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from reflectgym.files import read_bytes

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def source_files(module: str) -> list[Path]:
    """The file of `file.py` or `package.module`, and then all of the user's own that it imports."""
    if module.endswith(".py"):
        found = [path.resolve()] if (path := Path(module).expanduser()).is_file() else []
    else:
        found = list(_files_of(module, None))[::-1]
    for file in found:  # the list grows while it is read
        imported = () if _is_installed(file) else dict.fromkeys(_imported_by(file))
        found += [other for other in imported if other not in found and not _is_installed(other)]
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


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or _STANDARD_LIBRARY in file.parents
