"""Between actions, whose calls are text, and the `tools` and `tool_calls` of the OpenAI protocol."""

import json
import re
from collections.abc import Sequence
from typing import Any

from reflectgym.actions import Call, parse_action, write_action
from reflectgym.episode import ToolSpec


class NativeCalls:
    """With no tools, requests are plain text. Native calls in a reply are read either way."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self.tools = tools
        self._sent_as: dict[str, str] = {}
        for number, spec in enumerate(tools):
            # The protocol allows fewer names than tool documents do, such as no math.factorial.
            safe = re.sub(r"[^A-Za-z0-9_-]", "_", spec.name)[:64]
            taken = safe != spec.name and safe in (*self._sent_as.values(), *(tool.name for tool in tools))
            self._sent_as[spec.name] = f"{safe[:58]}_{number}" if taken else safe

    def request(self, turns: Sequence[str]) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": turns[0]}]
        for action, observation in zip(turns[1::2], turns[2::2], strict=True):
            messages += self._exchange(action, observation, len(messages))
        functions = [
            {"name": self._sent_as[spec.name], "description": spec.description, "parameters": spec.parameters}
            for spec in self.tools
        ]
        tools = {"tools": [{"type": "function", "function": each} for each in functions]} if functions else {}
        return {"messages": messages, **tools}

    def action(self, message: Any) -> str:
        names = {sent: name for name, sent in self._sent_as.items()}
        calls = [
            Call(names.get(call.function.name, call.function.name), _arguments(call.function.arguments))
            for call in message.tool_calls or ()
        ]
        text = message.content or ""
        # Some servers leave a call in the text as well.
        return (
            text if parse_action(text).calls else "\n".join(filter(None, [text, write_action(calls=calls)]))
        )

    def _exchange(self, action: str, observation: str, position: int) -> list[dict[str, Any]]:
        calls = parse_action(action).calls
        if not calls or any(call.name not in self._sent_as for call in calls):
            return [{"role": "assistant", "content": action}, {"role": "user", "content": observation}]
        ids = [f"call{position:03}{index:02}" for index in range(len(calls))]
        functions = [{"name": self._sent_as[c.name], "arguments": json.dumps(c.arguments)} for c in calls]
        # Every call needs a reply, and a step has one observation for all of them.
        replies = [*["The results follow together."] * (len(calls) - 1), observation]
        return [
            {
                "role": "assistant",
                "content": action.partition("<tool_call")[0].strip(),
                "tool_calls": [
                    {"id": id_, "type": "function", "function": function}
                    for id_, function in zip(ids, functions, strict=True)
                ],
            },
            *({"role": "tool", "tool_call_id": i, "content": r} for i, r in zip(ids, replies, strict=True)),
        ]


def _arguments(text: Any) -> Any:
    """What is no JSON is passed on, for the environment to say so."""
    try:
        return json.loads(text or "{}")
    except (ValueError, TypeError, RecursionError):
        return text
