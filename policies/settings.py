"""Settings of policies and their adapters. They live apart so that reading them imports no torch."""

import re
from dataclasses import dataclass, field
from typing import Any

from reflectgym.errors import InputError, check_address, check_choice, check_range

TINY = "tiny"
ENDPOINT = "endpoint"
TEAM = "team"
SCRIPTED = ("oracle", "random")
BASELINES = ("cot", "react", "reflexion", "rewoo", "chameleon", "bolaa")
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
class PolicySettings:
    name: str = "local"
    temperature: float = 0.0  # in evaluation; 0 is greedy
    max_action_tokens: int = 256
    max_tokens: int = 4096  # of a whole episode
    batch_size: int = 32  # episodes in play at once
    draft_tokens: int = 0  # the most tokens guessed ahead for one pass to check; it changes only the speed
    static_cache: bool = False  # decode in steps of one shape, which a GPU replays as CUDA graphs
    dtype: str = "float32"
    device: str = "auto"
    trust_remote_code: bool = False
    brief: str | None = None  # a file with the task's description and examples; None for the built-in one
    examples: int = 2  # worked examples in a baseline's prompts
    trials: int = 2  # of Reflexion

    def __post_init__(self) -> None:
        check_choice("policy", self.name, ("local", *SCRIPTED, ENDPOINT, *BASELINES, TEAM))
        check_choice("policy.dtype", self.dtype, ("float32", "bfloat16"))
        check_range("policy.temperature", self.temperature, 0, 100)
        check_range("policy.draft_tokens", self.draft_tokens, 0, 256)
        check_range("policy.examples", self.examples, 0)
        for name in ("max_action_tokens", "max_tokens", "batch_size", "trials"):
            check_range(f"policy.{name}", getattr(self, name), 1)


@dataclass
class EndpointSettings:
    url: str | None = None  # such as http://localhost:8000/v1
    model: str | None = None  # its name on the server
    key_variable: str | None = None  # the variable that holds the key; OpenAI's host gets OPENAI_API_KEY
    native_calls: bool = False  # send the tools as `tools`, and earlier calls as `tool_calls`
    limit_field: str = "max_tokens"  # the server's name for policy.max_action_tokens
    timeout: float = 120.0  # seconds for a request
    retries: int = 3
    concurrency: int = 16
    extra: dict[str, Any] = field(default_factory=dict)  # more fields of a request, such as reasoning_effort

    def __post_init__(self) -> None:
        check_choice("endpoint.limit_field", self.limit_field, ("max_tokens", "max_completion_tokens"))
        check_range("endpoint.timeout", self.timeout, 0.001, 86400)
        check_range("endpoint.retries", self.retries, 0, 20)
        check_range("endpoint.concurrency", self.concurrency, 1, 1024)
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
