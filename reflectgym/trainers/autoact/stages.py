"""Stages of a pipeline. Each saves its output in the run folder, and is done once for the same inputs."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError, ReflectGymError
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import read_json_values
from reflectgym.progress import note
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker

StageCounts = Mapping[str, float]
RECORD = "stage.json"


class NothingMade(ReflectGymError):
    """A stage has no output. The message gives the reason and what to try."""


class Stages:
    """Runs stages, or takes them from this run's folder or from a `donor` run with the same inputs."""

    def __init__(self, tracker: Tracker, donor: RunFolder | None) -> None:
        self.tracker, self.donor = tracker, donor
        self.yields: dict[str, StageCounts] = {}
        self.keys: dict[str, str] = {}  # of the stages so far, as an input of one that builds on them all

    def do(self, name: str, inputs: Iterable[Any], make: Callable[[Path], StageCounts]) -> Path:
        """The folder that `make` fills. `inputs` are all that its content depends on."""
        folder, key = self.tracker.run.stages / name, fingerprint(inputs)
        source = "done before" if folder.exists() else self._fill(folder, key, make)
        record = _record(folder)
        if record["key"] != key:
            raise InputError(f"The data or tools have changed since {folder} was made. Choose another out=.")
        self.yields[name], self.keys[name] = record["yield"], key
        self.tracker.log(f"yield_{name}", 0, record["yield"])
        note(f"Stage {name}{source and f' ({source})'}: {describe_counts(record['yield'])}")
        return folder

    def _fill(self, folder: Path, key: str, make: Callable[[Path], StageCounts]) -> str:
        draft = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        donor, source = self.donor, ""
        if donor and (theirs := donor.stages / folder.name).exists() and _record(theirs)["key"] == key:
            shutil.copytree(theirs, draft)
            source = f"from {donor.path}"
        else:
            self.tracker.saves.pin(f"stage_{folder.name}", [key])
            draft.mkdir(parents=True)
            try:
                made = make(draft)
            except NothingMade as error:
                raise NothingMade(
                    f"Stage {folder.name} yielded nothing. {error} Its output is in {draft}. "
                    f"A new run keeps the earlier stages with algo.stages_from={self.tracker.run.path}."
                ) from None
            (draft / RECORD).write_text(json.dumps({"key": key, "yield": made}, indent=2) + "\n")
        draft.rename(folder)
        return source


def describe_counts(counts: StageCounts) -> str:
    """Counts as words for a message."""
    return ", ".join(f"{name.replace('_', ' ')} {count:g}" for name, count in counts.items())


def _record(folder: Path) -> dict[str, Any]:
    return read_json_values(folder / RECORD)[0]
