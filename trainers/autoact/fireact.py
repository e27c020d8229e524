"""FireAct: a teacher's correct ReAct trajectories on train tasks fine-tune one adapter."""

from contextlib import nullcontext
from typing import Any

from reflectgym.envs.data import question_key
from reflectgym.errors import InputError
from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies.adapters import copy_adapter
from reflectgym.policies.baselines import baseline
from reflectgym.policies.baselines.react import react_lessons
from reflectgym.policies.models import with_adapters
from reflectgym.policies.rollout import DEFAULT_ADAPTER
from reflectgym.trainers.autoact.differentiation import Course
from reflectgym.trainers.autoact.pipeline import Pipeline
from reflectgym.trainers.reinforcement import schedule_tasks


class FireActRun(Pipeline):
    def __post_init__(self) -> None:
        super().__post_init__()
        baseline(self.base.settings, self.base).check(self.env)
        if self.rl.steps:
            raise InputError("FireAct has no RL stage. Set train.steps=0.")

    def train(self, tracker: Tracker, evaluate_untrained: bool) -> dict[str, Any]:
        self._begin(tracker)
        if evaluate_untrained:
            self.examinations.hold("untrained", baseline(self.base.settings, self.base, self.brief))
        tasks = schedule_tasks(self.env.tasks, min(self.settings.questions, len(self.env.tasks)), self.seed)
        kept = self._trajectories(
            "", self.env, tasks, lambda: nullcontext(self._teach()), self.teacher.identity
        )
        kept_ids = {episode.task.id for episode in kept}
        tracker.run.record_trained({task.id: question_key(task) for task in tasks if task.id in kept_ids})
        course, by_id = Course(), {task.id: task for task in tasks}
        for episode in kept:
            lessons = react_lessons(self.env.begin(by_id[episode.task.id]), episode)
            course.add(lessons, self.base, self.settings.filter)
        copy_adapter(self._adapter("adapter_react", course), tracker.run.adapter, DEFAULT_ADAPTER)
        with with_adapters(self.base, tracker.run.adapter, [DEFAULT_ADAPTER]) as tuned:
            self.examinations.hold("fine_tuned", baseline(tuned.settings, tuned, self.brief), last=True)
        return self._results(
            "a teacher's trajectories, judged by the train split's answers", trajectories=len(kept)
        )
