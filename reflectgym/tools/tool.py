"""A tool that can run: its document, and the function behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reflectgym.episode import ToolSpec


@dataclass(frozen=True)
class Tool:
    spec: ToolSpec
    function: Callable[..., Any]  # takes the call's arguments by keyword


@dataclass(frozen=True)
class ToolResult:
    """What a tool returns when its text alone doesn't say which needs it meets."""

    text: str
    evidence: tuple[str, ...] = ()
