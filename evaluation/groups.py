"""Finding runs, checking that their scores can be compared, and grouping them by what differs."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.run_folder import RunFolder, flattened
from reflectgym.progress import warn

# What makes the examination. The model, the rewards and the way of reflecting belong to the method.
PROTOCOL = (
    "env",
    "split",
    "data_fingerprint",
    "corpus_fingerprint",
    "corpus_retriever",
    "tools_fingerprint",
    "tool_retriever",
    "k",
    "candidates",
    "hits",
    "search_only",
    "max_steps",
    "result_chars",
    "faults",
    "metric",
    "decoding",
    "attempts",
    "tasks_trained_on",
)
# These change where a run is kept, or how fast it goes. Data is told apart by its fingerprint.
_NO_PART_OF_A_METHOD = (
    *("seed", "out", "resume", "run", "env.data", "eval.untrained", "algo.stages_from", "warmup.cache"),
    *("policy.batch_size", "policy.draft_tokens", "policy.static_cache", "policy.device"),
    *("train.micro_batch", "train.gradient_checkpointing", "train.save_every", "train.validation_tasks"),
    *("wandb.project", "wandb.mode", "endpoint.timeout", "endpoint.retries", "endpoint.concurrency"),
)


@dataclass
class Run:
    folder: RunFolder

    @cached_property
    def results(self) -> dict[str, Any]:
        return self.folder.results()

    @cached_property
    def settings(self) -> dict[str, Any]:
        config = self.folder.config()
        if training := self.results["protocol"].get("training"):
            # An evaluation's own config has no part in the training.
            config["algo"] = config["algo"] if not config["run"] else training["algo_settings"]
            config["seed"] = training["seed"]
        return dict(flattened(config))

    def protocol(self, key: str) -> Any:
        """A mixture has most keys once for each of its parts."""
        protocol = self.results["protocol"]
        of_parts = {name: part.get(key) for name, part in protocol.get("parts", {}).items()}
        return protocol.get(key, of_parts or None)

    @property
    def seed(self) -> int:
        return self.settings["seed"]


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run, or a folder with runs somewhere below it."""
    folders = list(dict.fromkeys(found for path in paths for found in _run_folders(path)))
    if unfinished := [str(folder.path) for folder in folders if not folder.is_finished]:
        warn(f"These runs did not finish, and are left out, which may bias the rest: {', '.join(unfinished)}")
    runs = [Run(folder) for folder in folders if folder.is_finished]
    if not runs:
        raise InputError(f"There is no finished run in {', '.join(map(str, paths))}.")
    if other := next((run for run in runs if not (run.folder.path / "episodes.jsonl").exists()), None):
        raise InputError(f"{other.folder.path} has no episodes. A retriever's run can't be compared here.")
    return runs


def _run_folders(path: Path) -> Iterator[RunFolder]:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give runs, or folders that hold runs.")
    for folder, inside, files in os.walk(path.resolve()):
        inside[:] = sorted(name for name in inside if not name.startswith(".") and "config.yaml" not in files)
        if "config.yaml" in files:
            yield RunFolder.open(Path(folder))


def check_protocols(runs: Sequence[Run], allowed: Collection[str]) -> list[str]:
    """The allowed keys in which the runs do differ."""
    for key in allowed:
        check_choice("allow", key, PROTOCOL)
    differing = []
    for key in PROTOCOL:
        value = runs[0].protocol(key)
        if other := next((run for run in runs if run.protocol(key) != value), None):
            if key not in allowed:
                raise InputError(
                    f"These runs can't be ranked, since they differ in {key}: {runs[0].folder.path} has "
                    f"{value}, and {other.folder.path} has {other.protocol(key)}. "
                    f"Evaluate them alike, or, if that is what you study, add allow={key}."
                )
            differing.append(key)
    return differing


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By a label that names what differs. Each group's runs are in the order of their seeds."""
    keys = dict.fromkeys(["algo.name", "policy.name", *(key for run in runs for key in run.settings)])
    shown: list[str] = []
    for key in (key for key in keys if key not in _NO_PART_OF_A_METHOD):
        # An algorithm's name stands for its preset.
        implied = key.startswith("algo.") and _kinds(runs, [*shown, key]) == _kinds(runs, shown)
        if _kinds(runs, [key]) > 1 and not implied and not _follows_from_sft(runs, key):
            shown.append(key)
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.seed):
        parts = (_words(key, run.settings[key]) for key in shown if key in run.settings)
        groups[" ".join(parts) or _name(run)].append(run)
    for label, members in groups.items():
        for earlier, later in pairwise(members):
            if earlier.seed == later.seed:
                raise InputError(
                    f"{earlier.folder.path} and {later.folder.path} are both {label} with seed {later.seed}, "
                    "and would count as two seeds. Leave one out."
                )
    return dict(sorted(groups.items()))


def _kinds(runs: Sequence[Run], keys: Sequence[str]) -> int:
    return len({json.dumps([run.settings.get(key) for key in keys]) for run in runs})


def _follows_from_sft(runs: Sequence[Run], key: str) -> bool:
    with_rl = [run for run in runs if run.settings.get("algo.name") != "sft"]
    return key.startswith("train.") and _kinds(with_rl, [key]) <= 1


def _words(key: str, value: Any) -> str:
    return str(value) if key in ("algo.name", "policy.name") else f"{key}={value}"


def _name(run: Run) -> str:
    return run.settings["algo.name" if run.results["protocol"].get("training") else "policy.name"]
