"""Finding runs, checking that their scores can be compared, and grouping them by what differs."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from reflectgym.algorithms import GRPO
from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.protocols import first_difference, protocol_keys
from reflectgym.evaluation.reward_versions import rewards_version
from reflectgym.evaluation.scores import has_too_many_errors, task_count
from reflectgym.evaluation.stages import was_corrected
from reflectgym.io.cache import fingerprint
from reflectgym.masking import mask_settings
from reflectgym.settings import by_key
from reflectgym.storage.results import Results
from reflectgym.storage.run_folder import INCIDENTAL, RunFolder, flattened

# These settings never set two methods apart. Data does, but by its fingerprint and not by its path.
_NO_PART_OF_A_METHOD = (
    *("seed", "command", "run", "env.data", "env.hold_out", "eval.untrained", "policy.device"),
    *("train.save_every", "train.validation_tasks", "name", "given", "trust", "endpoint.key_variable"),
)
_OF_TRAINING = ("algo.", "warmup.", "correction.", "train.", "lora.")
_ALSO_IN_TRAINING = ("env.", "rewards.", "retriever.", "policy.max_", "policy.dtype")
KIND, TRAINED_ON, STARTED_FROM = "kind", "trained.data", "trained.from"
CORRECTED, TRAINED_UNDER = "correction", "trained.rewards_version"
DIGEST = "@"  # KEY@ holds the digest of the code or the files that the setting KEY names.
# GRPO's estimator never reads gamma, so that setting can't make a run less like GRPO.
PLAIN_GRPO = {f"algo.{key}": value for key, value in by_key(GRPO()).items() if key not in ("name", "gamma")}
_ABSOLUTE_PATH = re.compile(r"(?<![^\s:'])/(?!/)[^:']+")


@dataclass
class ComparedRun:
    """A run as a comparison sees it: its score, its seed, and the settings that make its method."""

    folder: RunFolder

    @cached_property
    def results(self) -> Results:
        """Its `results.json`."""
        return self.folder.results()

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its `config.yaml`."""
        return self.folder.config()

    @cached_property
    def flaw(self) -> str | None:
        """Why it has no score that could be ranked, or None if it has one."""
        if not self.folder.is_finished:
            return "did not finish"
        if has_too_many_errors(self.results):
            return f"{self.results['errors']} of its {task_count(self.results)} episodes failed"
        return None

    @cached_property
    def training(self) -> Mapping[str, Any]:
        """The record of its policy's training, which is empty for an untrained policy."""
        return self.results["protocol"].get("training") or {}

    @cached_property
    def stage_before_rl(self) -> str | None:
        """The stage that its RL started from, or None if it had no RL."""
        if not self.training.get("rl_episodes"):
            return None
        if self.training.get("correction"):
            return "correction"
        return next((one for one in reversed(self.results.get("stages", {})) if one != "rl"), "warm_start")

    @cached_property
    def given(self) -> set[str]:
        """The keys that were set by hand, in this run or in the one that it evaluates."""
        sources = (self.config, self.results["protocol"].get("run_settings", {}), self.training)
        return {key for source in sources for key in source.get("given") or ()}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What makes its method. `trained.KEY` is a setting that an evaluated run had in training."""
        protocol = self.results["protocol"]
        own = _flat(self.config, protocol)
        ran = _flat(protocol.get("run_settings") or self.config, self.training)
        policy = own.pop("policy.name", "local")
        found = {KIND: self.training.get("algo") or ("untrained" if policy == "local" else policy)}
        found |= {key: value for key, value in own.items() if not key.startswith(_OF_TRAINING)}
        if self.training:
            if policy != ran.get("policy.name", "local"):
                found["policy.name"] = policy
            found |= {key: value for key, value in ran.items() if key.startswith(_OF_TRAINING)}
            other = (key for key in ran if key.startswith(_ALSO_IN_TRAINING) or key.endswith(DIGEST))
            other = (key for key in other if not key.startswith(_OF_TRAINING) and ran[key] != own.get(key))
            found |= {f"trained.{key}": ran[key] for key in other if key not in _NO_PART_OF_A_METHOD}
            found[TRAINED_ON] = self.training.get("data_fingerprint")
            del found["algo.name"]
            if start := self.training.get("started_from"):
                found[STARTED_FROM] = start["method"]
            # A run with no correction is one method with those from before there was any.
            found[CORRECTED] = "on" if was_corrected(protocol) else "off"
            if not was_corrected(protocol):
                found = {key: value for key, value in found.items() if not key.startswith("correction.")}
            # The record of an unfinished run has no count of episodes.
            if self.training.get("rl_episodes", not self.training.get("finished", True)):
                found[TRAINED_UNDER] = rewards_version(self.training)
        return {
            k: v for k, v in found.items() if k not in _NO_PART_OF_A_METHOD and not k.startswith(INCIDENTAL)
        }

    def is_older(self, key: str) -> bool:
        """Whether this setting was saved before runs recorded which ones were given by hand."""
        ran = self.results["protocol"].get("run_settings") if key.startswith(_OF_TRAINING) else None
        return "given" not in (ran or self.config)

    @property
    def name(self) -> str | None:
        """The label that the user gave its method."""
        name = self.config.get("name")
        return None if name in (None, "") else str(name)

    @cached_property
    def seed(self) -> int:
        """The seed of its training, or else of its evaluation."""
        return self.training["seed"] if self.training else self.config["seed"]


def _flat(config: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    digests = {key + DIGEST: digest for key, digest in (record.get("inputs") or {}).items()}
    # A run from before this setting had the built-in prompt, and is one method with those that still do.
    flat = {"env.system_prompt": None} | dict(flattened(mask_settings(config))) | digests
    if flat.get("env.tokenizer") in (None, flat.get("model")):  # the model stands for its own tokenizer
        flat.pop("env.tokenizer", None)
    return flat


def method_digest(config: Mapping[str, Any]) -> str:
    """A short digest of a training's settings, which its seeds share."""
    own = ((key, value) for key, value in flattened(config) if key not in _NO_PART_OF_A_METHOD)
    return fingerprint(sorted((k, str(v)) for k, v in own if not k.startswith((*INCIDENTAL, "eval."))))[:6]


