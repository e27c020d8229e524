"""Agents as generators: one yields what to ask a model, and is sent the reply. The model batches them."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.policies.rollout import DEFAULT_ADAPTER, Segment


@dataclass(frozen=True)
class Ask:
    turns: tuple[str, ...]  # the user's and the assistant's by turns, the user's first and last
    adapter: str = DEFAULT_ADAPTER
    tools: tuple[ToolSpec, ...] = ()  # where the reply is an action, for a server's native calls
    step: int = 0  # of the episode


Dialogue = Generator[Ask, str, None]
OnDone = Callable[[int, list[Segment]], object]  # is given a dialogue's index, and what the model wrote


class OutOfTokens(InputError):
    def __init__(self, length: int, limit: int) -> None:
        super().__init__(f"A prompt has {length} tokens, and the limit is {limit}. Raise policy.max_tokens.")


class ChatModel(Protocol):
    def converse(self, dialogues: Sequence[Dialogue], seed: int, on_done: OnDone) -> None:
        """Run each dialogue to its end. An ask that can't be answered is thrown into it as an error."""
        ...

    def at_temperature(self, temperature: float) -> "ChatModel": ...

    def describe(self) -> dict[str, Any]: ...


def few_shot(instruction: str, shots: Sequence[Sequence[str]], turns: Sequence[str]) -> tuple[str, ...]:
    """Examples stand as earlier turns, which small models follow better than quoted text."""
    first, *rest = (turn for part in (*shots, turns) for turn in part)
    return (f"{instruction}\n{first}", *rest)


def whole_replies(model: ChatModel, asks: Sequence[Ask], seed: int) -> list[tuple[str, bool]]:
    """Each ask's reply, and whether it ended before its tokens ran out."""
    replies, written = [""] * len(asks), dict[int, list[Segment]]()

    def dialogue(index: int) -> Dialogue:
        replies[index] = yield asks[index]

    model.converse([dialogue(index) for index in range(len(asks))], seed, written.__setitem__)
    return [(reply, not written[index][0].cut) for index, reply in enumerate(replies)]
