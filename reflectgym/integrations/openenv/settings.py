"""The settings of `reflectgym serve`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from reflectgym.settings import Positive, Section


@dataclass
class ServeSettings(Section):
    """Where the server listens, what it offers, and its limits."""

    section: ClassVar[str] = "serve"

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port. 0 takes a free one."""
    split: Annotated[str, Field(min_length=1)] = "train"
    """The split to serve."""
    max_sessions: Positive = 256
    """The most clients at once."""
    idle_seconds: Annotated[float, Field(ge=0.1, le=1e7)] = 600.0
    """How long a client may send nothing before its session is closed."""
    max_message_bytes: Annotated[int, Field(ge=1000, le=2**30)] = 16_000_000
    """The size of the largest message. The default holds any action that the loop reads."""
