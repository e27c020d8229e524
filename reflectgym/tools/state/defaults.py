"""The entries that a `defaultdict` gains when a missing key is read.

They change no result while all code only looks keys up. To `len`, `in` or a loop, they are shared state.
"""

import dis
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from reflectgym.tools.running import on_release

_EMPTY_TYPES = (list, set, dict, tuple, frozenset, int, float, str, bool)
_BY_NAME = {"getattr", "attrgetter", "vars", "globals", "locals", "__dict__", "eval", "exec", "asdict"}
_NAMED_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}
_PLAIN_LOADS = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}

# Each table is held with its size, so that no other object takes its id.
_first_sizes: dict[int, tuple[defaultdict[Any, Any], int]] = {}


class Lookups:
    """Which tables some functions use only as in `table[key]`."""

    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self._other_uses: set[str] = set()
        self._seen_whole: set[int] = set()  # a global may be imported under another name
        for function in functions:
            self._other_uses |= (names := _other_uses(function.__code__))
            self._seen_whole |= {id(function.__globals__.get(name)) for name in names}

    def visible(self, name: str, value: Any) -> Any:
        """What the functions can see of a variable or an attribute."""
        if type(value) is not defaultdict or id(value) in self._seen_whole:
            return value
        if not self._other_uses.isdisjoint({name, *_BY_NAME}):
            return value
        if id(value) not in _first_sizes:
            _first_sizes.setdefault(id(value), (value, len(value)))
            on_release((__name__, id(value)), partial(_forget, id(value)))
        visible = value.copy()
        for key in added_defaults(value, visible):
            del visible[key]
        return visible


def added_defaults(table: defaultdict[Any, Any], copy: dict[Any, Any] | None = None) -> list[Any]:
    """The keys that lookups have added unchecked. `copy` is the table as it stood at one moment."""
    factory: Any = table.default_factory
    is_constant = isinstance(factory, FunctionType) and not (factory.__code__.co_names or factory.__closure__)
    is_constant = is_constant and not (factory.__code__.co_argcount or factory.__code__.co_kwonlyargcount)
    if (first := _first_sizes.get(id(table))) is None or not (is_constant or factory in _EMPTY_TYPES):
        return []
    default, added = factory(), islice((table.copy() if copy is None else copy).items(), first[1], None)
    return [key for key, value in added if type(value) is type(default) and value == default]


def _forget(number: int) -> None:
    _first_sizes.pop(number, None)


@lru_cache(maxsize=4096)
def _other_uses(code: CodeType) -> frozenset[str]:
    """The names that some code loads for anything but a lookup."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    own = (
        step.argval
        for number, step in enumerate(steps, 1)
        if step.opname in _NAMED_LOADS and not _is_lookup(steps[number:])
    )
    inner = (_other_uses(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(own).union(*inner)


def _is_lookup(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these steps work out one key, and look it up in the value that was loaded before them."""
    if not steps or not steps[0].opname.startswith(_PLAIN_LOADS):
        return False
    above = 0  # how many values lie on the stack above that one
    for step in steps:
        if above == 1 and (
            step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
        ):
            return True
        if step.opcode in _JUMPS or step.opname in ("COPY", "SWAP"):
            return False
        if (above := above + dis.stack_effect(step.opcode, step.arg)) < 1:
            return False
    return False
