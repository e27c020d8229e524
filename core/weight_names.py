"""Naming a model's weights in a message."""

from collections.abc import Iterable

MOST_NAMED = 5


def list_weights(keys: Iterable[str]) -> str:
    """The first few by name, and a count of the rest."""
    names = sorted(set(keys))
    rest = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + rest
