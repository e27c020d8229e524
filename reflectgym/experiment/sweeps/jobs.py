"""Running a list of jobs. `reflectgym sweep`, `-m` and `reflectgym table` all go through here.

Every job is a run with `resume=true`, so a finished one is skipped and a stopped one goes on.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from reflectgym.errors import InputError, ReflectGymError
from reflectgym.experiment.config import Config
from reflectgym.experiment.evaluating import evaluation_config, run_evaluation
from reflectgym.experiment.lifecycle import finished_run
from reflectgym.experiment.training import run_training, training_config
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import read_json_values, write_atomically
from reflectgym.masking import mask_settings
from reflectgym.progress import note, progress, warn
from reflectgym.rewards import Rubric
from reflectgym.storage.run_folder import RunFolder

POLL_SECONDS = 0.2
LONGEST_NAME = 120


@dataclass(frozen=True)
class Job:
    """One run that is to be made."""

    command: str
    """`train` or `evaluate`."""
    settings: Mapping[str, str]
    """Its settings by their dotted keys, as text."""
    folder: Path
    """Its `out`."""

    def config(self) -> Config:
        """The config that it would run. This raises an `InputError` for a bad setting."""
        return (training_config if self.command == "train" else evaluation_config)(self._given())

    def command_line(self) -> list[str]:
        """The command that makes the run in a new process."""
        words = [f"{key}={value}" for key, value in self._given().items()]
        return [sys.executable, "-P", "-m", "reflectgym.cli", self.command, *words]

    def _given(self) -> dict[str, str]:
        return {"resume": "true", **self.settings, "out": str(self.folder)}


def run_name(varied: Mapping[str, str]) -> str:
    """A folder's name that shows the settings which vary. One that had to be changed ends in a digest."""
    name = ",".join(f"{key}={value}" for key, value in mask_settings(varied).items()) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:LONGEST_NAME]
    return name if safe == name else f"{safe}-{fingerprint([name])[:6]}"


def pending(jobs: Sequence[Job]) -> list[Job]:
    """Check the jobs, so that a mistake shows before the first run starts, and return those left to do.

    A job that evaluates a run which is still to be made can only be checked when its turn comes.

    Raises:
        InputError: A setting is bad, or a folder holds a run of other settings, code or data.
    """
    left: list[Job] = []
    to_be_made: set[str] = set()
    for job in jobs:
        if job.settings.get("run") in to_be_made or not _is_finished(job):
            left.append(job)
            to_be_made.add(str(job.folder))
    note(f"{len(jobs)} runs, of which {len(jobs) - len(left)} are finished.")
    return left


def run_here(jobs: Sequence[Job]) -> Iterator[RunFolder]:
    """Run the jobs in order in this process, and yield each one's folder. The first error stops them all."""
    left = pending(jobs)
    for job in jobs:
        note(f"Run {job.folder.name}")
        if job in left:
            (run_training if job.command == "train" else run_evaluation)(job.config())
        yield RunFolder.open(job.folder)


def run_in_processes(jobs: Sequence[Job], at_once: int | None = None) -> list[Job]:
    """Run each job in a process of its own, with its output in `logs/`. A failure doesn't stop the rest.

    Args:
        jobs: Jobs that don't depend on each other.
        at_once: How many go at a time. By default it is one for each GPU, or else one.

    Returns:
        The jobs that failed.
    """
    for job in jobs:
        _check_log(job)
    waiting, failed = deque(pending(jobs)), []
    free = _places(at_once) if waiting else []
    running: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str]]] = {}
    try:
        with progress("Runs", len(waiting)) as advance:
            while waiting or running:
                while waiting and free:
                    job, place = waiting.popleft(), free.pop(0)
                    running[_start_logged(job, place)] = job, place
                time.sleep(POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    job, place = running.pop(process)
                    free.append(place)
                    advance(1, job.folder.name)
                    if process.returncode:
                        failed.append(job)
                        last = (_log(job).read_text(errors="replace").splitlines() or [""])[-1]
                        warn(
                            f"{job.folder.name} failed with status {process.returncode}. {_log(job)}: {last}"
                        )
    finally:
        _stop(list(running))
    return failed


def run_for_launcher(job: Job, working_folder: Path) -> None:
    """Run one job for a launcher that does the scheduling, and wait for it.

    It gets a process of its own, so that the launcher's worker carries no state from one run to the next.
    """
    process = subprocess.Popen(job.command_line(), cwd=working_folder)
    try:
        process.wait()
    finally:
        _stop([process])
    if process.returncode:
        raise ReflectGymError(f"The run {job.folder.name} failed.")


def _is_finished(job: Job) -> bool:
    config = job.config()
    Rubric(config.rewards, config.env.reflection)  # This loads the user's rewards, which may be misnamed.
    return finished_run(config, needs_model=False) is not None


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Send SIGTERM, on which a run saves its work, and wait for the processes to end."""
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()


def _places(at_once: int | None) -> list[dict[str, str]]:
    """The environment variables of each run that goes at once: its GPU, and its share of the cores."""
    import torch

    gpus = [str(index) for index in range(torch.cuda.device_count())]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    at_once = at_once or len(gpus) or 1
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // at_once))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {}) for n in range(at_once)]


def _start_logged(job: Job, place: Mapping[str, str]) -> subprocess.Popen[bytes]:
    _log(job).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_log(job, "json"), json.dumps(mask_settings(job.settings)))
    with _log(job).open("ab") as log:
        return subprocess.Popen(job.command_line(), stdout=log, stderr=log, env={**os.environ, **place})


def _log(job: Job, suffix: str = "log") -> Path:
    return job.folder.parent / "logs" / f"{job.folder.name}.{suffix}"


def _check_log(job: Job) -> None:
    """Refuse to write to a user's file. A log is ours if the job's settings lie beside it."""
    record = _log(job, "json")
    if not _holds_settings(record) if record.exists() else _log(job).exists():
        raise InputError(f"{record.parent} has files named {job.folder.name}. Choose another out=.")


def _holds_settings(path: Path) -> bool:
    values, known = read_json_values(path), {one.name for one in fields(Config)}
    if len(values) != 1 or not isinstance(values[0], dict):
        return False
    return all(key.partition(".")[0] in known and isinstance(text, str) for key, text in values[0].items())
