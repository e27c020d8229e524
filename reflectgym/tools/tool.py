"""A tool that can run: its document, and the function behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reflectgym.episode import ToolSpec


@dataclass(frozen=True)
class Tool:
    """A tool that can run. `tool_from_function` makes one of a typed function."""

    spec: ToolSpec
    """The document that the policy reads."""
    function: Callable[..., Any]
    """Takes the arguments by keyword, and returns text, a JSON value or a `ToolResult`."""


@dataclass(frozen=True)
class ToolResult:
    """What a tool returns when its text alone doesn't say which needs it meets."""

    text: str
    """What the policy is shown."""
    evidence: tuple[str, ...] = ()
    """The keys that this result carries. It meets each need whose `evidence` is among them."""
