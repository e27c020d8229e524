"""Settings of policies and model servers. They live apart so that reading them imports no torch."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field

from reflectgym.errors import InputError, check_address
from reflectgym.inference.settings import InferenceSettings
from reflectgym.settings import Count, Positive, Section

Scripted = Literal["oracle", "random"]
Baseline = Literal["cot", "react", "reflexion", "rewoo", "chameleon", "bolaa"]

TINY = "tiny"
ENDPOINT = "endpoint"
TEAM = "team"
SCRIPTED: tuple[str, ...] = get_args(Scripted)
BASELINES: tuple[str, ...] = get_args(Baseline)
# Fields of a request that `endpoint.extra` may not hold, each with the setting that fills it.
_OWN_FIELDS = {
    "model": "endpoint.model",
    "messages": "env",
    "tools": "endpoint.native_calls",
    "temperature": "policy.temperature",
    "max_tokens": "policy.max_action_tokens",
    "max_completion_tokens": "policy.max_action_tokens",
    "seed": "seed",
    "n": "eval.attempts",
}


@dataclass
class _Named:
    """A dataclass takes the fields of its last base first, so this puts `name` before the model's."""

    name: Literal["local", Scripted, "endpoint", Baseline, "team"] = "local"
    """What chooses the actions: a local model, a scripted policy, a server, a baseline or a team."""


@dataclass
class PolicySettings(InferenceSettings, _Named):
    """Which policy plays, and how its model is loaded and sampled from."""

    brief: str | None = None
    """A file with the task's description and worked examples. By default it is the built-in one."""
    examples: Count = 2
    """How many worked examples a baseline's prompts show."""
    trials: Positive = 2
    """How many trials Reflexion gets."""


@dataclass
class EndpointSettings(Section):
    """An OpenAI-compatible server, and the model on it."""

    section: ClassVar[str] = "endpoint"

    url: str | None = None
    """The server's address, such as `http://localhost:8000/v1`."""
    model: str | None = None
    """The model's name on the server."""
    key_variable: str | None = None
    """The environment variable that holds the key. For OpenAI's own host it is `OPENAI_API_KEY`."""
    native_calls: bool = False
    """Whether to send the tools as `tools`, and earlier calls as `tool_calls`."""
    limit_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The server's name for `policy.max_action_tokens`."""
    timeout: Annotated[float, Field(ge=0.001, le=86400)] = 120.0
    """The most seconds that a request may take."""
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """How often a request is sent again after a time-out, a rate limit or a server error."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 16
    """How many episodes are in play at once."""
    extra: dict[str, Any] = field(default_factory=dict)
    """More fields for each request, such as `reasoning_effort`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if name := next((name for name in self.extra if name in _OWN_FIELDS), None):
            raise InputError(f"endpoint.extra.{name} can't be set. It follows from {_OWN_FIELDS[name]}=.")
        if "stream" in self.extra:
            raise InputError("Replies are read whole. Take endpoint.extra.stream out.")
        # Settings are saved with a run, so none may hold a key. Nor do these messages repeat one.
        if self.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise InputError("endpoint.key_variable is the name of an environment variable, in capitals.")
        if self.url is not None:
            hint = " A key goes in the variable that endpoint.key_variable names."
            check_address("endpoint.url", self.url, "http://localhost:8000/v1", hint)
