"""Recognising a call that a model wrote in the form that it was tuned on, and not in the action grammar."""

import re
from collections.abc import Iterable

from reflectgym.actions import without_thought

_NAME = r"[\w.-]{1,100}"
_NAMED = r"""["'](?:name|tool_name|tool|function)["']\s*:\s*"""
_GIVEN = r"""["'](?:arguments|parameters|args)["']\s*:"""
# These are calls whichever function they name.
_FORMS = (
    r"<function[= ]|<arg_key>|<function_calls?>|<(?:\w{1,20}:)?invoke name=",  # Qwen, GLM, Olmo, MiniMax
    r"<\|python_(?:tag|start)\|>",  # Llama
    r"\[TOOL_CALLS\]|\w\[ARGS\]|\[TOOL_REQUEST\]|\bfunctools\[",  # Mistral, Phi
    r"<.tool.calls?.begin.>|<.DSML.",  # DeepSeek, Kimi
    r"\bto=functions\.",  # gpt-oss
    r"<\|tool_call(?:_start)?\|?>|<start_function_call>|```tool_(?:code|call)",  # Gemma, Granite, LFM
    r"<\|START_ACTION\|>|<TOOLCALL>|<\|action_start\|>",  # Command, Nemotron, InternLM
    rf"""{_NAMED}["']{_NAME}["']\s*,\s*{_GIVEN}""",  # bare JSON
    rf"\[\s*{_NAME}\(\s*\w+\s*=",  # a Python list
)


def holds_call(text: str, functions: Iterable[str]) -> bool:
    """Whether a reply makes a call, well formed or not. To draft one, or to name one in prose, is no call."""
    # Many models are tuned on names that have no dots.
    spelt = {re.escape(form) for name in functions for form in (name, name.replace(".", "_"))}
    name = f"(?:functions\\.)?(?:{'|'.join(sorted(spelt)) or '(?!)'})"
    of_these = (
        rf"""{_NAMED}["']{name}["']""",
        rf"""\{{\s*["']{name}["']\s*:\s*\{{""",
        rf"<tool_call>\s*{name}(?![\w.])",
        rf"\[\s*{name}\(",
        rf"(?:^|>)[ \t`]*{name}(?:\((?:.{{0,1000}}\))?[ \t`;]*+(?:$|<)|\s*\{{\s*[\"}}])",
        rf"^Action: *{name} *$",
    )
    return bool(re.search("|".join((*_FORMS, *of_these)), without_thought(text), re.MULTILINE))
