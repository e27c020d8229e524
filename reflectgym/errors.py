"""Errors whose message is meant for the user: it names the cause and the remedy."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from urllib.parse import urlsplit


class ReflectGymError(Exception):
    """The command line prints these as one message, with no traceback."""


class InputError(ReflectGymError, ValueError):
    """A file, a setting or a model that can't be used."""


class RewardError(ReflectGymError):
    """A reward module raised, or returned something that is not a score."""


class ServiceError(ReflectGymError):
    """A service behind a tool is down. The episode is reported as an error, and is not scored."""


class ToolError(Exception):
    """Raised by a tool to tell the policy what was wrong with its call."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing when none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def check_choice(setting: str, value: object, choices: Collection[str]) -> None:
    """Check that a setting has one of its allowed values.

    Args:
        setting: The key to name in the message, such as `env.level`.
        value: The value that was given.
        choices: The allowed values.

    Raises:
        InputError: The value is not allowed. The message offers the nearest choice.
    """
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise InputError(f"{setting}={value} is not one of: {', '.join(choices)}.{hint}")


def check_range(setting: str, value: float, low: float, high: float = float("inf")) -> None:
    """Raise `InputError` unless a setting is from `low` to `high`."""
    if not low <= value <= high:
        allowed = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise InputError(f"{setting}={value} must be {allowed}.")


def check_address(setting: str, url: str, example: str, hint: str = "") -> None:
    """Settings are saved with a run, so an address may hold no secret. Nor does the message repeat one."""
    try:
        parts = urlsplit(url)
        named = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        plain = named and not (parts.query or "@" in parts.netloc)
    except ValueError:
        plain = False
    if not plain:
        raise InputError(f"{setting} must be such as {example}, with no password or query.{hint}")


MOST_NAMED = 5


def list_weights(keys: Iterable[str]) -> str:
    """The first few by name, and a count of the rest."""
    names = sorted(set(keys))
    rest = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + rest
