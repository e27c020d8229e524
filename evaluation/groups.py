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
from reflectgym.evaluation.run_folder import INCIDENTAL, RunFolder, flattened
from reflectgym.progress import warn

# What makes the examination, with what each environment says of its data. The model, the rewards and the way
# of reflecting belong to the method.
PROTOCOL = (
    "env",
    "split",
    "data_fingerprint",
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
    "match",
    "decoding",
    "attempts",
    "tasks_trained_on",
)
# Data is told apart by its fingerprint.
_NO_PART_OF_A_METHOD = (
    *("seed", "command", "run", "env.data", "env.hold_out", "eval.untrained", "policy.device"),
    *("train.save_every", "train.validation_tasks"),
)
_OF_TRAINING = ("algo.", "warmup.", "train.", "lora.")
_ALSO_IN_TRAINING = ("env.", "rewards.", "retriever.", "policy.max_", "policy.dtype")
NAME, TRAINED_ON = "name", "trained.data"


@dataclass
class Run:
    folder: RunFolder

    @cached_property
    def results(self) -> dict[str, Any]:
        return self.folder.results()

    @cached_property
    def training(self) -> dict[str, Any]:
        return self.results["protocol"].get("training") or {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What makes its method. `trained.KEY` is a setting that an evaluated run had in training."""
        own = dict(flattened(self.folder.config()))
        ran = dict(flattened(self.results["protocol"].get("run_settings", {}))) or own
        policy = own.pop("policy.name", "local")
        found = {NAME: self.training.get("algo") or ("untrained" if policy == "local" else policy)}
        found |= {key: value for key, value in own.items() if not key.startswith(_OF_TRAINING)}
        if self.training:
            if ran is not own and policy != ran["policy.name"]:
                found["policy.name"] = policy
            found |= {key: value for key, value in ran.items() if key.startswith(_OF_TRAINING)}
            other = (key for key in ran if key.startswith(_ALSO_IN_TRAINING) and ran[key] != own.get(key))
            found |= {f"trained.{key}": ran[key] for key in other if key not in _NO_PART_OF_A_METHOD}
            found[TRAINED_ON] = self.training.get("data_fingerprint")
            del found["algo.name"]
        return {
            k: v for k, v in found.items() if k not in _NO_PART_OF_A_METHOD and not k.startswith(INCIDENTAL)
        }

    @property
    def described(self) -> list[str]:
        protocol = self.results["protocol"]
        return [
            key
            for part in (protocol, *protocol.get("parts", {}).values())
            for key in part.get("described", ())
        ]

    def protocol(self, key: str) -> Any:
        """A mixture has most keys once for each of its parts."""
        protocol = self.results["protocol"]
        of_parts = {name: part.get(key) for name, part in protocol.get("parts", {}).items()}
        return protocol.get(key, of_parts or None)

    @cached_property
    def seed(self) -> int:
        return self.training["seed"] if self.training else self.folder.config()["seed"]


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
    keys = dict.fromkeys([*PROTOCOL, *(key for run in runs for key in run.described)])
    for key in allowed:
        check_choice("allow", key, keys)
    differing = []
    for key in keys:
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
    given = {key for run in runs for key in run.training.get("given", ())}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    shown = [NAME] if _kinds(runs, [NAME]) > 1 else []
    for key in sorted(keys.keys() - {NAME}, key=lambda key: (key == TRAINED_ON, list(keys).index(key))):
        having = [run for run in runs if _bears_on(run, key)]
        # An algorithm's name stands for its preset, and the settings that chose the data stand for it.
        may_be_implied = key == TRAINED_ON or (key.startswith("algo.") and key not in given)
        implied = may_be_implied and _kinds(having, [*shown, key]) == _kinds(having, shown)
        if _kinds(having, [key]) > 1 and not implied:
            shown.append(key)
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.seed):
        stated = [key for key in shown if key in run.settings and _bears_on(run, key)]
        words = (run.settings[key] if key == NAME else f"{key}={run.settings[key]}" for key in stated)
        groups[" ".join(words) or run.settings[NAME]].append(run)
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


def _bears_on(run: Run, key: str) -> bool:
    if key.startswith("train.") and run.settings[NAME] == "sft":
        return False
    return key in run.settings if key.startswith((*_OF_TRAINING, TRAINED_ON)) else True
