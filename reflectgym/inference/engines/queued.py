"""What the engines share that hand turns to another library: a queue of requests, and a check of replies."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from reflectgym.errors import ReflectGymError
from reflectgym.inference.adapters import Model, sampling, switch_adapter
from reflectgym.inference.engines.base import NOT_FINITE, Engine, Program
from reflectgym.inference.engines.programs import Programs
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.settings import InferenceSettings
from reflectgym.inference.tokens import Segment, merged
from reflectgym.io.cache import stable_number

POLL_SECONDS = 0.005
# Rounding in half precision gives a gap of a few hundredths a token. Other weights give a far wider one.
WIDEST_GAP, STRAY_GAP = 0.25, 2.0  # for each token, and on top of that for the odd outlier

Reply = tuple[int, Sequence[int], Sequence[float | None]]  # a program's index, its ids and their logprobs


@dataclass(frozen=True)
class Request:
    """One turn to write."""

    index: int
    context: list[int]
    most_tokens: int
    seed: int


class Queue(ABC):
    """Takes requests at any time, and answers them in any order."""

    patient = False
    """Whether quick tools are waited for, so that the batches are the same in every run."""

    @abstractmethod
    def add(self, request: Request) -> None:
        """Take a request, without waiting for its reply."""

    @abstractmethod
    def replies(self) -> Iterable[Reply]:
        """Work or wait for a moment, and return the replies that have come."""

    def goes_on(self, unfinished: bool) -> bool:
        """Whether to call `replies` again. A queue that spans processes goes on until all have finished."""
        return unfinished

    def serves_others(self) -> bool:
        """Whether another process needs `replies` to be called without delay."""
        return False

    def paused(self) -> AbstractContextManager[object]:
        """Keep the device free for the caller."""
        return nullcontext()


class QueuedEngine(Engine):
    """An engine that sends each turn to a `Queue` as soon as its program is ready.

    Args:
        model: The model whose samples are wanted.
        settings: The temperature, the batch size and the most tokens in a turn.
        stop_tokens: The tokens that end a turn.
        max_tokens: The most tokens in a turn and its context together.
    """

    def __init__(
        self, model: Model, settings: InferenceSettings, stop_tokens: Collection[int], max_tokens: int
    ) -> None:
        self.model, self.settings = model, settings
        self.stop_tokens, self.max_tokens = stop_tokens, max_tokens

    @abstractmethod
    def queue(self, seed: int, size: int) -> AbstractContextManager[Queue]:
        """Open a queue that samples from the model as it is now, for `size` programs at once."""

    def run(
        self, programs: Sequence[Program], seeds: Sequence[int], on_done: Callable[[int], object]
    ) -> None:
        """Run every program to its end, as `Engine.run` describes. The model's mode is restored."""
        size = max(1, min(self.settings.batch_size, len(programs)))
        writing: dict[int, Segment] = {}
        turns, check = Counter[int](), self.checker()
        with (
            self.holding(),
            self.queue(stable_number(*seeds) % 2**31, size) as queue,
            Programs(programs, size, on_done, queue.patient) as playing,
        ):
            while queue.goes_on(playing.unfinished):
                timeout = 0 if writing or queue.serves_others() else POLL_SECONDS
                for index, segment in playing.ready(timeout).items():
                    room = min(self.settings.max_action_tokens, self.max_tokens - len(segment.context))
                    seed = stable_number(seeds[index], turns[index]) % 2**31
                    queue.add(Request(index, segment.context, room, seed))
                    writing[index] = segment
                    turns[index] += 1
                for index, ids, logprobs in queue.replies():
                    self._fill(segment := writing.pop(index), ids, logprobs)
                    check(segment, queue)
                    playing.resume([index])

    def holding(self) -> AbstractContextManager[object]:
        """Keep the model ready to be read for one run."""
        return sampling(self.model)

    def checker(self) -> Callable[[Segment, Queue], None]:
        """What is shown each turn of one run, and raises an error if the samples are not the model's."""
        return Agreement(self.model, self.settings.temperature, self.name)

    def _fill(self, segment: Segment, ids: Sequence[int], logprobs: Sequence[float | None]) -> None:
        segment.sampled = list(ids)
        segment.logprobs = [value for value in logprobs if value is not None and math.isfinite(value)]
        segment.cut = segment.sampled[-1] not in self.stop_tokens
        if len(segment.logprobs) != len(ids):
            raise ReflectGymError(NOT_FINITE)


class Agreement:
    """Scores the 1st, 2nd, 4th, 8th... turn with the model itself, and refuses an engine that disagrees."""

    def __init__(self, model: Model, temperature: float, engine: str) -> None:
        self._model, self._temperature, self._engine = model, temperature or 1, engine
        self._turns, self._tokens, self._gap = 0, 0, 0.0

    def __call__(self, segment: Segment, queue: Queue) -> None:
        self._turns += 1
        if self._turns.bit_count() != 1:
            return
        with queue.paused():
            self._gap += logprob_gaps(self._model, segment, self._temperature).sum().item()
        self._tokens += len(segment.sampled)
        if not self._gap <= WIDEST_GAP * self._tokens + STRAY_GAP:
            raise ReflectGymError(
                f"The {self._engine} engine's log-probabilities differ from the model's by "
                f"{self._gap / self._tokens:.2f} a token, so its episodes are not this model's. "
                "Set policy.engine=builtin."
            )


@torch.no_grad()
def logprob_gaps(model: Model, segment: Segment, temperature: float) -> torch.Tensor:
    """How far each sampled token's log-probability is from the one that the trainer would compute."""
    switch_adapter(model, segment.adapter)
    scores = score_tokens(model, [merged([segment])], temperature)
    return (scores - scores.new_tensor(segment.logprobs)).abs()
