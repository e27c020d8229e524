"""Trajectory synthesis and filtering, for AutoAct and FireAct alike."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode, Task
from reflectgym.errors import ServiceError
from reflectgym.evaluation.episodes import episode_row, read_episodes
from reflectgym.evaluation.saved_rollouts import SavedRollouts
from reflectgym.io.files import append_json_lines
from reflectgym.policies import Policy
from reflectgym.policies.rollout import play_with_retries
from reflectgym.progress import progress, warn
from reflectgym.storage.saves import ResumeFolder
from reflectgym.trainers.autoact.questions import KIND
from reflectgym.trainers.autoact.settings import SynthesisSettings
from reflectgym.trainers.autoact.stages import NothingMade, StageCounts, describe_counts

FILE = "episodes.jsonl"
MOST_ERRORS = 0.1  # with a larger share the stage is left unfinished, to be tried again


def synthesise(
    folder: Path, policy: Policy, env: ToolEnv, tasks: Sequence[Task], seed: int, saves: ResumeFolder
) -> StageCounts:
    """Play each of the listed tasks, and save the episodes in `folder`."""
    with progress("Synthesis", len(tasks)) as advance:
        store = SavedRollouts(saves.path(f"{folder.stem}.jsonl"), tasks, advance)
        episodes = [rollout.episode for rollout in play_with_retries(policy, env, tasks, seed, store)]
    append_json_lines(folder / FILE, map(episode_row, episodes))
    errors = [episode.error for episode in episodes if episode.error]
    if len(errors) > MOST_ERRORS * len(episodes):
        raise ServiceError(
            f"{len(errors)} trajectories failed. Try again with resume=true. The first: {errors[0]}"
        )
    if errors:
        warn(f"{len(errors)} trajectories failed, and are left out. The first error: {errors[0]}")
    return {
        "attempted": len(episodes),
        "answered": sum(episode.answer is not None for episode in episodes),
        "correct": sum(map(is_correct, episodes)),
        "solved": len(solutions(episodes)),
        "errors": len(errors),
        "worked_examples": policy.describe()["worked_examples"],
    }


def keep(folder: Path, episodes: Sequence[Episode], settings: SynthesisSettings) -> StageCounts:
    """Save the trajectories to train on in `folder`. With no filter, an unsolved task gives its last."""
    sound = [episode for episode in episodes if not episode.error]
    solved = solutions(sound)
    last = {episode.task.id: episode for episode in sound if not settings.filter}
    ids = dict.fromkeys(episode.task.id for episode in sound)
    kept = [one for id_ in ids if (one := solved.get(id_) or last.get(id_))][: settings.trajectories]
    if not kept:
        endings = describe_counts(Counter(str(episode.stop) for episode in sound))
        raise NothingMade(
            f"None of {len(sound)} trajectories is correct (they ended: {endings}). Try a larger model= or "
            "algo.teacher=, more algo.questions=, algo.worked_examples=2, or for AutoAct algo.grounded=true."
        )
    append_json_lines(folder / FILE, map(episode_row, kept))
    return {
        "kept": len(kept),
        "correct": sum(map(is_correct, kept)),
        "with_a_call": sum(bool(episode.results) for episode in kept),
        "with_two_calls": sum(len(episode.results) > 1 for episode in kept),
    }


def solutions(episodes: Iterable[Episode]) -> dict[str, Episode]:
    """The first correct attempt at each task that has one, by the task's id."""
    solved: dict[str, Episode] = {}
    for episode in filter(is_correct, episodes):
        solved.setdefault(episode.task.id, episode)
    return solved


def read_trajectories(folder: Path) -> list[Episode]:
    """The episodes that a finished stage saved."""
    return read_episodes(folder / FILE)


def is_correct(episode: Episode) -> bool:
    """Whether the answer got the full score by the task's own metric, and was no lucky guess.

    A self-made question's pages must have been read. A labelled one may well have another way to its answer.
    """
    guessed = KIND in episode.task.tags and bool(episode.unmet_needs)
    return not episode.error and episode.metrics[episode.metric] == 1 and not guessed
