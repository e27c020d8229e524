"""`reflectgym sweep`: a W&B sweep file, run with no account. Run again, it does what is left."""

import json
import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.cli.compare import print_comparison
from reflectgym.errors import InputError, ReflectGymError, check_range
from reflectgym.evaluation.compare.comparison import compare
from reflectgym.evaluation.compare.files import save_comparison
from reflectgym.evaluation.compare.groups import find_runs
from reflectgym.experiment.config import Config
from reflectgym.experiment.evaluating import evaluation_config
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.lifecycle import check_unchanged
from reflectgym.experiment.sweeps.files import read_sweep
from reflectgym.experiment.training import training_config
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import read_json_values, write_atomically
from reflectgym.masking import mask_settings
from reflectgym.progress import note, progress, warn
from reflectgym.rewards import Rubric
from reflectgym.settings import read_settings
from reflectgym.storage.run_folder import RunFolder

POLL_SECONDS = 0.2
LONGEST_NAME = 120


@dataclass
class SweepSettings:
    out: str = ""
    jobs: int | None = None  # runs at once. None: one for each GPU, or else one
    count: int | None = None  # the most runs

    def __post_init__(self) -> None:
        for name in ("jobs", "count"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1)


@dataclass(frozen=True)
class Job:
    command: str
    settings: dict[str, str]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def record(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.json"


def run(arguments: Sequence[str]) -> None:
    paths, words = paths_and_settings(arguments)
    given = parse_arguments(words)
    own = {key: given.pop(key) for key in vars(SweepSettings()) if key in given}
    if len(paths) != 1 or "out" not in own:
        raise InputError("Write: reflectgym sweep FILE out=DIR [jobs=N] [count=N] [key=value ...]")
    settings = read_settings(SweepSettings, own, "sweep")
    sweep, out = read_sweep(paths[0], settings.count), Path(settings.out).expanduser()
    if swept := given.keys() & _parsed(sweep.runs[0]).keys():
        raise InputError(
            f"The sweep varies {min(swept).removesuffix('.name')}. Change its values in the file."
        )
    jobs = [
        Job(sweep.command, {**_parsed(sweep.fixed), **_parsed(varied), **given}, out / run_name(varied))
        for varied in sweep.runs
    ]
    left = [job for job in jobs if not _is_done(job)]
    note(f"{len(jobs)} runs, of which {len(jobs) - len(left)} are finished.")
    failed = _run_all(left, settings.jobs)
    if len(failed) < len(jobs):
        _summarise([job.folder for job in jobs if (job.folder / "config.yaml").exists()], out)
    if failed:
        raise ReflectGymError(f"{len(failed)} of {len(jobs)} runs failed. Run this again to retry them.")


def run_name(varied: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={value}" for key, value in mask_settings(varied).items()) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:LONGEST_NAME]
    return name if safe == name else f"{safe}-{fingerprint([name])[:6]}"


def _parsed(settings: Mapping[str, str]) -> dict[str, str]:
    return parse_arguments([f"{key}={value}" for key, value in settings.items()])


def _is_done(job: Job) -> bool:
    """This also checks the settings, so that a typo shows before the first run and not at the fortieth."""
    if fixed := job.settings.keys() & {"out", "resume"}:
        raise InputError(f"The sweep sets each run's {min(fixed)}. Take it out.")
    config = (training_config if job.command == "train" else evaluation_config)(job.settings)
    Rubric(config.rewards)
    if (job.log.exists() and not job.record.exists()) or (earlier := _recorded(job)) is None:
        raise InputError(f"{job.log.parent} has files named {job.folder.name}. Choose another out=.")
    if not (job.folder / "config.yaml").exists():
        RunFolder.check_free(job.folder)
    if not (job.folder / "results.json").exists():
        return False
    wanted = mask_settings(job.settings)
    if key := next((k for k in {**wanted, **earlier} if wanted.get(k) != earlier.get(k)), None):
        raise InputError(
            f"{job.folder} was run with {key}={earlier.get(key)}, not {wanted.get(key)}. Choose another out=."
        )
    check_unchanged(config, RunFolder.open(job.folder))
    return True


def _recorded(job: Job) -> dict[str, str] | None:
    """The settings that a job was started with. None if that file is someone else's."""
    values = read_json_values(job.record) if job.record.exists() else [{}]
    if len(values) != 1 or not isinstance(values[0], dict):
        return None
    known = {one.name for one in fields(Config)}
    is_ours = all(key.partition(".")[0] in known and isinstance(text, str) for key, text in values[0].items())
    return values[0] if is_ours else None


def _run_all(jobs: Sequence[Job], at_once: int | None) -> list[Job]:
    """Returns those that failed."""
    waiting, free, failed = deque(jobs), _places(at_once) if jobs else [], []
    running: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str]]] = {}
    try:
        with progress("Runs", len(jobs)) as advance:
            while waiting or running:
                while waiting and free:
                    job, place = waiting.popleft(), free.pop(0)
                    running[_start(job, place)] = job, place
                time.sleep(POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    job, place = running.pop(process)
                    free.append(place)
                    advance(1, job.folder.name)
                    if process.returncode:
                        failed.append(job)
                        last = (job.log.read_text(errors="replace").splitlines() or [""])[-1]
                        warn(f"{job.folder.name} failed with status {process.returncode}. {job.log}: {last}")
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
    return failed


def _places(at_once: int | None) -> list[dict[str, str]]:
    """The environment variables of each run that goes at once: its GPU, and its share of the cores."""
    import torch

    gpus = [str(index) for index in range(torch.cuda.device_count())]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    at_once = at_once or len(gpus) or 1
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // at_once))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {}) for n in range(at_once)]


def _start(job: Job, place: Mapping[str, str]) -> subprocess.Popen[bytes]:
    job.log.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(job.record, json.dumps(mask_settings(job.settings)))
    words = [f"{key}={value}" for key, value in {**job.settings, "out": job.folder, "resume": "true"}.items()]
    with job.log.open("ab") as log:
        command = [sys.executable, "-P", "-m", "reflectgym.cli", job.command, *words]
        return subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **place})


def _summarise(folders: Sequence[Path], out: Path) -> None:
    try:
        comparison = compare(find_runs(folders))
    except InputError as error:
        return note(f"The runs are in {out}, and were not compared. {error}")
    save_comparison(comparison, "episodes", out / "comparison")
    return print_comparison(comparison, out / "comparison")
