"""Loading the user's own code, named as `package.module:attribute` or `file.py:attribute`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from reflectgym.errors import InputError, did_you_mean
from reflectgym.masking import mask_message


def load_module(name: str) -> ModuleType:
    """Import a dotted module name or a `.py` file."""
    # A console script, unlike `python train.py`, does not look in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return _load_file(Path(name).expanduser()) if name.endswith(".py") else importlib.import_module(name)
    except Exception as error:
        cause = mask_message(f"{type(error).__name__}: {error}")
        raise InputError(f"Can't import {name}: {cause}") from error


def load_attribute(reference: str) -> Any:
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
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
