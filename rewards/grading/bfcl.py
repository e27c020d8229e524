"""The Berkeley Function Calling Leaderboard's rule for Python calls, with its quirks.

A function is a BFCL document as published. `accepted` lists the values that each parameter may take.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reflectgym.actions import Call

OMITTED = ""  # among accepted values, it says that the parameter may be left out
TYPES: dict[str, type] = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
}
_FOLDING = str.maketrans("'", '"', " ,./-_*^")


@dataclass(frozen=True)
class GoldCall:
    """A labelled call, with the values that are accepted for each argument."""

    name: str
    schema: Mapping[str, Any]
    accepted: Mapping[str, list[Any]]

    def accepts(self, call: Call) -> bool:
        """Whether the official rule takes this call for the gold one."""
        given, properties = call.arguments, self.schema["properties"]
        return (
            call.name == self.name
            and all(name in given for name in self.schema.get("required", ()))
            and _omits_only_what_it_may(given, self.accepted)
            and all(name in properties and name in self.accepted for name in given)
            and all(
                _value_passes(value, properties[name], self.accepted[name]) for name, value in given.items()
            )
        )

    def example(self) -> Call:
        """A call that passes, unless the label contradicts its function."""
        arguments = {}
        for name, accepted in self.accepted.items():
            if OMITTED in accepted and name not in self.schema.get("required", ()):
                continue
            values = [_one_form(value) for value in sorted(accepted, key=lambda value: value == OMITTED)]
            values += accepted  # where the rule compares a dict whole, its values are no lists of choices
            schema = self.schema["properties"].get(name)
            passing = [value for value in values if schema and _value_passes(value, schema, accepted)]
            if values:
                arguments[name] = (passing or values)[0]
        return Call(self.name, arguments)


def pair_calls(calls: Sequence[Call], golds: Sequence[GoldCall]) -> dict[int, int]:
    """Each matched call's gold call, by position. Officially, each gold call takes the first that fits."""
    pairs: dict[int, int] = {}
    for number, gold in enumerate(golds):
        fitting = (index for index, call in enumerate(calls) if index not in pairs and gold.accepts(call))
        if (first := next(fitting, None)) is not None:
            pairs[first] = number
    return pairs


def passes(calls: Sequence[Call], golds: Sequence[GoldCall]) -> bool:
    """With no gold calls this is an irrelevance task, which passes unless a call can be read."""
    if not golds:
        return all(call.problem for call in calls)
    return len(calls) == len(golds) == len(pair_calls(calls, golds))


def _value_passes(value: Any, schema: Mapping[str, Any], accepted: list[Any]) -> bool:
    kind = TYPES[schema["type"]]
    item_kind = TYPES[schema["items"]["type"]] if kind is list else None
    if kind is float and type(value) is int:
        if value.bit_length() > 1023:
            return False
        value = float(value)
    label_kind = _label_kind(accepted)
    if type(value) not in (kind, label_kind):
        return False
    if item_kind and type(value) is list and not any(_items_fit(value, item_kind, one) for one in accepted):
        return False
    if label_kind not in (kind, None):
        return value in accepted  # a label of another type names a variable, and is compared as it stands
    if kind is dict:
        return any(_dict_passes(value, one) for one in accepted)
    if item_kind is dict:
        return any(len(value) == len(one) and all(map(_dict_passes, value, one)) for one in _lists(accepted))
    if kind is list:
        return any(list(map(_folded, value)) == list(map(_folded, one)) for one in _lists(accepted))
    return _folded(value) in map(_folded, accepted)


def _label_kind(accepted: list[Any]) -> type | None:
    return next((type(value) for value in accepted if value != OMITTED), None)


def _items_fit(items: list[Any], kind: type, label: Any) -> bool:
    return not isinstance(label, list) or all(type(item) in (kind, _label_kind(label)) for item in items)


def _lists(accepted: list[Any]) -> list[Any]:
    """Where a list may be left out, the empty list passes too."""
    return [value for value in accepted if isinstance(value, list | str)]


def _dict_passes(value: Any, accepted: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(accepted, dict)
        and _omits_only_what_it_may(value, accepted)
        and all(_folded(item) in map(_folded, _choices(accepted.get(key))) for key, item in value.items())
    )


def _omits_only_what_it_may(given: Mapping[str, Any], accepted: Mapping[str, Any]) -> bool:
    return all(name in given or OMITTED in _choices(values) for name, values in accepted.items())


def _choices(values: Any) -> Any:
    return values if isinstance(values, list | str) else ()


def _folded(value: Any) -> Any:
    return value.translate(_FOLDING).lower() if isinstance(value, str) else value


def _one_form(label: Any) -> Any:
    """A dict in a label holds a list of accepted values under each key."""
    if isinstance(label, list):
        return [_one_form(item) for item in label]
    if isinstance(label, dict) and all(isinstance(values, list) and values for values in label.values()):
        return {key: values[0] for key, values in label.items() if OMITTED not in values}
    return label
