"""Translating between actions, whose calls are text, and the OpenAI protocol's `tools` and `tool_calls`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reflectgym.actions import END_THINK, Call, parse_action, with_thought, without_thought, write_action
from reflectgym.episode import ToolSpec

REASONING_FIELDS = ("reasoning_content", "reasoning")
NO_REPLY = "(no reply)"  # many servers refuse an earlier turn that is empty


class NativeCalls:
    """Writes requests and reads replies. With no tools, requests are plain text.

    Native calls in a reply are read either way.
    """

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self.tools = tools
        self._sent_as: dict[str, str] = {}
        for number, spec in enumerate(tools):
            # The protocol allows fewer names than tool documents do, such as no math.factorial.
            safe = re.sub(r"[^A-Za-z0-9_-]", "_", spec.name)[:64]
            taken = safe != spec.name and safe in (*self._sent_as.values(), *(tool.name for tool in tools))
            self._sent_as[spec.name] = f"{safe[:58]}_{number}" if taken else safe

    def request(
        self, turns: Sequence[str], earlier: Mapping[str, Mapping[str, Any]] | None = None
    ) -> dict[str, Any]:
        """Build a request. `earlier` has the server's message for each action, which shows its reasoning."""
        messages: list[dict[str, Any]] = [{"role": "user", "content": turns[0]}]
        for action, observation in zip(turns[1::2], turns[2::2], strict=True):
            messages += self._exchange(action, (earlier or {}).get(action, {}), observation, len(messages))
        functions = [
            {"name": self._sent_as[spec.name], "description": spec.description, "parameters": spec.parameters}
            for spec in self.tools
        ]
        tools = {"tools": [{"type": "function", "function": each} for each in functions]} if functions else {}
        return {"messages": messages, **tools}

    def action(self, message: Mapping[str, Any]) -> str:
        """A server's message as the text of an action. Reasoning that comes apart is its thought."""
        names = {sent: name for name, sent in self._sent_as.items()}
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [Call(names.get(f["name"], f["name"]), _arguments(f.get("arguments"))) for f in functions]
        text = _text(message.get("content") or message.get("refusal"))
        # Some servers leave a call in the text as well.
        if not parse_action(text).calls:
            text = "\n".join(filter(None, [text, write_action(calls=calls)]))
        return with_thought(thought, text) if (thought := reasoning(message)) else text

    def _exchange(
        self, action: str, message: Mapping[str, Any], observation: str, position: int
    ) -> list[dict[str, Any]]:
        if reasoning(message):
            action = action.partition(f"{END_THINK}\n")[2]
        calls = parse_action(action).calls
        if not calls or any(call.name not in self._sent_as for call in calls):
            said = action if action.strip() else NO_REPLY
            return [{"role": "assistant", "content": said}, {"role": "user", "content": observation}]
        ids = [f"call{position:03}{index:02}" for index in range(len(calls))]
        functions = [{"name": self._sent_as[c.name], "arguments": json.dumps(c.arguments)} for c in calls]
        # Every call needs a reply, and a step has one observation for all of them.
        replies = [*["The results follow together."] * (len(calls) - 1), observation]
        return [
            {
                "role": "assistant",
                "content": _before_calls(action),
                # A server that reasons between calls wants that reasoning back, where it gave it.
                **{name: message[name] for name in REASONING_FIELDS if message.get(name)},
                "tool_calls": [
                    {"id": id_, "type": "function", "function": function}
                    for id_, function in zip(ids, functions, strict=True)
                ],
            },
            *({"role": "tool", "tool_call_id": i, "content": r} for i, r in zip(ids, replies, strict=True)),
        ]


def reasoning(message: Mapping[str, Any]) -> str:
    """The thought that a server gives apart from the reply: in a field, or as parts of the content."""
    content = message.get("content")
    parts = [_text(part.get("thinking")) for part in content] if isinstance(content, list) else []
    fields = (message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str))
    return next(filter(None, fields), "".join(parts)).strip()


def _text(content: Any) -> str:
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


def _before_calls(action: str) -> str:
    """The text before an action's calls. A call that is drafted inside the thought doesn't count."""
    said = without_thought(action)
    thought = action.rstrip().removesuffix(said) if said != action and action.rstrip().endswith(said) else ""
    return (thought + said.partition("<tool_call")[0]).strip()


def _arguments(text: Any) -> Any:
    """Parse a call's arguments. Invalid JSON is passed on as it is, for the environment to report."""
    try:
        return json.loads(text or "{}")
    except (ValueError, TypeError, RecursionError):
        return text
