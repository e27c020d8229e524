"""Keeping apart the returns that different versions of the rewards gave."""

from collections.abc import Iterable, Mapping
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.files import read_json_values
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.saves import ResumeFolder

TASKS_PIN = "exam"  # Every run that has scored an episode has this pin, whatever its release.
_PIN = "rewards_version"


def rewards_version(record: Mapping[str, Any]) -> int:
    """The version that a protocol or a record of training names. One that names none had the first."""
    return record.get("rewards_version", 1)


def is_of_rewards(metric: str) -> bool:
    """Whether a metric is the return or a part of it."""
    return metric in ("return", "mean_return") or metric.startswith("reward/")


def mixed_versions(protocols: Iterable[Mapping[str, Any]]) -> str | None:
    """Why these runs' returns can't stand together, or None if they can."""
    versions = sorted(set(map(rewards_version, protocols)))
    if len(versions) < 2:
        return None
    return (
        f"The runs were scored by versions {' and '.join(map(str, versions))} of the rewards, so their "
        "returns are not compared. To see them in one report, give each older run to reflectgym rescore."
    )


def started_under(saves: ResumeFolder) -> int:
    """The version that has scored an unfinished run's episodes. It is today's if there are none yet."""
    if (path := saves.folder / f"{_PIN}.json").exists():
        return read_json_values(path)[0]
    return 1 if (saves.folder / f"{TASKS_PIN}.inputs.json").exists() else REWARDS_VERSION


def pin_rewards_version(saves: ResumeFolder) -> None:
    """Refuse to go on with a run whose episodes so far were scored by another version."""
    if (version := saves.once(_PIN, lambda: started_under(saves))) != REWARDS_VERSION:
        raise InputError(
            f"{saves.folder.parent} was started under version {version} of the rewards, and these are "
            f"version {REWARDS_VERSION}, so its returns would be a mix. Choose another out=, "
            "or finish it with the release that started it and then use reflectgym rescore."
        )
