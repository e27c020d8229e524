"""Starting, resuming and finishing a run in its folder."""

import atexit
import math
import operator
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from reflectgym.algorithms import GRPO
from reflectgym.errors import InputError, ServiceError
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.evaluation.report.html import write_run_report
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.config import Config
from reflectgym.experiment.inputs import Inputs
from reflectgym.experiment.launch import is_main_process
from reflectgym.experiment.staging import keep_staged
from reflectgym.experiment.trust import trust
from reflectgym.io.hub import must_stay_offline
from reflectgym.plugins import MAIN, UNSAVED
from reflectgym.policies.settings import TINY
from reflectgym.progress import note
from reflectgym.settings import key_of
from reflectgym.storage.extension import reopen
from reflectgym.storage.results import Results
from reflectgym.storage.run_folder import INCIDENTAL, RunFolder, flattened
from reflectgym.storage.saves import ResumeFolder
from reflectgym.storage.tracking import Tracker

BUDGETS = ("train.steps", "train.tokens")
_BEFORE_THEY_EXISTED: dict[str, dict[str, Any]] = {
    "autoact": {
        "algo.kinds": ["single"],
        "algo.attempts": 1,
        "algo.guided_attempts": 0,
        "algo.demonstrations": False,
        "algo.reviews": "own",
    }
}


def finished_run(config: Config, needs_model: bool) -> RunFolder | None:
    """Make the quick checks, before any data is indexed. Return the run if `resume` finds it finished."""
    run = resumed_run(config)
    if run and run.is_finished and not is_extended(config, run):
        return _tidied(run)
    if config.out and is_main_process() and not run:
        RunFolder.check_free(Path(config.out).expanduser())
    if needs_model and config.model != TINY:
        must_stay_offline(config.model)
    return None


def run_to_resume(config: Config) -> RunFolder | None:
    """The run that `resume=true` names, unchecked. None if there is none yet."""
    if not (config.resume and config.out and (Path(config.out).expanduser() / "config.yaml").exists()):
        return None
    return RunFolder.open(Path(config.out).expanduser())


def resumed_run(config: Config) -> RunFolder | None:
    """That run, once its settings, code and data are known to be the same."""
    if not (run := run_to_resume(config)):
        return None
    # A setting that is newer than the run had its default there, unless that default changed the method.
    saved = dict(_defaults(config)) | _BEFORE_THEY_EXISTED.get(config.algo.name, {})
    saved |= dict(flattened(run.config()))
    wanted = dict(flattened(config.portable()))
    unread: tuple[str, ...] = INCIDENTAL
    if config.command != "train":
        unread += ("warmup.", "correction.", "train.", "lora.")
    elif not (saved["correction.episodes"] or wanted["correction.episodes"]):
        unread += ("correction.",)
    if is_extended(config, run):
        unread += BUDGETS
    for key in dict.fromkeys(["command", *wanted, *saved]):
        if saved.get(key) != wanted.get(key) and not key.startswith(unread):
            if f"{UNSAVED}:" in f"{saved.get(key)}{wanted.get(key)}":
                raise InputError(
                    f"{run.path} was started with another function or object as {key}, or with an earlier "
                    "definition of it. Choose another out=."
                )
            raise InputError(
                f"{run.path} was started with {key}={saved.get(key)}, not {wanted.get(key)}. "
                "Resume with the same settings, or choose another out=."
            )
    # An evaluation that is not finished plays its episodes again, so that a bug can be mended on the way.
    if run.is_finished or config.command == "train":
        check_unchanged(config, run)
    return run


def is_extended(config: Config, run: RunFolder) -> bool:
    """Whether these settings give a finished run a larger budget of RL, and no smaller one."""
    if config.command != "train" or not isinstance(config.algo, GRPO) or not run.is_finished:
        return False
    saved = run.config()["train"]
    then = saved["steps"], saved.get("tokens") or math.inf
    now = config.train.steps, config.train.tokens or math.inf
    return now != then and all(map(operator.ge, now, then))


def check_unchanged(config: Config, run: RunFolder) -> None:
    """Refuse to let a run stand for these settings once the code or data behind them has changed."""
    changed = _changed_files(config, run)
    if not changed and run.is_finished and "env" in (protocol := run.results()["protocol"]):
        changed = ["the tasks, the corpus or the tools"] * _data_has_changed(config, protocol)
    if changed:
        in_memory = any(name.startswith(f"{MAIN}:") for name in changed)
        raise InputError(
            f"This has changed since {run.path} was started: {', '.join(changed[:5])}. "
            "Choose another out=, or put it back as it was."
            + ' If only a log or a cache has, list its name in __shared__ = ["NAME"].'
            * in_memory
        )


def _changed_files(config: Config, run: RunFolder) -> list[str]:
    earlier = Inputs.recorded(run)
    return Inputs.of(config.portable()).changed_since(earlier) if earlier else []


def _data_has_changed(config: Config, protocol: Mapping[str, Any]) -> bool:
    env = build_env(config, config.eval.split)
    now = dict(flattened(env.protocol(Evaluator(env, config.eval).tasks)))
    if config.command == "train":
        train = env.with_split("train")
        now["training.data_fingerprint"] = train.protocol(train.tasks)["data_fingerprint"]
    then = flattened(protocol)
    return any(key.endswith("_fingerprint") and now.get(key, value) != value for key, value in then)


def _defaults(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for one in fields(settings):
        if is_dataclass(value := getattr(settings, one.name)):
            yield from _defaults(value, f"{prefix}{one.name}.")
        elif one.default is not MISSING:
            yield prefix + key_of(one.name), one.default


@contextmanager
def start_run(config: Config, label: str) -> Iterator[Tracker]:
    """Claim or reopen the run's folder, record its inputs, and hold it while the run goes."""
    if not is_main_process():
        with Tracker(RunFolder.create(_scratch_folder(), {}), mode="disabled") as tracker:
            yield tracker
        return
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{label}"
    free = (path for n in count(1) if not (path := Path(stem if n == 1 else f"{stem}-{n}")).exists())
    run = resumed_run(config) or RunFolder.create(
        Path(config.out).expanduser() if config.out else next(free), config.portable()
    )
    with run.locked():
        if changed := _changed_files(config, run):
            note(f"{', '.join(changed[:5])} changed, so every episode is played again.")
            ResumeFolder(run.saves).clear()
        if is_extended(config, run):
            reopen(run, config.portable())
        Inputs.of(config.portable()).record(run)
        keep_staged(config.portable(), run)
        trust(run)
        with Tracker(run, config.wandb.project, config.wandb.mode) as tracker:
            try:
                yield tracker
            except (KeyboardInterrupt, ServiceError):
                note(f"To go on, give the same command with out={run.path} resume=true.")
                raise


def finish_run(folder: RunFolder, results: Results) -> RunFolder:
    """Write the results, which mark the run as finished, and then its report."""
    folder.write_results(results)
    return _tidied(folder)


def _tidied(folder: RunFolder) -> RunFolder:
    """A run may have been stopped between its results and these steps."""
    if is_main_process():
        ResumeFolder(folder.saves).clear()
        if not (folder.path / "report.html").exists():
            write_run_report(folder)
    return folder


def _scratch_folder() -> Path:
    """Every process takes the same steps, so all but the first write to a folder that is thrown away."""
    folder = tempfile.mkdtemp(prefix="reflectgym-rank-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
