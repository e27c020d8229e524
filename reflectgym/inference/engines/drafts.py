"""Guessing a policy's next few tokens, so that one pass of the model can check them all.

A guess is kept only where it is the token that was sampled, so guessing changes the speed and nothing else.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

CONTEXT = 4  # tokens that a guess is made from
COPY_CHANCE = 0.85  # that a passage which is being copied goes on
LEAST_CHANCE = 0.45  # below this, a guessed token costs more than it saves


class Drafter:
    """Guesses what followed the same tokens in the batch's other actions, or else earlier in the episode."""

    def __init__(self, most_tokens: int, stop_tokens: Collection[int]) -> None:
        self.most_tokens, self.stop_tokens = most_tokens, stop_tokens
        self._followers: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def record(self, ids: Sequence[int]) -> None:
        """Note that the last of `ids` was just sampled."""
        if self.most_tokens:
            self._followers[tuple(ids[-CONTEXT - 1 : -1])][ids[-1]] += 1

    def draft(self, ids: list[int], room: int) -> list[int]:
        guessed: list[int] = []
        chance = 1.0
        while len(guessed) < min(room, self.most_tokens):
            token, share = self._guess(ids + guessed)
            chance *= share
            # An action's last token is never read, so it needs no guess.
            if chance < LEAST_CHANCE or token in self.stop_tokens:
                break
            guessed.append(token)
        return guessed

    def _guess(self, ids: list[int]) -> tuple[int, float]:
        if seen := self._followers.get(tuple(ids[-CONTEXT:])):
            ((token, count),) = seen.most_common(1)
            return token, count / (seen.total() + 0.1)
        first, second, third = ([-1, -1, *ids[-3:]])[-3:]
        for end in range(len(ids) - 2, 1, -1):
            if ids[end] == third and ids[end - 1] == second and ids[end - 2] == first:
                return ids[end + 1], COPY_CHANCE
        return -1, 0.0