def find_runs(paths: Sequence[Path]) -> list[ComparedRun]:
    """Each path is a run, or a folder with runs somewhere below it. Runs with a `flaw` are among them."""
    runs = list(map(ComparedRun, dict.fromkeys(found for path in paths for found in _run_folders(path))))
    finished = [run for run in runs if run.folder.is_finished]
    if not finished:
        raise InputError(f"There is no finished run in {', '.join(map(str, paths))}.")
    if other := next((run for run in finished if not (run.folder.path / "episodes.jsonl").exists()), None):
        raise InputError(f"{other.folder.path} has no episodes. A retriever's run can't be compared here.")
    return runs


def _run_folders(path: Path) -> Iterator[RunFolder]:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give runs, or folders that hold runs.")
    for folder, inside, files in os.walk(path.resolve()):
        inside[:] = sorted(name for name in inside if not name.startswith(".") and "config.yaml" not in files)
        if "config.yaml" in files:
            yield RunFolder.open(Path(folder))


def check_protocols(runs: Sequence[ComparedRun], allowed: Collection[str]) -> list[str]:
    """Refuse runs whose protocols differ, except in `allowed` keys. Return those in which they do differ."""
    protocols = {str(run.folder.path): run.results["protocol"] for run in runs}
    keys = protocol_keys(protocols.values(), [run.config.get("env", {}) for run in runs])
    for key in allowed:
        check_choice("allow", key, keys)
    differences = {key: found for key in keys if (found := first_difference(protocols, key))}
    if refused := [key for key in differences if key not in allowed]:
        key = refused[0]
        raise InputError(
            f"These runs can't be ranked, since they differ in {key}: {differences[key]}. "
            f"Evaluate them alike, or, if that is what you study, add allow={key}."
        )
    return list(differences)


def group_runs(runs: Sequence[ComparedRun]) -> dict[str, list[ComparedRun]]:
    """Group runs into methods, by `name` or else by a label that says what differs, in order of seed."""
    runs = sorted(runs, key=lambda run: run.seed)
    _unite_copies(runs)
    methods = _by_settings(runs)
    groups: dict[str, list[ComparedRun]] = defaultdict(list)
    unnamed = []
    for members in methods.values():
        names = {run.name for run in members if run.name}
        for run in members:
            if name := run.name or (min(names) if len(names) == 1 else None):
                groups[name].append(run)
            else:
                unnamed.append(run)
    for label, members in _by_settings(unnamed).items():
        groups[label] += members
    method_of = {id(run): label for label, members in methods.items() for run in members}
    for label, members in groups.items():
        for earlier, later in pairwise(members):
            both = f"{earlier.folder.path} and {later.folder.path} are both {label}"
            if (first := method_of[id(earlier)]) != (second := method_of[id(later)]):
                raise InputError(
                    f"{both}, but one is {first} and the other {second}. "
                    "Give each method its own name, by name= or in its runs' config.yaml."
                )
            if earlier.seed == later.seed:
                raise InputError(
                    f"{both} with seed {later.seed}, and would count as two seeds. Leave one out."
                )
    return dict(sorted(groups.items()))


