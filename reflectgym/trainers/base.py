"""What every kind of training is: RL on a policy, AutoAct, FireAct and the retriever."""

from dataclasses import dataclass
from typing import Protocol

from reflectgym.storage.results import Results, TrainingRecord
from reflectgym.storage.tracking import Tracker


@dataclass(frozen=True)
class Trained:
    """The scores on held-out tasks, and what the training was."""

    results: Results
    record: TrainingRecord


class Trainer(Protocol):
    """Making a trainer checks its input. Nothing is written until `train`."""

    @property
    def summary(self) -> str:
        """What it is about to do, in a few words."""
        ...

    def train(self, tracker: Tracker) -> Trained:
        """Train into the tracker's run folder, going on from whatever that has saved."""
        ...
