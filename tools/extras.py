"""Importing what only some tools need."""

import importlib
from typing import Any

from reflectgym.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"Can't import {module} ({error}). Run: pip install 'reflectgym[{extra}]'"
        ) from error
