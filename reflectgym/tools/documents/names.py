"""Keeping two tools of one name from shadowing each other."""

import json
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import count

from reflectgym.episode import ToolSpec
from reflectgym.io.files import MAX_DOCUMENT_CHARS, check_size
from reflectgym.progress import warn

RENAMINGS_SHOWN = 5


def unused_name(name: str, taken: Container[str]) -> str:
    """The name, with a number after it if it is taken."""
    if name not in taken:
        return name
    return next(numbered for number in count(2) if (numbered := f"{name}_{number}") not in taken)


def with_distinct_names(specs: Iterable[ToolSpec]) -> list[ToolSpec]:
    """Merge identical tools, and number the later ones of different tools that share a name."""
    different: dict[str, ToolSpec] = {}
    for spec in specs:
        check_size(vars(spec), MAX_DOCUMENT_CHARS, f"The document of the tool {spec.name[:60]}")
        different.setdefault(json.dumps(vars(spec), sort_keys=True, default=str), spec)
    taken = {spec.name for spec in different.values()}
    named: dict[str, ToolSpec] = {}
    renamings = []
    for spec in different.values():
        name = unused_name(spec.name, taken) if spec.name in named else spec.name
        if name != spec.name:
            taken.add(name)
            renamings.append(f"{spec.name} to {name}")
        named[name] = replace(spec, name=name)
    if renamings:
        hidden = len(renamings) - RENAMINGS_SHOWN
        more = f", and {hidden:,} more" if hidden > 0 else ""
        warn(f"Different tools share a name. Renamed {', '.join(renamings[:RENAMINGS_SHOWN])}{more}.")
    return list(named.values())
