"""Differentiation: trajectories are cut by role, and each adapter is trained on its own lines."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reflectgym.episode import Episode
from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies.dialogue import Ask
from reflectgym.policies.history import REFLECT, Line
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.models import add_lora, save_adapter
from reflectgym.policies.rollout import Segment, TokenSequence, chains, merged
from reflectgym.policies.settings import LoraSettings
from reflectgym.policies.team import Team
from reflectgym.trainers.autoact.settings import SynthesisSettings
from reflectgym.trainers.autoact.stages import NothingMade, Yield
from reflectgym.trainers.imitation import imitate


@dataclass
class Course:
    """All that one adapter is to learn."""

    sequences: list[TokenSequence] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=lambda: Counter(lessons=0))

    def add(self, lessons: Iterable[tuple[Ask, Line]], model: LocalPolicy, filtered: bool) -> None:
        """One trajectory's lessons. Even a correct one may hold refused calls and false verdicts."""
        segments = []
        for ask, line in lessons:
            segment = Segment(model.chat.conversation(ask.turns), model.chat.reply(line.text))
            if filtered and not line.sound:
                self.counts["unsound"] += 1
            elif len(segment.context) + len(segment.sampled) > model.max_tokens:
                self.counts["too_long"] += 1
            else:
                segments.append(segment)
                self.counts.update(
                    ["lessons", *[f"verdict_{line.text.split()[-1]}"] * (line.speaker == REFLECT)]
                )
        self.sequences += map(merged, chains(segments))


def cut_by_role(
    team: Team, episodes: Sequence[Episode], base: LocalPolicy, filtered: bool
) -> dict[str, Course]:
    courses = {adapter: Course() for adapter in team.adapters}
    for episode in episodes:
        lessons = list(team.lessons(episode))
        for adapter, course in courses.items():
            course.add((lesson for lesson in lessons if lesson[0].adapter == adapter), base, filtered)
    return courses


@dataclass
class FineTuning:
    base: LocalPolicy
    lora: LoraSettings
    settings: SynthesisSettings
    seed: int
    gradient_checkpointing: bool

    def train(self, folder: Path, course: Course, tracker: Tracker, may_be_empty: bool = False) -> Yield:
        """Save a new adapter in `folder`. The base model is left as it was."""
        if not course.sequences and not may_be_empty:
            raise NothingMade(
                "The kept trajectories hold nothing for this adapter to learn. Try more algo.questions=, "
                "algo.worked_examples=2, a higher policy.max_tokens, or for no reviews env.reflection=off."
            )
        learner = LocalPolicy(self.base.model, self.base.chat, self.base.settings)
        add_lora(learner, self.lora, self.seed)
        try:
            if course.sequences:
                imitate(
                    learner.model,
                    course.sequences,
                    self.settings,
                    self.seed,
                    tracker,
                    phase=folder.stem,
                    gradient_checkpointing=self.gradient_checkpointing,
                    lr_scheduler_type="cosine",
                )
            save_adapter(learner, folder)
        finally:
            learner.model.unload().eval()
        return {**course.counts, "tokens": sum(len(one.trained) for one in course.sequences)}
