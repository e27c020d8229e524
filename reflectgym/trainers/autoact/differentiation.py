"""Differentiation: trajectories are cut by role, and each adapter is trained on its own lines."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

from reflectgym.episode import Episode
from reflectgym.inference.models import add_lora, save_adapter
from reflectgym.inference.settings import LoraSettings
from reflectgym.inference.tokens import Segment, TokenSequence, chains, merged
from reflectgym.policies.agents.history import REFLECT, Line
from reflectgym.policies.agents.team import Team
from reflectgym.policies.dialogue import Ask
from reflectgym.policies.local import LocalPolicy
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.autoact.hindsight import Hindsight
from reflectgym.trainers.autoact.settings import SynthesisSettings
from reflectgym.trainers.autoact.stages import NothingMade, StageCounts
from reflectgym.trainers.sft.trainer import train_sft

EXAMPLES_KEY = "lessons"  # Runs store their count of SFT examples under this name.


@dataclass
class SFTDataset:
    """The sequences that one adapter is trained on, and counts of what was kept and dropped."""

    # A group's sequences are in one batch, where they share the work of their common start.
    groups: dict[Hashable, list[TokenSequence]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=lambda: Counter({EXAMPLES_KEY: 0}))

    def add(
        self, group: Hashable, sft_examples: Iterable[tuple[Ask, Line]], model: LocalPolicy, filtered: bool
    ) -> None:
        """Add one trajectory's examples. Even a correct one may hold refused calls and false verdicts."""
        segments = []
        for ask, line in sft_examples:
            segment = Segment(model.chat.conversation(ask.turns), model.chat.reply(line.text))
            if filtered and not line.sound:
                self.counts["unsound"] += 1
            elif len(segment.context) + len(segment.sampled) > model.max_tokens:
                self.counts["too_long"] += 1
            else:
                segments.append(segment)
                self.counts.update(
                    [EXAMPLES_KEY, *[f"verdict_{line.text.split()[-1]}"] * (line.speaker == REFLECT)]
                )
        if segments:
            self.groups.setdefault(group, []).extend(map(merged, chains(segments)))


def cut_by_role(
    team: Team, kept: Sequence[Episode], hindsight: Hindsight, base: LocalPolicy, filtered: bool
) -> dict[str, SFTDataset]:
    """A data set for each of the team's adapters, by the adapter's name."""
    datasets = {adapter: SFTDataset() for adapter in team.adapters}

    def add(episode: Episode, sft_examples: Sequence[tuple[Ask, Line]]) -> None:
        for adapter, role in dict.fromkeys((ask.adapter, line.speaker) for ask, line in sft_examples):
            own = [
                (ask, line) for ask, line in sft_examples if (ask.adapter, line.speaker) == (adapter, role)
            ]
            datasets[adapter].add((episode.task.id, role), own, base, filtered)

    for episode in kept:
        add(episode, list(team.sft_examples(episode)))
    for episode in hindsight.verdicts:
        add(episode, list(team.sft_examples(episode))[-1:])
    for episode in hindsight.recoveries:
        _, *resumed = dropwhile(lambda one: one[1].speaker != REFLECT, team.sft_examples(episode))
        add(episode, resumed)
    return datasets


@dataclass
class FineTuning:
    """Trains new adapters on one base model."""

    base: LocalPolicy
    lora: LoraSettings
    settings: SynthesisSettings
    seed: int
    gradient_checkpointing: bool

    def train(
        self, folder: Path, dataset: SFTDataset, tracker: Tracker, may_be_empty: bool = False
    ) -> StageCounts:
        """Save a new adapter in `folder`. The base model is left as it was."""
        if not dataset.groups and not may_be_empty:
            raise NothingMade(
                "The kept trajectories hold nothing for this adapter to learn. Try more algo.questions=, "
                "algo.worked_examples=2, a higher policy.max_tokens, or for no reviews env.reflection=off."
            )
        learner = LocalPolicy(self.base.model, self.base.chat, self.base.settings)
        learner.model = add_lora(learner.model, self.lora, self.seed)
        try:
            if dataset.groups:
                train_sft(
                    learner.model,
                    list(dataset.groups.values()),
                    self.settings,
                    self.seed,
                    tracker,
                    phase=folder.stem,
                    gradient_checkpointing=self.gradient_checkpointing,
                    lr_scheduler_type="cosine",
                )
            save_adapter(learner.model, folder)
        finally:
            learner.model.unload().eval()
        tokens = sum(len(one.trained) for group in dataset.groups.values() for one in group)
        return {**dataset.counts, "tokens": tokens}
