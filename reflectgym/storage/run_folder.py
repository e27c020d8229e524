"""The run folder. Users keep these, so every later release must open what this writes."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import yaml
from filelock import FileLock, Timeout

from reflectgym.errors import InputError
from reflectgym.io.files import append_json_lines, json_lines, read_json_values, read_text, write_atomically
from reflectgym.masking import mask_settings
from reflectgym.storage.results import Results

FORMAT = 2
LIBRARIES = ("reflectgym", "gymnasium", "torch", "transformers", "trl", "peft", "sentence-transformers")
RETIRED = ("policy.static_cache", "policy.lockstep")  # older runs have these, which changed only the speed
# The starts of the settings that change where a run is kept or served, or its speed, and not what it does.
INCIDENTAL = (
    *RETIRED,
    *("out", "resume", "given", "trust", "wandb.", "algo.stages_from", "warmup.cache"),
    *("endpoint.timeout", "endpoint.retries", "endpoint.concurrency", "train.vllm_"),
    *("policy.batch_size", "policy.draft_tokens", "policy.engine"),
    *("train.micro_batch", "train.gradient_checkpointing", "train.saved_groups"),
)
BEST = "best"  # This names the checkpoint that the validation tasks chose.
GROUPS = "groups.jsonl"
RL_PHASE = "rl"
WEIGHTS = ("adapter", "full_model")  # the folder of the final weights, with a LoRA and without one
# All that a run may write. A folder that has any of it already is not used.
_WRITTEN = re.compile(
    r"config\.yaml|results\.json|report\.html|adapter|base_model|checkpoints|code|given|resume|retriever|stages|wandb"
    r"|full_model|rl_state\.safetensors"
    r"|(episodes(_\w+)?|metrics|groups|trained_tasks|chosen_tasks|inputs|errors|warnings)\.jsonl|\.lock",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RunFolder:
    """The files of one run."""

    path: Path

    @staticmethod
    def check_free(path: Path) -> None:
        """Raise an `InputError` if a run in this folder would overwrite anything."""
        if path.exists() and (not path.is_dir() or (path / "config.yaml").exists()):
            held = "already holds a run" if path.is_dir() else "is a file"
            hint = ", or go on with it by resume=true" if (path / "resume").is_dir() else ""
            raise InputError(f"{path} {held}, and is never overwritten. Choose another out={hint}.")
        names = sorted(os.listdir(path)) if path.exists() else []
        # A run that was killed at once leaves only its lock, which is empty.
        theirs = [name for name in names if name != ".lock" or (path / name).lstat().st_size]
        if taken := ", ".join(filter(_WRITTEN.fullmatch, theirs)):
            raise InputError(f"{path} already has {taken}, which a run would overwrite. Choose another out=.")

    @classmethod
    def create(cls, path: Path, config: Mapping[str, Any]) -> "RunFolder":
        """Claim a folder. Call this once the input has been checked, so that a typo leaves nothing behind."""
        run = cls(path)
        cls.check_free(path)
        with run.locked():
            cls.check_free(path)
            run.write_config(config)
        return run

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Write `config.yaml`, with no secret."""
        text = yaml.safe_dump(mask_settings(config), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out of the folder. The system frees the lock if this one is killed."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is running in {self.path}. Stop it, or choose another out=."
            ) from None
        except OSError as error:
            raise InputError(
                f"Can't start a run in {self.path}: {error.strerror}. Choose another out=."
            ) from error
        try:
            yield
        finally:
            lock.release()

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Open an existing run, or raise an `InputError` that says why the folder is not one."""
        if not (path / "config.yaml").is_file():
            raise InputError(f"{path} is not a run folder: it has no config.yaml. Give the out= of a run.")
        run = cls(path)
        if not {"algo", "seed"} <= run.config().keys() or (run.is_finished and "format" not in run.results()):
            raise InputError(f"{path} is not a run folder: its config.yaml or results.json is not a run's.")
        if run.is_finished and run.results()["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer reflectgym. Upgrade to open it.")
        return run

    @property
    def adapter(self) -> Path:
        """The folder of the final adapter."""
        return self.path / "adapter"

    @property
    def full_model(self) -> Path:
        """The folder of the final model, where training changed all its weights."""
        return self.path / "full_model"

    @property
    def rl_state(self) -> Path:
        """The optimiser and the algorithm at the end of RL, from which more steps go on."""
        return self.path / "rl_state.safetensors"

    def weights(self, checkpoint: str | None = None) -> Path:
        """The folder of a checkpoint, or of the final weights. It holds an adapter or a whole model."""
        if checkpoint:
            return self.checkpoints / checkpoint
        return self.full_model if self.full_model.exists() else self.adapter

    @property
    def checkpoints(self) -> Path:
        """The folder of the adapters that were saved on the way."""
        return self.path / "checkpoints"

    @property
    def stages(self) -> Path:
        """The folder of the data that AutoAct's and FireAct's stages made."""
        return self.path / "stages"

    @property
    def code(self) -> Path:
        """Copies of the user's own code, to read. They are never run."""
        return self.path / "code"

    @property
    def saves(self) -> Path:
        """The folder of what an unfinished run needs to go on."""
        return self.path / "resume"

    @property
    def is_finished(self) -> bool:
        """Whether the run has written its results."""
        return (self.path / "results.json").exists()

    @property
    def base_model(self) -> Path:
        """The folder of the base model, which is kept only if the run built it."""
        return self.path / "base_model"

    def record_trained(self, tasks: Iterable[tuple[str, str]]) -> None:
        """Add to the record of trained tasks or queries. Each is its id, and the key that recognises it."""
        known = self.trained_tasks()
        if len(everything := dict.fromkeys([*known, *tasks])) > len(known) or not known:
            self.write("trained_tasks.jsonl", ({"id": id_, "key": key} for id_, key in everything))

    def trained_tasks(self) -> list[tuple[str, str]]:
        """The id and the key of each task or query that the run trained on."""
        path = self.path / "trained_tasks.jsonl"
        return [(row["id"], row["key"]) for row in read_json_values(path)] if path.exists() else []

    def trained_keys(self) -> set[str]:
        """The keys alone."""
        return {key for _, key in self.trained_tasks()}

    def record_chosen(self, keys: Mapping[str, str]) -> None:
        """Record the tasks that choose the best checkpoint. `keys` maps each id to its key."""
        self.write("chosen_tasks.jsonl", ({"id": id_, "key": key} for id_, key in keys.items()))

    def chosen_keys(self) -> set[str] | None:
        """The keys of the tasks that chose the best checkpoint. It is None if there is no record."""
        path = self.path / "chosen_tasks.jsonl"
        return {row["key"] for row in read_json_values(path)} if path.exists() else None

    def config(self) -> dict[str, Any]:
        """The content of `config.yaml`, less the settings that no longer exist."""
        try:
            config = dict(yaml.safe_load(read_text(self.path / "config.yaml")))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(f"{self.path / 'config.yaml'} is damaged: {error}") from error
        if isinstance(policy := config.get("policy"), dict):
            config["policy"] = {k: v for k, v in policy.items() if f"policy.{k}" not in RETIRED}
        return config

    def results(self) -> Results:
        """The content of `results.json`."""
        return cast(Results, read_json_values(self.path / "results.json")[0])

    def write_results(self, results: Results) -> None:
        """Write `results.json`, adding the format and the libraries' versions."""
        protocol = mask_settings(results["protocol"]) | {"versions": {n: version(n) for n in LIBRARIES}}
        document = {"format": FORMAT, **results, "protocol": protocol}
        write_atomically(self.path / "results.json", json.dumps(document, indent=2, allow_nan=False) + "\n")

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add rows to a JSON Lines file of the run."""
        append_json_lines(self.path / name, rows)

    def write(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write a JSON Lines file of the run atomically."""
        write_atomically(self.path / name, json_lines(rows))


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested settings, with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
