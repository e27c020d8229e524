"""Logging a run's metrics to `metrics.jsonl` and to W&B."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self, cast

from reflectgym.episode import Episode
from reflectgym.evaluation.failures import outcome
from reflectgym.io.files import recover_json_lines
from reflectgym.progress import note, warn
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.saves import ResumeFolder

LOG = "metrics.jsonl"
WANDB_PATIENCE = 60  # seconds, to start and to finish


class Tracker:
    """A context manager. Each phase has its own step axis, because W&B drops a log to an earlier step."""

    def __init__(self, run: RunFolder, project: str = "reflectgym", mode: str = "auto") -> None:
        self.run, self.saves = run, ResumeFolder(run.saves)
        self._lines = {(line["phase"], line["step"]): line for line in recover_json_lines(run.path / LOG)}
        self._started = time.monotonic() - max((line["seconds"] for line in self._lines.values()), default=0)
        self._phases: set[str] = set()
        self._wandb = None if mode == "disabled" else _start_wandb(run, project, mode)

    def log(self, phase: str, step: int, metrics: Mapping[str, float]) -> None:
        """A resumed run may come to a step again. Its line then stands once, with the new values."""
        earlier = self._lines.get((phase, step))
        seconds = earlier["seconds"] if earlier else round(time.monotonic() - self._started, 1)
        self._lines[phase, step] = line = {"phase": phase, "step": step, "seconds": seconds, **metrics}
        if not earlier:
            self.run.append(LOG, [line])
        elif json.dumps(earlier) == json.dumps(line):
            return
        else:
            self._lines = {key: row for key, row in self._lines.items() if key[0] != phase or key[1] <= step}
            self.run.write(LOG, self._lines.values())
        with self._surviving_wandb():
            if self._wandb:
                if phase not in self._phases:
                    self._phases.add(phase)
                    self._wandb.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
                self._wandb.log(
                    {f"{phase}/{name}": value for name, value in {"step": step, **metrics}.items()}
                )

    def logged(self, phase: str) -> dict[int, dict[str, float]]:
        """A phase's metrics so far, by step."""
        return {
            step: {name: value for name, value in line.items() if name not in ("phase", "step", "seconds")}
            for (its_phase, step), line in self._lines.items()
            if its_phase == phase
        }

    def log_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        if self._wandb:
            import wandb

            rows = [_table_row(episode) for episode in episodes[: wandb.Table.MAX_ROWS]]
            with self._surviving_wandb():
                self._wandb.log({name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows])})

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._wandb:
            with self._surviving_wandb():
                self._wandb.finish(exit_code=1 if error else 0)

    @contextmanager
    def _surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"W&B failed, and gets no more of this run ({error}). The run folder has it all.")
            self._wandb = None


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

    def start(mode: Any) -> Any:
        patience = {"init_timeout": WANDB_PATIENCE, "finish_timeout": WANDB_PATIENCE}
        return wandb.init(
            project=project,
            name=run.path.name,
            dir=run.path.resolve(),  # its service may have another working folder
            mode=mode,
            id=ResumeFolder(run.saves).once("wandb", lambda: secrets.token_hex(6)),
            resume="allow" if mode == "online" else None,
            # A sweep over `env` replaces a top-level `env` subtree with a string.
            config={"resolved": run.config()},
            allow_val_change=True,
            # Its metadata has the command line, and its code the user's changes. Either may hold a key.
            settings=wandb.Settings(
                silent=True, console="off", x_disable_meta=True, save_code=False, **cast(Any, patience)
            ),
        )

    mode = wandb_mode(requested)
    try:
        started = start(mode)
    except wandb.errors.CommError as error:
        warn(f"W&B can't be reached, so this run logs offline. `wandb sync` uploads it later. ({error})")
        started = start(mode := "offline")
    note(f"W&B: {started.url if mode == 'online' else mode}")
    return started
