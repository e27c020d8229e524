"""A curriculum, with state that a resumed run gets back.

python train.py algo=examples/curriculum.py:ShortFirst algo.promote_at=0.7
"""

from dataclasses import dataclass
from statistics import fmean

from reflectgym.algorithms import GRPO


@dataclass
class ShortFirst(GRPO):
    """Tasks that need more calls are let in once the policy solves enough of the shorter ones."""

    name: str = "short_first"
    promote_at: float = 0.6  # the share of a step's episodes that must succeed

    def setup(self, run):
        self.lengths = sorted({calls(task) for task in run.tasks})
        self.level = 0

    def next_tasks(self, history):
        outcomes = [one for own in history.outcomes.values() for one in own]
        last = [one.success for one in outcomes if one.step == history.step - 1]
        if last and fmean(last) >= self.promote_at:
            self.level = min(self.level + 1, len(self.lengths) - 1)
        self.log("most_calls", self.lengths[self.level])
        allowed = [task for task in history.tasks if calls(task) <= self.lengths[self.level]]
        return history.random.choices(allowed, k=history.count)


def calls(task):
    return len(task.needs or ())
