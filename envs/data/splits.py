"""Which split each file of a data folder belongs to. A data file is used, or it is named."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.io.files import RECORD_SUFFIXES, each_record, is_hidden, suffix_of
from reflectgym.io.tables import TABLE_SUFFIXES, match_key, read_table
from reflectgym.progress import note, warn


def preferred(files: Sequence[Path], is_wanted: Callable[[str], bool], reason: str) -> list[Path]:
    """The files whose lower-case names are wanted, or else all. Those that are left out are named."""
    kept = [file for file in files if is_wanted(file.name.lower())] or list(files)
    if left_out := [file.name for file in files if file not in kept]:
        note(f"Not read: {', '.join(left_out)}, since {reason}. To play such a file, set env.data= to it.")
    return kept


# These name a held-out file only where no other word does, as they don't in `my_eval_train.csv`.
HELD_OUT_WORDS = ("eval", "evals", "evaluation", "holdout", "heldout")
_SPLIT_WORDS = ("train", "test", "dev", "val", "valid", "validation", *HELD_OUT_WORDS)
_READABLE = (*TABLE_SUFFIXES, *RECORD_SUFFIXES)
_OTHER_DATA = (
    *(".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".tab", ".psv", ".xml", ".json5", ".jsonc"),
    *(".arrow", ".feather", ".avro", ".orc", ".pq", ".pkl", ".pickle", ".h5", ".db", ".sqlite"),
    *(".zip", ".tar", ".tgz", ".zst", ".bz2", ".xz", ".7z", ".rar"),
)
_PERHAPS_DATA = (".txt", ".dat", ".yaml", ".yml", ".docx", ".pdf", "")
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class FolderLayout:
    """What an environment looks for in a folder."""

    split_of_word: Mapping[str, str]
    suffixes: Sequence[str]
    task_fields: Collection[str]  # a file whose first row fills one of these holds tasks

    def sort(self, folder: Path, in_use: Callable[[Path], bool]) -> dict[str, list[Path]]:
        """Each split's files. Those that are `in_use` serve something else, such as the corpus."""
        entries = _entries(folder)
        splits: dict[str, list[Path]] = {}
        for file in filter(self._is_readable, entries):
            if not in_use(file) and (split := self._split_of(file)):
                splits.setdefault(split, []).append(file)
        rest = [e for e in entries if not in_use(e) and not any(e in files for files in splits.values())]
        for inner in filter(Path.is_dir, rest):
            split = self.split_of_word.get("".join(_words(inner.name)))
            if split and split not in splits and (files := self._files_in(inner)):
                splits[split] = files
        if "test" in self.split_of_word.values():
            held_out = [f for f in filter(self._is_readable, rest) if set(_words(f.name)) & {*HELD_OUT_WORDS}]
            held_out = [file for file in held_out if self._holds_tasks(file)]
            if held_out and (free := [split for split in ("test", "validation") if split not in splits]):
                splits[free[0]] = held_out
        if not splits:
            raise InputError(
                f"{folder} has no {'/'.join(self.suffixes)} file named for a split "
                f"({', '.join(self.split_of_word)}). It holds: {', '.join(e.name for e in entries)[:500]}. "
                "Rename the files, or set env.data= to one of them."
            )
        used = {file for files in splits.values() for file in files}
        inside = [file for entry in rest if entry.is_dir() for file in _entries(entry)]
        left = [f for f in [*rest, *inside] if f.is_file() and f not in used and not in_use(f)]
        self._account_for(folder, left, splits)
        return splits

    def _is_readable(self, file: Path) -> bool:
        return suffix_of(file) in self.suffixes and file.is_file()

    def _files_in(self, folder: Path) -> list[Path]:
        return list(filter(self._is_readable, _entries(folder)))

    def _split_of(self, file: Path) -> str | None:
        words = _words(file.name)
        named = list(dict.fromkeys(split for word, split in self.split_of_word.items() if word in words))
        if len(named) > 1 and "split" not in (_filled_fields(file) or ()):
            raise InputError(f"{file} is named for both {' and '.join(named)}. Rename it for one split.")
        return named[0] if named else None

    def _holds_tasks(self, file: Path) -> bool:
        """A file that can't be read may do so, and then its fault is reported."""
        fields = _filled_fields(file)
        return fields is None or not fields.isdisjoint(self.task_fields)

    def _account_for(self, folder: Path, left: list[Path], splits: Collection[str]) -> None:
        """Refuse what may be a split, and name the other data files."""
        only_train = set(splits) == {"train"}
        refused: list[str] = []
        others: list[str] = []
        for file in left:
            name, suffix = str(file.relative_to(folder)), suffix_of(file)
            words = set(_words(name)) & {*self.split_of_word, *_SPLIT_WORDS}
            at_top = file.parent == folder
            if suffix in _PERHAPS_DATA and words:
                may_be_split = only_train and words != {"train"}
            elif suffix not in (*_READABLE, *_OTHER_DATA):
                continue
            elif not at_top:
                may_be_split = only_train and bool(words - {"train"})
            elif suffix in _READABLE and (fields := _filled_fields(file)) is not None:
                may_be_split = only_train or not fields.isdisjoint(self.task_fields)
            else:
                may_be_split = only_train or bool(words)
            (refused if may_be_split else others).append(name)
        if refused:
            raise InputError(
                f"{', '.join(refused)} in {folder} may hold tasks, and would be passed over. "
                f"Tasks are read from {'/'.join(self.suffixes)} files that are named for a split "
                f"({', '.join(self.split_of_word)}). "
                "Rename or convert each, or move it out of the folder."
            )
        if others:
            warn(f"These files in {folder} are not read as tasks: {', '.join(others)}.")


def _entries(folder: Path) -> list[Path]:
    return [e for e in sorted(folder.iterdir()) if not is_hidden(e.name) and e.name not in _HUB_METADATA]


def _words(name: str) -> list[str]:
    """The same for `test_set`, `TestSet` and `testset`, and for `held-out` and `heldout`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[a-z]+", re.sub(r"(held|hold)[ _-]out", r"\1out", spaced))
    return [
        stem for word in words if (stem := re.sub(r"(?:data)?(?:sets?|split|questions|cases)?$", "", word))
    ]


def _filled_fields(file: Path) -> set[str] | None:
    """The fields that a file's first row fills in, in snake case. None if it can't be read."""
    try:
        rows = each_record(file) if suffix_of(file) in RECORD_SUFFIXES else iter(read_table(file))
        first = next(rows, {})
    except InputError:
        return None
    return {match_key(name).replace(" ", "_") for name, value in first.items() if value not in (None, "")}
