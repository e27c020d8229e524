"""A run folder may name code. It runs unasked only for the user who made the run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from reflectgym.errors import InputError
from reflectgym.experiment.inputs import code_named
from reflectgym.io.cache import fingerprint
from reflectgym.policies.agents.team import FILE, Team
from reflectgym.progress import warn
from reflectgym.storage.run_folder import RunFolder


def trust(run: RunFolder) -> None:
    """Remember that this user made the run, or has agreed to its code."""
    if _code_of(run):
        try:
            _mark(run).parent.mkdir(parents=True, exist_ok=True)
            _mark(run).touch()
        except OSError as error:
            warn(f"Evaluating this run will need trust=true, since it can't be recorded as yours: {error}")


def check_trust(run: RunFolder, taken: Mapping[str, Any], agreed: bool) -> None:
    """Refuse to run the code that is `taken` from the settings of someone else's run."""
    if agreed:
        trust(run)
    elif (code := dict.fromkeys([*code_named(taken), *_of_team(run)])) and not is_trusted(run):
        shown = "; ".join(f"{key}={value!r}" for key, value in code)
        raise InputError(
            f"{run.path} is not known as a run of yours, and would run this code: {shown}. "
            "If you have read it and trust it, add trust=true."
        )


def is_trusted(run: RunFolder) -> bool:
    """Whether the run names no code, or this user has made it or agreed to it."""
    return not _code_of(run) or _mark(run).exists()


def _code_of(run: RunFolder) -> list[tuple[str, str]]:
    return sorted({*code_named(run.config()), *_of_team(run)})


def _of_team(run: RunFolder) -> list[tuple[str, str]]:
    library = list(Team.read(run.adapter).library) if (run.adapter / FILE).exists() else []
    return list(code_named({"algo": {"library": library}}))


def _mark(run: RunFolder) -> Path:
    """It lies outside the folder, where a sender can't write it, and outside the cache, which is shared."""
    return user_state_path("reflectgym") / "trusted" / fingerprint([run.config(), _code_of(run)])
