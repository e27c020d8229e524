"""Logging a run's metrics to `metrics.jsonl` and to W&B."""

import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast

from reflectgym.io.files import recover_json_lines
from reflectgym.progress import note, warn
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.saves import ResumeFolder

if TYPE_CHECKING:
    from wandb import Run as WandbRun

LOG = "metrics.jsonl"
WANDB_PATIENCE = 60  # W&B gets this many seconds to start, and as many to finish.


class Tracker:
    """Logs a run's metrics to its folder and to W&B. Use it as a context manager.

    Each phase has its own step axis, because W&B drops what is logged to an earlier step.

    Args:
        run: The run's folder.
        project: The W&B project.
        mode: `auto`, `offline` or `disabled`, as for `wandb.mode`.
    """

    def __init__(self, run: RunFolder, project: str = "reflectgym", mode: str = "auto") -> None:
        self.run, self.saves = run, ResumeFolder(run.saves)
        self._lines = {(line["phase"], line["step"]): line for line in recover_json_lines(run.path / LOG)}
        self._started = time.monotonic() - max((line["seconds"] for line in self._lines.values()), default=0)
        self._phases: set[str] = set()
        joined = None if mode == "disabled" else _join_sweep_run(run)
        self._own_wandb = None if mode == "disabled" or joined else _start_wandb(run, project, mode)
        self._wandb = joined or self._own_wandb

    def log(self, phase: str, step: float, metrics: Mapping[str, float]) -> None:
        """Log one step of a phase. If a resumed run repeats a step, the new values replace the old."""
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

    def log_table(self, name: str, rows: Iterable[Mapping[str, object]]) -> None:
        """Send W&B a table, with as many of the rows as it takes. With W&B off, the rows are not read."""
        if self._wandb:
            import wandb

            taken = list(islice(rows, wandb.Table.MAX_ROWS))
            with self._surviving_wandb():
                self._wandb.log({name: wandb.Table(list(taken[0]), [list(row.values()) for row in taken])})

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._own_wandb:
            with self._surviving_wandb():
                self._own_wandb.finish(exit_code=1 if error else 0)

    @contextmanager
    def _surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"W&B failed, and gets no more of this run ({error}). The run folder has it all.")
            self._wandb = None


def wandb_mode(requested: str) -> str:
    """The mode to start W&B in. It is online only with a login, since W&B would otherwise prompt for one."""
    mode = os.environ.get("WANDB_MODE", "online") if requested == "auto" else requested
    return "offline" if mode == "online" and not _logged_in() else mode


def _logged_in() -> bool:
    from requests.utils import get_netrc_auth

    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    return get_netrc_auth(wandb.setup().settings.base_url) is not None


def _wandb_config(run: RunFolder) -> dict[str, Any]:
    """The rewards' version is there so that a chart of returns can be kept to one version."""
    return {"resolved": run.config(), "rewards_version": REWARDS_VERSION}


def _join_sweep_run(run: RunFolder) -> "WandbRun | None":
    """The run of a sweep's agent, if the user has started it already. The sweep looks for metrics there."""
    import wandb

    if wandb.run is None or not wandb.run.sweep_id:
        return None
    wandb.run.config.update(_wandb_config(run), allow_val_change=True)
    note(f"W&B: the sweep's run {wandb.run.id}")
    return wandb.run


def _start_wandb(run: RunFolder, project: str, requested: str) -> "WandbRun":
    import wandb

    def start(mode: Any) -> "WandbRun":
        patience = {"init_timeout": WANDB_PATIENCE, "finish_timeout": WANDB_PATIENCE}
        return wandb.init(
            project=project,
            name=run.path.name,
            dir=run.path.resolve(),  # W&B's service may have another working folder.
            mode=mode,
            # This leaves `wandb.run` and any run of the user's alone.
            reinit="create_new",
            # Under a sweep's agent, W&B takes the agent's project and id in place of ours.
            id=ResumeFolder(run.saves).once("wandb", lambda: secrets.token_hex(6)),
            resume="allow" if mode == "online" else None,
            # A sweep over `env` replaces a top-level `env` subtree with a string.
            config=_wandb_config(run),
            allow_val_change=True,
            # The metadata holds the command line, and saved code the user's edits. Either may hold a secret.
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
