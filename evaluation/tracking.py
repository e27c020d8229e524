"""Logging a run's metrics to `metrics.jsonl` and to W&B."""

import os
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from reflectgym.episode import Episode
from reflectgym.evaluation.failures import outcome
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.progress import note


class Tracker:
    """A context manager. Each phase has its own step axis, because W&B drops a log to an earlier step."""

    def __init__(self, run: RunFolder, project: str = "reflectgym", mode: str = "auto") -> None:
        self.run = run
        self._started = time.monotonic()
        self._phases: set[str] = set()
        self._wandb = None if mode == "disabled" else _start_wandb(run, project, mode)

    def log(self, phase: str, step: int, metrics: Mapping[str, float]) -> None:
        seconds = round(time.monotonic() - self._started, 1)
        self.run.append("metrics.jsonl", [{"phase": phase, "step": step, "seconds": seconds, **metrics}])
        if self._wandb:
            if phase not in self._phases:
                self._phases.add(phase)
                self._wandb.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
            self._wandb.log({f"{phase}/{name}": value for name, value in {"step": step, **metrics}.items()})

    def log_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        if self._wandb:
            import wandb

            rows = [_table_row(episode) for episode in episodes[: wandb.Table.MAX_ROWS]]
            self._wandb.log({name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows])})

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=1 if error else 0)


def _table_row(episode: Episode) -> dict[str, Any]:
    return {
        "task": episode.task.id,
        "question": episode.task.question,
        "gold": "; ".join(episode.task.answers),
        "answer": episode.answer or "",
        "outcome": outcome(episode),
        "return": float(episode.total_reward),
        "steps": "\n\n".join(f"{s.action.text}\n{s.observation}\n{s.rewards}" for s in episode.steps),
    }


def wandb_mode(requested: str) -> str:
    """Online only where the user is logged in, since an online start with no login prompts."""
    mode = os.environ.get("WANDB_MODE", "online") if requested == "auto" else requested
    return "offline" if mode == "online" and not _logged_in() else mode


def _logged_in() -> bool:
    from requests.utils import get_netrc_auth

    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    return get_netrc_auth(wandb.setup().settings.base_url) is not None


def _start_wandb(run: RunFolder, project: str, requested: str) -> Any:
    import wandb

    mode: Any = wandb_mode(requested)
    started = wandb.init(
        project=project,
        name=run.path.name,
        dir=run.path,
        mode=mode,
        # A sweep over `env` replaces a top-level `env` subtree with a string.
        config={"resolved": run.config()},
        settings=wandb.Settings(silent=True, console="off"),
    )
    note(f"W&B: {started.url if mode == 'online' else mode}")
    return started
