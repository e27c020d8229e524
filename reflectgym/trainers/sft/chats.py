"""`warmup.data`: the user's own chats, or a run's episodes, as examples for the warm start."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from reflectgym.actions import Call, write_action
from reflectgym.envs.data.env import text_key
from reflectgym.errors import InputError
from reflectgym.evaluation.episodes import episode_from_row
from reflectgym.inference.tokens import Segment, TokenSequence, chains, merged
from reflectgym.io.files import read_records
from reflectgym.progress import note, warn

if TYPE_CHECKING:
    from reflectgym.policies.local import LocalPolicy

_LISTS = ("messages", "conversations", "conversation")
_WRITES = {
    **dict.fromkeys(("assistant", "gpt", "model"), True),
    **dict.fromkeys(("user", "human", "system", "developer", "tool", "function", "observation"), False),
}
_RESULTS = ("tool", "function", "observation")


@dataclass(frozen=True)
class Chats:
    """Conversations whose turns alternate, from the user's to the assistant's."""

    path: Path
    kind: str
    """Where they came from, for the protocol."""
    turns: list[list[str]]
    tasks: list[tuple[str, str]]
    """An id and a key for each question that they may hold."""

    def examples(self, policy: "LocalPolicy") -> list[list[TokenSequence]]:
        """Each chat as the policy would have read and written it. One that is too long is left out."""
        chat, made = policy.chat, []
        for turns in self.turns:
            context, segments = chat.opening(turns[0]), []
            for written, following in zip(turns[1::2], [*turns[2::2], ""], strict=True):
                segments.append(Segment(context, reply := chat.reply(written)))
                context = context + reply + chat.continuation(reply, following)
            made.append([merged(chain) for chain in chains(segments)])
        fitting = [one for one in made if len(one[0].ids) <= policy.max_tokens]
        if len(fitting) < len(made):
            message = (
                f"{len(made) - len(fitting)} of the {len(made)} chats in {self.path} have over "
                f"{policy.max_tokens} tokens, and can't be trained on. See policy.max_tokens."
            )
            if not fitting:
                raise InputError(message)
            warn(message)
        return fitting


def read_chats(path: Path, successes_only: bool) -> Chats:
    """Read a file of chats or of episodes, or the episodes of a run.

    Raises:
        InputError: A row is neither, or there is nothing to train on.
    """
    file = path / "episodes.jsonl" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"warmup.data={path} is neither a file nor a run with episodes.")
    turns, tasks, kinds = [], {}, set()
    rows = read_records(file, fields=(*_LISTS, "steps"))
    for number, row in enumerate(map(_lowered, rows), 1):
        try:
            if is_episode := "steps" in row and "task" in row:
                episode = episode_from_row(row)
                if (
                    episode.error
                    or not episode.steps
                    or (successes_only and not episode.metrics.get("success"))
                ):
                    continue
                pairs = (text for step in episode.steps for text in (step.action.text, step.observation))
                turns.append([episode.prompt, *pairs][:-1])
                tasks[text_key(episode.task.question)] = episode.task.id
            else:
                turns.append(_turns(row))
                tasks |= dict.fromkeys(map(text_key, _questions(turns[-1][::2])), f"{file.name}:{number}")
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            cause = "it is no whole episode" if isinstance(error, ValidationError) else error
            raise InputError(f"Row {number} of {file} can't be trained on: {cause}.") from error
        kinds.add("a run's episodes" if is_episode else "the user's chats")
    if not turns:
        raise InputError(
            f"No episode of {file} succeeded. To take them even so, set warmup.successes_only=false."
        )
    if len(turns) < len(rows):
        note(f"{len(turns)} of the {len(rows)} episodes in {file} are trained on. The rest did not succeed.")
    return Chats(file, " and ".join(sorted(kinds)), turns, [(id_, key) for key, id_ in tasks.items()])


def _lowered(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in row.items()}


def _turns(row: Mapping[str, Any]) -> list[str]:
    """Our prompts have no system or tool role, so neighbouring messages of one side are joined."""
    messages = next((row[name] for name in _LISTS if row.get(name)), None)
    if not isinstance(messages, list):
        raise ValueError('it has no "messages", a list of {"role": …, "content": …}')
    turns: list[str] = []
    for message in map(_lowered, messages):
        role = str(message.get("role") or message.get("from")).strip().lower()
        if role not in _WRITES:
            raise ValueError(f"the role {role} is not one of system, user, assistant and tool")
        if _WRITES[role] and not turns:
            raise ValueError("it starts with the assistant")
        text = ("Result: " if role in _RESULTS else "") + _text(message)
        if len(turns) % 2 == _WRITES[role]:
            turns.append(text)
        else:
            turns[-1] += f"\n{text}"
    turns = turns[: len(turns) // 2 * 2]
    if not any(map(str.strip, turns[1::2])):
        raise ValueError("the assistant says nothing in it")
    if not all(map(str.strip, turns)):
        raise ValueError("one of its turns has no content")
    return turns


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or message.get("value") or ""
    if isinstance(content, list):
        if any(part.get("text") is None for part in content):
            raise ValueError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError("a message's content is not text")
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        calls.append(
            Call(function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)
        )
    return "\n".join(filter(None, [content, write_action(calls=calls)]))


def _questions(said: Sequence[str]) -> Iterator[str]:
    """A chat doesn't mark its question. It may be a whole turn, or any line or ending of the first."""
    yield from said
    lines = said[0].splitlines()
    for text in [*lines, *("\n".join(lines[start:]) for start in range(max(0, len(lines) - 20), len(lines)))]:
        yield from filter(str.strip, (text, re.sub(r"(?is)^.*?\b(task|question|q):", "", text)))
