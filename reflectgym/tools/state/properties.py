"""The values that a `functools.cached_property` leaves on an object when it is read.

Such a value changes no result while it equals what a new reading gives.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

# By an object's id, the properties that were once unread, each with the digest of a new reading once known.
_fresh: dict[int, dict[str, bytes | None]] = {}
_lock = threading.RLock()


def without_cached(instance: Any, state: dict[str, Any], digest: Callable[..., bytes]) -> dict[str, Any]:
    """An object's attributes, less those that reading a property has added.

    `digest(value, *owners)` reads a value without following it back to its owners.
    """
    members = {name: value for base in reversed(type(instance).__mro__) for name, value in vars(base).items()}
    properties = {name: value for name, value in members.items() if isinstance(value, cached_property)}
    if not properties or not hasattr(instance, "__weakref__"):
        return state
    state = dict(state)
    with _lock:
        if id(instance) not in _fresh:
            weakref.finalize(instance, _fresh.pop, id(instance), None)
        fresh = _fresh.setdefault(id(instance), {})
        fresh.update({name: fresh.get(name) for name in properties.keys() - state.keys()})
        filled = [name for name in fresh if name in state]
        for name in filled:
            if fresh[name] is None:
                fresh[name] = b""
                with suppress(Exception):  # a value that can't be made again stays, and counts as a change
                    twin = object.__new__(type(instance))
                    vars(twin).update({key: value for key, value in state.items() if key != name})
                    fresh[name] = digest(properties[name].func(twin), instance, twin)
        unchanged = {name for name in filled if digest(state[name], instance) == fresh[name]}
    return {name: value for name, value in state.items() if name not in unchanged}
