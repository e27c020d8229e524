"""What a check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One line of the report. A problem would stop or spoil the run, and a warning might."""

    topic: str
    text: str
    level: Literal["ok", "warning", "problem"] = "ok"
    remedy: str = ""
