"""The interface of an engine. It deals in token ids, so nothing that is sampled is encoded again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence

from reflectgym.inference.tokens import Segment

Program = Generator[Segment, None, None]
"""One episode or dialogue. It yields a segment with its context, and is resumed once that is sampled."""

NOT_FINITE = "The model's output is not finite. If it is training, lower the learning rate."


class Engine(ABC):
    """Samples the turns of many programs at once."""

    name = "custom"
    """What `policy.engine` and a result's protocol call it."""

    @abstractmethod
    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        """Run every program to its end.

        The engine fills in `sampled`, `logprobs` and `cut` of each segment that a program yields. A turn
        ends with a stop token, which it includes, or at the token limit. A program may be resumed in any
        thread, since that is when it calls its tools, and a slow one must not hold up the others.

        Args:
            programs: The programs, none of which has started.
            seeds: A seed for each program's samples. An engine with one generator seeds it from them all.
            on_done: Called in the caller's thread with a program's index, as soon as that program ends.

        Raises:
            ReflectGymError: The model's output is not finite.
        """
