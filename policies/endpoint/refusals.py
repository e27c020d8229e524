"""What a model server means by a refusal. The status decides first, and then the wording."""

import re
from collections.abc import Iterable
from typing import Literal

BAD_REQUEST = (400, 413, 422)

_OVERFLOW = re.compile(
    "|".join(
        (
            r"context[ _-]?(?:length|window|size|limit)",  # OpenAI, vLLM, SGLang, llama.cpp, LM Studio
            r"max(?:imum)?[ _](?:model|seq(?:uence)?|prompt|input)[ _]len",  # vLLM, MLX, xAI
            r"`inputs` (?:tokens \+|must have less than)",  # TGI
            r"exceeds? (?:the )?max(?:imum)?[ _](?:allowed length|number of tokens|num_tokens)",
            r"(?:prompt|input|conversation)(?: is| was)? too long",  # Anthropic, Bedrock, Ollama
            r"too many input tokens|too many tokens: (?:total|size)",  # Bedrock, Cohere
            r"(?:model|exceeds?(?: the)?) token limit|input tokens exceed",
            r"reduce the length of the (?:messages|prompt|input)",  # Groq, Cerebras
            r"string_above_max_length|range of input length|(?:entity|payload) too large",
        )
    ),
    re.IGNORECASE,
)
_OWN_OUTPUT = re.compile(
    "|".join(
        (
            r"content[ _-]?(?:filter|policy|management)|ResponsibleAIPolicy|data_inspection_failed",
            r"(?:was|been) flagged|content exists risk",
            r"tool_use_failed|malformed_function_call|model produced invalid",
            r"(?:error parsing|failed to parse|failed to generate a) tool[ _]call",
            r"HarmonyError|while expecting start token|unexpected tokens remaining in message header",
        )
    ),
    re.IGNORECASE,
)
# Only these exact words make the status 500 the policy's failure.
_SURE_OVERFLOW = re.compile(
    r"exceeds the available context size|exceed_context_size_error"  # llama.cpp
    r"|maximum context length is \d|is longer than the maximum model length"  # vLLM
    r"|context_length_exceeded"  # OpenAI
)
_SURE_OWN_OUTPUT = re.compile(
    r"error parsing tool call|tool_use_failed|The model produced invalid content"  # Ollama, Groq, OpenAI
    r"|while expecting start token|[Uu]nexpected tokens remaining in message header"  # vLLM
)
_BUSY = re.compile(
    r"throttl|rate[ _-]?limit|too many requests|overloaded|unavailable|please wait|(?:try again|retry) later"
    r"|tokens per (?:min|hour|day)|timed out",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"unsupported|n[o']t (?:be )?(?:support|permitted|allowed)|unrecogni[sz]ed|unknown (?:name|field|param)"
    r"|extra_forbidden|deprecated|only (?:the default|be set|[\d.]+ is)",
    re.IGNORECASE,
)


def policy_failure(status: int | None, message: str) -> Literal["overflow", "rejected"] | None:
    """Whether the context is full, or the server rejects what its model wrote. None for any other refusal."""
    if status == 403:  # OpenRouter's moderation
        return "rejected" if "input was flagged" in message else None
    if status not in (*BAD_REQUEST, 500):
        return None
    if _SURE_OWN_OUTPUT.search(message):
        return "rejected"
    if _SURE_OVERFLOW.search(message):
        return "overflow"
    if status == 500 or is_busy(status, message):
        return None
    if rejects_output(message):
        return "rejected"
    return "overflow" if status == 413 or _OVERFLOW.search(message) else None


def is_busy(status: int | None, message: str) -> bool:
    """Whether this is an outage under the status of a bad request, as some gateways report one."""
    return status in BAD_REQUEST and bool(_BUSY.search(message))


def is_out_of_new_tokens(message: str) -> bool:
    """Some servers refuse a reply that ran out of tokens while it thought, where others give it cut."""
    return "output limit was reached" in message


def rejects_output(message: str) -> bool:
    """Whether a content filter stopped the episode, or the server couldn't read what its model wrote."""
    return bool(_OWN_OUTPUT.search(message))


def unsupported_fields(message: str, fields: Iterable[str]) -> list[str]:
    """Those of the request's fields that the server says it doesn't take."""
    if not _UNSUPPORTED.search(message):
        return []
    # A validation error may quote the whole request, where each field stands before its number.
    return [name for name in fields if re.search(rf"""\b{name}\b(?!\\?["']: ?\d)""", message)]
