"""What a model server means by a refusal. Servers agree on no codes, so their wording is read."""

import re
from collections.abc import Iterable

_OVERFLOW = re.compile(
    "|".join(
        (
            r"context[ _-]?(?:length|window|size|limit)",  # OpenAI, vLLM, SGLang, llama.cpp, LM Studio
            r"max(?:imum)?[ _](?:model|seq(?:uence)?|prompt|input)[ _]len",  # vLLM, MLX, xAI
            r"`inputs` (?:tokens \+|must have less than)",  # TGI
            r"exceeds? (?:the )?max(?:imum)?[ _](?:allowed length|number of tokens|num_tokens)",
            r"(?:prompt|input|conversation)(?: is| was)? too long",  # Anthropic, Bedrock, Ollama
            r"too many (?:input )?tokens|(?:model|exceeds?(?: the)?) token limit|input tokens exceed",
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
_UNSUPPORTED = re.compile(
    r"unsupported|n[o']t (?:be )?(?:support|permitted|allowed)|unrecogni[sz]ed|unknown (?:name|field|param)"
    r"|extra_forbidden|deprecated|only (?:the default|be set|[\d.]+ is)",
    re.IGNORECASE,
)


def is_overflow(message: str) -> bool:
    """Whether the prompt, with the new tokens that were asked for, is more than the server's context."""
    return bool(_OVERFLOW.search(message))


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
