"""The warm start: imitating scripted demonstrations."""

from collections.abc import Sequence

from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies.demonstrations import Demonstration
from reflectgym.policies.local import LocalPolicy
from reflectgym.trainers.imitation import imitate
from reflectgym.trainers.settings import WarmupSettings


def warm_start(
    policy: LocalPolicy,
    shown: Sequence[Demonstration],
    settings: WarmupSettings,
    seed: int,
    tracker: Tracker,
    gradient_checkpointing: bool = False,
) -> None:
    sequences = [policy.chat.as_rollout(one.episode, untrained=one.mistakes).sequence() for one in shown]
    imitate(policy.model, sequences, settings, seed, tracker, "warm_start", gradient_checkpointing)
