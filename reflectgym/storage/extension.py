"""Giving a finished run more steps of RL, in its own folder."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.files import read_json_values, write_atomically
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.results import Summary
from reflectgym.storage.run_folder import RL_PHASE, RunFolder
from reflectgym.storage.saves import ResumeFolder

_EARLIER = "earlier_stages.json"


@dataclass(frozen=True)
class Extension:
    """A run that had finished, with the scores of its stages. Those before RL are not done again."""

    run: RunFolder
    stages: Mapping[str, Summary]

    @classmethod
    def of(cls, run: RunFolder) -> "Extension | None":
        """That of a finished run, or of one that was stopped in its further steps. Any other has none."""
        if not run.is_finished:
            path = run.saves / _EARLIER
            return cls(run, read_json_values(path)[0]) if path.exists() else None
        results = run.results()
        if not run.rl_state.exists() or results["protocol"].get("rewards_version") != REWARDS_VERSION:
            raise InputError(
                f"{run.path} has no state of RL under today's rewards, so it can't be given more steps. "
                f"Start a new run from its policy, with run={run.path}."
            )
        return cls(run, results["stages"])


def rl_snapshot(run: RunFolder) -> Path:
    """The file that RL goes on from."""
    return ResumeFolder(run.saves).path(f"{RL_PHASE}.safetensors")


def reopen(run: RunFolder, config: Mapping[str, Any]) -> None:
    """Make a finished run unfinished. Its weights, results and episodes stay, as a checkpoint."""
    saves, weights = ResumeFolder(run.saves), run.weights()
    last = max(
        row["step"] for row in read_json_values(run.path / "metrics.jsonl") if row["phase"] == RL_PHASE
    )
    shutil.copytree(weights, kept := run.checkpoints / f"step-{last}", dirs_exist_ok=True)
    for path in [
        run.path / "results.json",
        run.path / "episodes.jsonl",
        *run.path.glob("episodes_attempt_*"),
    ]:
        shutil.copy(path, kept)
    saves.clear()
    shutil.copyfile(run.rl_state, rl_snapshot(run))
    write_atomically(saves.path(_EARLIER), json.dumps(run.results()["stages"]))
    # The results go before the settings change, so that they never stand for steps that were not taken.
    (run.path / "report.html").unlink(missing_ok=True)
    (run.path / "results.json").unlink()
    run.write_config(config)
    shutil.rmtree(weights)
