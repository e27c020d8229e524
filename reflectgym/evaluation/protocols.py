"""Which keys of a protocol must agree for runs to be compared, and whether they do."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from reflectgym.masking import mask_settings

# Environments and policies add keys of their own, so a protocol is read here as a plain mapping.
Protocol = Mapping[str, Any]


class Agree(Enum):
    """When runs must agree in a key."""

    ALWAYS = auto()
    FOR_ONE_MODEL = auto()
    """In a table that shows one model under several methods."""
    NEVER = auto()


# What runs must share for their scores to be compared. The rewards and the way of reflecting belong to the
# method. An environment's setting that is not named here must always agree.
COMPARABLE = {
    "env": Agree.ALWAYS,
    "split": Agree.ALWAYS,
    "data_fingerprint": Agree.ALWAYS,
    "tools_fingerprint": Agree.ALWAYS,
    "tool_retriever": Agree.ALWAYS,
    "k": Agree.ALWAYS,
    "candidates": Agree.ALWAYS,
    "hits": Agree.ALWAYS,
    "search_only": Agree.ALWAYS,
    "max_steps": Agree.ALWAYS,
    "tool_timeout": Agree.ALWAYS,
    "result_chars": Agree.ALWAYS,
    "result_tokens": Agree.ALWAYS,
    "strict_turns": Agree.ALWAYS,
    "faults": Agree.ALWAYS,
    "system_prompt": Agree.ALWAYS,  # A run that lacks it had the built-in prompt.
    "metric": Agree.ALWAYS,
    "match": Agree.ALWAYS,
    "decoding": Agree.ALWAYS,
    "attempts": Agree.ALWAYS,
    "tasks_trained_on": Agree.ALWAYS,
    "model": Agree.FOR_ONE_MODEL,
    "corpus_fingerprint": Agree.FOR_ONE_MODEL,
    "retriever": Agree.FOR_ONE_MODEL,
    "inputs.model": Agree.FOR_ONE_MODEL,
    # These settings of an environment belong to the method or to training.
    **dict.fromkeys(("name", "reflection", "context", "train_tasks", "weights", "parts"), Agree.NEVER),
    "tokenizer": Agree.NEVER,  # Each model counts in its own tokens.
    # A fingerprint stands for these.
    **dict.fromkeys(("data", "hold_out", "corpus", "search_url", "tools", "extra_tools"), Agree.NEVER),
    **dict.fromkeys(("pool", "seed", "hops", "categories", "train_sets", "test_sets"), Agree.NEVER),
}
# The code and the files behind these settings must agree too.
_CHECKED_INPUTS = ("env.", "retriever.")


def protocol_keys(
    protocols: Collection[Protocol],
    env_settings: Sequence[Mapping[str, Any]] = (),
    for_one_model: bool = False,
) -> list[str]:
    """The keys that these runs must agree in.

    They are those of `COMPARABLE`, what each environment says of its data, the environments' own settings,
    and the digests of the code that those name.
    """
    described = [key for one in protocols for part in _parts(one) for key in part.get("described", ())]
    settings = [
        key
        for env in env_settings
        for part in _parts(env)
        for key in part
        if COMPARABLE.get(key) is not Agree.NEVER
    ]
    inputs = [key for one in protocols for key in one.get("inputs") or () if key.startswith(_CHECKED_INPUTS)]
    wanted = (Agree.ALWAYS, Agree.FOR_ONE_MODEL) if for_one_model else (Agree.ALWAYS,)
    listed = [key for key, when in COMPARABLE.items() if when in wanted]
    return list(dict.fromkeys([*listed, *described, *settings, *inputs]))


def first_difference(protocols: Mapping[str, Protocol], key: str) -> str | None:
    """Two of the named runs that differ in a key, in words. `inputs.KEY` is any setting's digest."""
    if "." in key:
        # An older run recorded no inputs, which says nothing of what they were.
        recorded = {name: one["inputs"] or {} for name, one in protocols.items() if "inputs" in one}
        values = {name: inputs.get(key.removeprefix("inputs.")) for name, inputs in recorded.items()}
    else:
        values = {
            name: _value(one, key) for name, one in protocols.items() if _is_held_to(one, key, protocols)
        }
    names = list(values)
    if other := next((name for name in names if values[name] != values[names[0]]), None):
        if "." in key:
            return f"{names[0]} and {other} have other code or files behind it"
        return ", and ".join(f"{name} has {mask_settings(values[name])}" for name in (names[0], other))
    return None


def unchecked_inputs(protocols: Sequence[Protocol]) -> list[str]:
    """The inputs that must agree but can't be checked, because some runs recorded no inputs at all."""
    keys = [key for key in protocol_keys(protocols) if key.startswith(_CHECKED_INPUTS)]
    return [] if all("inputs" in one for one in protocols) else keys


def _parts(protocol: Protocol) -> list[Protocol]:
    return [protocol, *(protocol.get("parts") or {}).values()]


def _value(protocol: Protocol, key: str) -> Any:
    """A key's value. A mixture has most keys once for each of its parts."""
    of_parts = {name: part.get(key) for name, part in protocol.get("parts", {}).items()}
    return protocol.get(key, of_parts or None)


def _is_held_to(protocol: Protocol, key: str, protocols: Mapping[str, Protocol]) -> bool:
    """An older run lacks the keys that came later, and is not held to them."""
    if COMPARABLE.get(key) is Agree.ALWAYS or "inputs" in protocol:
        return True
    if any(key in part for part in _parts(protocol)):
        return True
    older = (one for one in protocols.values() if "inputs" not in one)
    return any(key in part for one in older for part in _parts(one))
