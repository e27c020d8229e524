"""What makes an examination, and whether several runs sat the same one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reflectgym.masking import mask_settings

Protocol = Mapping[str, Any]

# The model, the rewards and the way of reflecting belong to the method.
PROTOCOL = (
    "env",
    "split",
    "data_fingerprint",
    "tools_fingerprint",
    "tool_retriever",
    "k",
    "candidates",
    "hits",
    "search_only",
    "max_steps",
    "tool_timeout",
    "result_chars",
    "faults",
    "metric",
    "match",
    "decoding",
    "attempts",
    "tasks_trained_on",
)
_INPUTS_OF_THE_EXAM = ("env.", "retriever.")
# An environment's other settings make the examination too, but for those of the method and of training,
# and those for which a fingerprint stands.
_NOT_OF_THE_EXAM = (
    *("name", "reflection", "context", "train_tasks", "weights", "parts"),
    *("data", "hold_out", "corpus", "search_url", "tools", "extra_tools", "pool", "seed", "hops"),
)


def protocol_keys(
    protocols: Collection[Protocol], env_settings: Sequence[Mapping[str, Any]] = ()
) -> list[str]:
    """`PROTOCOL`, what each environment says of its data, its own settings, and the code that they name."""
    described = [key for one in protocols for part in _parts(one) for key in part.get("described", ())]
    settings = [
        key for env in env_settings for part in _parts(env) for key in part if key not in _NOT_OF_THE_EXAM
    ]
    inputs = [
        key for one in protocols for key in one.get("inputs") or () if key.startswith(_INPUTS_OF_THE_EXAM)
    ]
    return list(dict.fromkeys([*PROTOCOL, *described, *settings, *inputs]))


def first_difference(protocols: Mapping[str, Protocol], key: str) -> str | None:
    """Two of the named runs that differ in a key, in words. `inputs.KEY` is any setting's digest."""
    if "." in key:
        # An older run recorded no inputs, which says nothing of what they were.
        recorded = {name: one["inputs"] or {} for name, one in protocols.items() if "inputs" in one}
        values = {name: inputs.get(key.removeprefix("inputs.")) for name, inputs in recorded.items()}
    else:
        values = {
            name: _value(one, key) for name, one in protocols.items() if _speaks_of(one, key, protocols)
        }
    names = list(values)
    if other := next((name for name in names if values[name] != values[names[0]]), None):
        return ", and ".join(f"{name} has {mask_settings(values[name])}" for name in (names[0], other))
    return None


def unchecked_inputs(protocols: Sequence[Protocol]) -> list[str]:
    """The inputs of the examination that some runs recorded, where others recorded none at all."""
    keys = [key for key in protocol_keys(protocols) if key.startswith(_INPUTS_OF_THE_EXAM)]
    return [] if all("inputs" in one for one in protocols) else keys


def _parts(protocol: Protocol) -> list[Protocol]:
    return [protocol, *(protocol.get("parts") or {}).values()]


def _value(protocol: Protocol, key: str) -> Any:
    """A mixture has most keys once for each of its parts."""
    of_parts = {name: part.get(key) for name, part in protocol.get("parts", {}).items()}
    return protocol.get(key, of_parts or None)


def _speaks_of(protocol: Protocol, key: str, protocols: Mapping[str, Protocol]) -> bool:
    """An older run lacks the keys that came later, and is not held to them."""
    if key in PROTOCOL or "inputs" in protocol or any(key in part for part in _parts(protocol)):
        return True
    older = (one for one in protocols.values() if "inputs" not in one)
    return any(key in part for one in older for part in _parts(one))
