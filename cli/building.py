"""Turning a `Config` into the objects that it describes."""

import atexit
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields, is_dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from reflectgym.cli.config import Config
from reflectgym.cli.inputs import Inputs
from reflectgym.cli.launch import is_main_process
from reflectgym.cli.tables import print_results
from reflectgym.cli.trust import trust
from reflectgym.envs import ToolEnv, make_env
from reflectgym.errors import InputError, ServiceError
from reflectgym.evaluation.evaluate import Exam
from reflectgym.evaluation.report import write_run_report
from reflectgym.evaluation.retrieval_data import HELD_OUT, RetrievalData, from_tasks, load_retrieval_data
from reflectgym.evaluation.run_folder import INCIDENTAL, RunFolder, flattened
from reflectgym.evaluation.tracking import Tracker
from reflectgym.hub import must_stay_offline
from reflectgym.masking import mask_settings
from reflectgym.policies.settings import ENDPOINT, TINY
from reflectgym.progress import note

_PATH_SETTINGS = (
    "data",
    "model",
    "run",
    "corpus",
    "tools",
    "extra_tools",
    "brief",
    "library",
    "teacher",
    "meta_agent",
    "stages_from",
)
_NOT_PATHS = (TINY, ENDPOINT, "pooled", "own")


def build_env(config: Config, split: str | None) -> ToolEnv:
    settings = asdict(config.env)
    return make_env(
        settings.pop("name"), split=split, rewards=config.rewards, retriever=config.retriever, **settings
    )


def build_retrieval_data(config: Config) -> RetrievalData:
    if config.data is not None:
        return load_retrieval_data(Path(config.data).expanduser())
    env = build_env(config, "train")
    splits = {
        "train": env,
        "validation": env.with_split("validation"),
        "test": env.with_split(env.report_split),
    }
    if config.eval.split and config.eval.split not in (HELD_OUT, *splits):
        splits[config.eval.split] = env.with_split(config.eval.split)
    tools = {
        name: tool.spec for part in splits.values() for name, tool in part.tool_pool(part.tasks[0]).items()
    }
    if any(need.call.name not in tools for task in env.tasks for need in task.needs or ()):
        raise InputError(
            f"Each task of {env.name} has tools of its own, so there is no pool to retrieve from. "
            "For bfcl, set env.pool=all."
        )
    return from_tasks(list(tools.values()), {name: part.tasks for name, part in splits.items()})


def check_can_start(config: Config, needs_model: bool) -> None:
    """The quick checks, before any data is downloaded or indexed."""
    if config.out and is_main_process() and not resumed_run(config):
        RunFolder.check_free(Path(config.out).expanduser())
    if needs_model and config.model != TINY:
        must_stay_offline(config.model)


def resumed_run(config: Config) -> RunFolder | None:
    """The run that `resume=true` goes on with. None if there is none yet."""
    if not (config.resume and config.out and (Path(config.out).expanduser() / "config.yaml").exists()):
        return None
    run = RunFolder.open(Path(config.out).expanduser())
    # A setting that is newer than the run had its default there.
    saved = dict(_defaults(config)) | dict(flattened(run.config()))
    wanted = dict(flattened(portable(config)))
    for key in dict.fromkeys(["command", *wanted, *saved]):
        if saved.get(key) != wanted.get(key) and not key.startswith(INCIDENTAL):
            raise InputError(
                f"{run.path} was started with {key}={saved.get(key)}, not {wanted.get(key)}. "
                "Resume with the same settings, or choose another out=."
            )
    # An evaluation that is not finished plays its episodes again, so that a bug can be mended on the way.
    if run.is_finished or config.command == "train":
        check_unchanged(config, run)
    return run


def check_unchanged(config: Config, run: RunFolder) -> None:
    """Refuse to let a run stand for these settings once the code or data behind them has changed."""
    changed = _changed_files(config, run)
    if not changed and run.is_finished and "env" in (protocol := run.results()["protocol"]):
        changed = ["the tasks, the corpus or the tools"] * _data_has_changed(config, protocol)
    if changed:
        raise InputError(
            f"This has changed since {run.path} was started: {', '.join(changed[:5])}. "
            "Choose another out=, or put it back as it was."
        )


def _changed_files(config: Config, run: RunFolder) -> list[str]:
    earlier = Inputs.recorded(run)
    return Inputs.of(portable(config)).changed_since(earlier) if earlier else []


def _data_has_changed(config: Config, protocol: Mapping[str, Any]) -> bool:
    env = build_env(config, config.eval.split)
    now = dict(flattened(env.protocol(Exam(env, config.eval).tasks)))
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
            yield prefix + one.name, one.default


@contextmanager
def start_run(config: Config, label: str) -> Iterator[Tracker]:
    if not is_main_process():
        with Tracker(RunFolder.create(_scratch_folder(), {}), mode="disabled") as tracker:
            yield tracker
        return
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{label}"
    free = (path for n in count(1) if not (path := Path(stem if n == 1 else f"{stem}-{n}")).exists())
    run = resumed_run(config) or RunFolder.create(
        Path(config.out).expanduser() if config.out else next(free), portable(config)
    )
    with run.locked():
        if changed := _changed_files(config, run):
            note(f"{', '.join(changed[:5])} changed, so every episode is played again.")
            shutil.rmtree(run.saves, ignore_errors=True)
        Inputs.of(portable(config)).record(run)
        trust(run)
        with Tracker(run, config.wandb.project, config.wandb.mode) as tracker:
            try:
                yield tracker
            except (KeyboardInterrupt, ServiceError):
                note(f"To go on, give the same command with out={run.path} resume=true.")
                raise


def finish_run(folder: RunFolder, results: dict[str, Any]) -> None:
    protocol = results["protocol"]
    protocol["inputs"] = inputs.protocol() if (inputs := Inputs.recorded(folder)) else {}
    if folder.config().get("command") == "train":
        protocol["training"]["inputs"] = protocol["inputs"]
    folder.write_results(results)
    wrap_up(folder)


def wrap_up(folder: RunFolder) -> None:
    """What follows the results. A run may have been stopped in between."""
    if is_main_process():
        shutil.rmtree(folder.saves, ignore_errors=True)
        if not (folder.path / "report.html").exists():
            write_run_report(folder)
        print_results(folder.results(), folder)


def _scratch_folder() -> Path:
    """Every rank takes the same steps, and all but the first write to a folder that is thrown away."""
    folder = tempfile.mkdtemp(prefix="reflectgym-rank-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def portable(config: Config) -> dict[str, Any]:
    """The config as it is saved: with no secret, and with paths that hold in any working directory."""
    return mask_settings(with_absolute_paths(asdict(config)))


def with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    def resolved(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: resolved(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [resolved(key, item) for item in value]
        if not isinstance(value, str):
            return value
        if value.startswith("mcp:"):
            return re.sub(r"(?<=[ :])[\w./-]+\.(py|m?js|ts|sh)(?!\S)", _absolute_script, value)
        if ":" in value:  # such as file.py:function or sql:file.db
            return ":".join(
                os.path.abspath(part) if os.path.isfile(part) else part for part in value.split(":")
            )
        if key in _PATH_SETTINGS and value not in _NOT_PATHS and os.path.exists(value):
            return os.path.abspath(value)
        return value

    return resolved("", settings)


def _absolute_script(word: re.Match[str]) -> str:
    return shlex.quote(os.path.abspath(word[0])) if os.path.isfile(word[0]) else word[0]
