"""One private set of a scenario's backends, and what each call does to it."""

import decimal
import inspect
import json
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import mpmath

from reflectgym.actions import Call
from reflectgym.envs.bfcl_multi_turn.wheel import Wheel

MODULES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}
MOST_DIGITS = 5000
# A call may set mpmath's precision, or write to a constant of its module just before it returns that.
_ONE_AT_A_TIME = threading.Lock()

Facts = Counter[tuple[str, Hashable]]  # each value in a backend's public state, with the path to it


@dataclass(frozen=True)
class Outcome:
    """What a call returned and changed. Two calls with equal outcomes did the same job."""

    tool: str
    text: str
    failed: bool
    added: Facts
    removed: Facts

    @property
    def changed_state(self) -> bool:
        """Whether any public attribute changed."""
        return bool(self.added or self.removed)


class Backends:
    """A scenario's backends in their first state. Calls reach their methods by name, with JSON values."""

    def __init__(self, wheel: Wheel, states: Mapping[str, Any], long_context: bool) -> None:
        self.instances = {name: _started(wheel, name, state, long_context) for name, state in states.items()}
        self.outcomes: list[Outcome] = []
        self._owners = {
            name: instance for instance in self.instances.values() for name in methods_of(type(instance))
        }

    def run(self, call: Call) -> Outcome:
        """Make a call. Its text is spelt as by the official executor, since the verdict compares texts."""
        owner = self._owners[call.name]
        before = _facts(owner)
        with _ONE_AT_A_TIME, mpmath.workprec(53), decimal.localcontext(decimal.DefaultContext):
            try:
                _refuse_endless(call)
                value = getattr(owner, call.name)(**deepcopy(call.arguments))
                text, failed = _text(value), _is_error(value)
            except Exception as error:
                text, failed = f"Error during execution: {error}", True
        after = _facts(owner)
        self.outcomes.append(outcome := Outcome(call.name, text, failed, after - before, before - after))
        return outcome

    def takes(self, call: Call) -> bool:
        """Whether the method has these arguments, and needs no others."""
        try:
            inspect.signature(getattr(self._owners[call.name], call.name)).bind(**call.arguments)
        except TypeError:
            return False
        return True

    def has_state_of(self, gold: "Backends") -> bool:
        """Whether every public attribute equals that of `gold`."""
        return all(
            getattr(self.instances[name], attribute) == value
            for name, instance in gold.instances.items()
            for attribute, value in _public(instance).items()
        )


def methods_of(kind: type) -> dict[str, Callable[..., Any]]:
    """A backend's public methods, by name."""
    return {name: method for name, method in _public(kind).items() if inspect.isfunction(method)}


def _started(wheel: Wheel, name: str, state: Any, long_context: bool) -> Any:
    instance = wheel.backend(MODULES[name], name)()
    if hasattr(instance, "_load_scenario"):
        instance._load_scenario(deepcopy(state), long_context=long_context)
    # A long context puts records of the module into the state, and later calls change them.
    return deepcopy(instance) if long_context else instance


def _public(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if not name.startswith("_")}


def _text(value: Any) -> str:
    if type(value) is dict:
        with suppress(TypeError, ValueError, RecursionError):
            return json.dumps(value)
    return str(value)


def _is_error(value: Any) -> bool:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "error" in value if isinstance(value, dict) else str(value).startswith("Error:")


def _refuse_endless(call: Call) -> None:
    """Such arithmetic holds the interpreter's lock, so no time-out could end it."""
    sizes = [call.arguments.get(name) for name in ("precision", "decimal_places")]
    base, exponent = call.arguments.get("base"), call.arguments.get("exponent")
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        sizes.append(exponent * base.bit_length() // 8)  # at most its digits
    for size in sizes:
        with suppress(TypeError, ValueError):  # the backend says what is wrong with it
            if abs(int(size)) > MOST_DIGITS:  # type: ignore[arg-type]
                raise OverflowError(f"That takes over {MOST_DIGITS} digits.")


def _facts(instance: Any) -> Facts:
    """A folder can be copied into itself, so each container is visited once."""
    facts, seen = Facts(), set[int]()
    waiting: list[tuple[str, Any]] = [("", instance)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, str | int | float | None):
            facts[path, value] += 1
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | set):
                waiting += [(path, item) for item in value]
            elif isinstance(value, dict) or hasattr(value, "__dict__"):
                items = value if isinstance(value, dict) else _public(value)
                # A folder's `parent` leads back up, and is no part of what folders are compared by.
                skipped = None if isinstance(value, dict) else "parent"
                waiting += [(f"{path}/{key}", item) for key, item in items.items() if key != skipped]
            else:
                facts[path, repr(value)] += 1
    return facts
