"""Agents as generators: one yields what to ask a model, and is sent the reply. The model batches them."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from reflectgym.actions import without_thought
from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError, ReflectGymError
from reflectgym.inference.tokens import DEFAULT_ADAPTER, Segment


@dataclass(frozen=True)
class Ask:
    """One request to a chat model."""

    turns: tuple[str, ...]
    """The user's and the assistant's turns, alternating. The first and the last are the user's."""
    adapter: str = DEFAULT_ADAPTER
    """The name of the adapter that replies."""
    tools: tuple[ToolSpec, ...] = ()
    """The tools for a server's native calls, where the reply is an action."""
    step: int = 0
    """The index of the episode's step."""
    keeps_thought: bool = False
    """Whether the agent is sent a reasoning model's thought as well as what follows it."""


Dialogue = Generator[Ask, str, None]
OnDone = Callable[[int, list[Segment]], object]  # is given a dialogue's index, and what the model wrote


class OutOfTokens(InputError):
    """A prompt that is longer than `policy.max_tokens`. In an episode it counts as a failure."""

    def __init__(self, length: int, limit: int) -> None:
        super().__init__(f"A prompt has {length} tokens, and the limit is {limit}. Raise policy.max_tokens.")


class ServerOverflow(InputError):
    """A prompt that a server's context can't hold. In an episode it counts as a failure."""


class Rejected(ReflectGymError):
    """A server filtered a reply, or couldn't read its model's call. That counts as a failure."""


class ChatModel(Protocol):
    """A model, local or served, that answers the asks of many dialogues at once."""

    def converse(self, dialogues: Sequence[Dialogue], seed: int, on_done: OnDone) -> None:
        """Run each dialogue to its end. An ask that can't be answered is thrown into it as an error."""
        ...

    def at_temperature(self, temperature: float) -> "ChatModel":
        """The same model, sampling at another temperature."""
        ...

    def describe(self) -> dict[str, Any]:
        """The model and its decoding, for a protocol."""
        ...


def few_shot(instruction: str, shots: Sequence[Sequence[str]], turns: Sequence[str]) -> tuple[str, ...]:
    """Chat turns with the examples as earlier turns, which small models follow better than quoted text."""
    first, *rest = (turn for part in (*shots, turns) for turn in part)
    return (f"{instruction}\n{first}", *rest)


def whole_replies(model: ChatModel, asks: Sequence[Ask], seed: int) -> list[tuple[str, bool]]:
    """Each ask's reply, less any thought, and whether the model wrote it to its end."""
    replies, written = [""] * len(asks), dict[int, list[Segment]]()

    def dialogue(index: int) -> Dialogue:
        with suppress(Rejected):
            replies[index] = without_thought((yield asks[index]))

    model.converse([dialogue(index) for index in range(len(asks))], seed, written.__setitem__)
    return [(reply, any(not one.cut for one in written[index])) for index, reply in enumerate(replies)]
