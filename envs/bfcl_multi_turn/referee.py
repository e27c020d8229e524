"""The official verdict on each turn, from a run of the gold calls on backends of their own."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

from reflectgym.envs.bfcl_multi_turn.backends import Backends, Outcome
from reflectgym.episode import Need


class Referee:
    """Follows one episode with the gold run. Ask about the turns in their order."""

    def __init__(self, needs: Sequence[Need], start: Callable[[], Backends]) -> None:
        self._needs, self._start = needs, start
        self._outcomes: dict[int, Outcome] = {}

    @cached_property
    def _gold(self) -> Backends:
        return self._start()

    def outcomes(self, turn: int) -> dict[int, Outcome]:
        """What each gold call of a turn did, by the index of its need."""
        for index, need in enumerate(self._needs):
            if need.turn <= turn and index not in self._outcomes:
                self._outcomes[index] = self._gold.run(need.call)
        return {index: one for index, one in self._outcomes.items() if self._needs[index].turn == turn}

    def passes(self, turn: int, played: Backends, made_a_call: bool) -> bool:
        """A turn with no gold calls always passes. What it changes counts against the next that has some."""
        if not (wanted := Counter(outcome.text for outcome in self.outcomes(turn).values())):
            return True
        got = Counter(outcome.text for outcome in played.outcomes)
        return made_a_call and wanted <= got and played.has_state_of(self._gold)