def default_baseline(groups: Mapping[str, Sequence[ComparedRun]]) -> str:
    """The label of the method that is nearest to plain GRPO. The user's own code comes last."""

    def distance(label: str) -> tuple[bool, bool, int, int]:
        settings = groups[label][0].settings
        is_grpo = settings[KIND] == "grpo"
        changes = sum(settings.get(key, value) != value for key, value in PLAIN_GRPO.items())
        estimator = settings.get("algo.estimator", "grpo")
        own_rewards = sum(key.endswith(".function") and bool(value) for key, value in settings.items())
        other = estimator != "grpo"
        is_own = ":" in estimator or f"algo.name{DIGEST}" in settings
        return is_own, not is_grpo, changes + len(PLAIN_GRPO) * other if is_grpo else 0, own_rewards

    return min(groups, key=distance)


def _unite_copies(runs: Sequence[ComparedRun]) -> None:
    """Give copies of one file the same path, since a copy in another folder is the same method."""
    spellings: dict[tuple[str, str, str], Any] = {}
    for run in runs:
        for key, value in run.settings.items():
            if digest := run.settings.get(key + DIGEST):
                run.settings[key] = spellings.setdefault((key, str(digest), _shortened(value, 1)), value)


def _by_settings(runs: Sequence[ComparedRun]) -> dict[str, list[ComparedRun]]:
    given = {key for run in runs for key in run.given}
    keys = list(dict.fromkeys(key for run in runs for key in run.settings if key != KIND))

    def bears_on(run: ComparedRun, key: str) -> bool:
        if key.startswith("train.") and run.settings[KIND] == "sft":
            return False
        if key in run.settings or key.endswith(DIGEST):
            return True
        if key.startswith("correction.") and run.settings.get(CORRECTED) != "on":
            return False
        if key in later and run.is_older(key):
            return key in given and (bool(run.training) or not key.startswith(_OF_TRAINING))
        return not key.startswith((*_OF_TRAINING, TRAINED_ON, TRAINED_UNDER, CORRECTED))

    # An older run lacks the settings that came later, and had what is now their default.
    later = {key for key in keys if not any(key in run.settings and run.is_older(key) for run in runs)}
    later -= {key for key in keys if key.startswith("trained.")}
    shown = [KIND] if _kinds(runs, [KIND]) > 1 else []
    for key in sorted(keys, key=lambda key: (key == TRAINED_ON, key.endswith(DIGEST))):
        having = [run for run in runs if bears_on(run, key)]
        # An algorithm's name stands for its preset, and a setting for the file or the data that it chose.
        may_be_implied = (
            key == TRAINED_ON or key.endswith(DIGEST) or (key.startswith("algo.") and key not in given)
        )
        implied = may_be_implied and _kinds(having, [*shown, key]) == _kinds(having, shown)
        if _kinds(having, [key]) > 1 and not implied:
            shown.append(key)
    words = {key: _words(key, [run.settings[key] for run in runs if key in run.settings]) for key in shown}
    groups: dict[str, list[ComparedRun]] = defaultdict(list)
    for run in runs:
        stated = [key for key in shown if key in run.settings and bears_on(run, key)]
        label = " ".join(words[key][str(run.settings[key])] for key in stated)
        groups[label or _plain_label(run)].append(run)
    return groups


def _plain_label(run: ComparedRun) -> str:
    """The label where nothing differs. A user's own estimator is named, so that it can't pass for GRPO."""
    estimator = run.settings.get("algo.estimator", "")
    return f"algo.estimator={_shortened(estimator, 1)}" if ":" in estimator else str(run.settings[KIND])


def _words(key: str, values: Sequence[Any]) -> dict[str, str]:
    """What a label says for each value. Paths and digests are as short as keeps them apart."""
    texts = set(map(str, values))
    start = "" if key == KIND else key if key.endswith(DIGEST) else f"{key}="
    for depth in range(1, max(map(len, texts)) + 1):
        short = {
            text: text[: 6 * depth] if key.endswith(DIGEST) else _shortened(text, depth) for text in texts
        }
        if len(set(short.values())) == len(texts):
            return {text: start + word for text, word in short.items()}
    return {text: start + text for text in texts}


def _shortened(value: Any, depth: int) -> str:
    return _ABSOLUTE_PATH.sub(lambda path: "/".join(path[0].split("/")[-depth:]), str(value))


def _kinds(runs: Sequence[ComparedRun], keys: Sequence[str]) -> int:
    return len({json.dumps([run.settings.get(key) for key in keys]) for run in runs})
