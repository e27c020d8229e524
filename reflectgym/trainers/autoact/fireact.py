"""FireAct: a teacher's correct ReAct trajectories on train tasks fine-tune one adapter."""

from contextlib import nullcontext
from itertools import islice

from reflectgym.algorithms.history import Schedule
from reflectgym.envs.data.env import question_key
from reflectgym.errors import InputError
from reflectgym.inference.adapters import copy_adapter
from reflectgym.inference.tokens import DEFAULT_ADAPTER
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.baselines.react import react_sft_examples
from reflectgym.policies.local import with_adapters
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.autoact.differentiation import SFTDataset
from reflectgym.trainers.autoact.pipeline import ATTEMPTS, Pipeline
from reflectgym.trainers.base import Trained


class FireActTrainer(Pipeline):
    """Trains one ReAct adapter on a teacher's trajectories."""

    def __post_init__(self) -> None:
        super().__post_init__()
        baseline(self.base.settings, self.base).check(self.env)
        if self.rl.steps:
            raise InputError("FireAct has no RL stage. Set train.steps=0.")

    def train(self, tracker: Tracker) -> Trained:
        """Make the trajectories, fine-tune on the correct ones, and evaluate."""
        self._begin(tracker)
        if self.evaluate_untrained:
            self.evaluations.evaluate("untrained", baseline(self.base.settings, self.base, self.brief))
        tasks = list(
            islice(Schedule(self.env.tasks, self.seed), min(self.settings.questions, len(self.env.tasks)))
        )
        attempts = self._attempts(
            ATTEMPTS,
            self.env,
            tasks,
            self.settings.attempts,
            lambda: nullcontext(self._teach()),
            self.teacher.identity,
        )
        kept = self._kept("kept", attempts)
        kept_ids = {episode.task.id for episode in kept}
        tracker.run.record_trained((task.id, question_key(task)) for task in tasks if task.id in kept_ids)
        dataset, by_id = SFTDataset(), {task.id: task for task in tasks}
        for episode in kept:
            sft_examples = react_sft_examples(self.env.begin(by_id[episode.task.id]), episode)
            dataset.add(episode.task.id, sft_examples, self.base, self.settings.filter)
        copy_adapter(self._adapter("adapter_react", dataset), tracker.run.adapter, DEFAULT_ADAPTER)
        with with_adapters(self.base, tracker.run.adapter, [DEFAULT_ADAPTER]) as tuned:
            self.evaluations.evaluate("fine_tuned", baseline(tuned.settings, tuned, self.brief), last=True)
        return self._results(
            "a teacher's trajectories, judged by the train split's answers",
            {"trajectories": len(kept), "seed": self.seed},
        )
