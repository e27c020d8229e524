"""Which split each file of a data folder belongs to. A data file is used, or it is named."""

import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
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
_RUN_FILES = ("results.json", "episodes.jsonl", "metrics.jsonl", "inputs.jsonl")
_PACKAGE_FOLDERS = ("node_modules", "site-packages")
MOST_ENTRIES, MOST_IN_A_FOLDER = 10_000, 1_000  # how far subfolders are searched
MOST_NAMED = 20


@dataclass(frozen=True)
class FolderLayout:
    """What an environment looks for in a folder."""

    split_of_word: Mapping[str, str]
    suffixes: Sequence[str]
    task_fields: Collection[str]  # a file whose first row fills one of these holds tasks

    def has_splits(self, folder: Path) -> bool:
        """Whether a subfolder is a data set of its own: its files are named for splits, and it is not."""
        if not folder.is_dir() or not _is_listed(folder.name) or _is_run_or_environment(folder):
            return False
        named = any(self.split_of_word.keys() & _words(file.name) for file in self._files_in(folder))
        return named and "".join(_words(folder.name)) not in self.split_of_word

    def sort(
        self, folder: Path, in_use: Callable[[Path], bool], may_be_empty: bool = False
    ) -> dict[str, list[Path]]:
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
        if not splits and not may_be_empty:
            raise InputError(
                f"{folder} has no {'/'.join(self.suffixes)} file named for a split "
                f"({', '.join(self.split_of_word)}). It holds: {', '.join(e.name for e in entries)[:500]}. "
                "Rename the files, or set env.data= to one of them."
            )
        used = {file for files in splits.values() for file in files}
        inside = _files_below(folder, filter(Path.is_dir, rest), in_use)
        left = [f for f in [*filter(_is_data, rest), *inside] if f not in used and not in_use(f)]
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
        if (fields := _filled_fields(file)) is None:
            return True
        if fields.isdisjoint(self.task_fields):
            return False
        # One object with a prompt and no answer, or the reverse, holds settings.
        return len(fields & {"question", *self.task_fields}) > 1 or not _is_one_object(file)

    def _account_for(self, folder: Path, left: list[Path], splits: Collection[str]) -> None:
        """Refuse what may be a split, and name the other data files."""
        only_train = set(splits) == {"train"}
        refused: list[str] = []
        others: list[str] = []
        names = {file: str(file.relative_to(folder)) for file in left}
        split_words = {file: set(_words(names[file])) & {*self.split_of_word, *_SPLIT_WORDS} for file in left}
        # A long list is cut short, so those that may be held out come first.
        for file in sorted(left, key=lambda file: not split_words[file] - {"train"}):
            suffix, words = suffix_of(file), split_words[file]
            if suffix in _PERHAPS_DATA and not words:
                continue
            if file.parent != folder or suffix in _PERHAPS_DATA:
                may_be_split = only_train and bool(words - {"train"})
                # Further down, such a word as often names a program's tests or results.
                if may_be_split and folder not in file.parents[:2]:
                    may_be_split = suffix in _OTHER_DATA or (suffix in _READABLE and self._holds_tasks(file))
            elif suffix in _READABLE and _filled_fields(file) is not None:
                may_be_split = (only_train and bool(words)) or self._holds_tasks(file)
            else:
                may_be_split = only_train or bool(words)
            (refused if may_be_split else others).append(names[file])
        if refused:
            raise InputError(
                f"{_listed(refused)} in {folder} may hold tasks, and would be passed over. "
                f"Tasks are read from {'/'.join(self.suffixes)} files that are named for a split "
                f"({', '.join(self.split_of_word)}), in that folder itself or in a subfolder of that name. "
                "Rename, move or convert each, or take it out of the folder."
            )
        if others:
            warn(f"These files in {folder} are not read as tasks: {_listed(others)}.")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def _is_data(file: Path) -> bool:
    return suffix_of(file) in (*_READABLE, *_OTHER_DATA, *_PERHAPS_DATA) and file.is_file()


def _files_below(top: Path, folders: Iterable[Path], in_use: Callable[[Path], bool]) -> list[Path]:
    """The data files in these folders of `top`, at any depth. A warning names what is too large to search."""
    waiting, seen = deque(folders), {top.resolve()}
    files: list[Path] = []
    cut_short: list[Path] = []
    budget = MOST_ENTRIES
    while waiting and budget > 0:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen or folder.name in _PACKAGE_FOLDERS or in_use(folder):
            continue
        seen.add(real)  # a link may lead back up
        try:
            if _is_run_or_environment(folder):
                continue
            with os.scandir(folder) as listing:
                names = sorted(entry.name for entry in islice(listing, MOST_IN_A_FOLDER + 1))
            entries = [folder / name for name in names if _is_listed(name) and name != "config.yaml"]
            waiting.extend(filter(Path.is_dir, entries))
            files += filter(_is_data, entries)
        except OSError:
            cut_short.append(folder)
            continue
        budget -= len(names)
        cut_short += [folder] if len(names) > MOST_IN_A_FOLDER else []
    if missed := [str(folder.relative_to(top)) for folder in (*cut_short, *waiting)]:
        warn(
            f"These folders in {top} were not fully searched for tasks, since there are too many files "
            f"or they can't be read: {_listed(missed)}."
        )
    return files


def _is_run_or_environment(folder: Path) -> bool:
    def holds(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    return holds("pyvenv.cfg", "conda-meta") or (holds("config.yaml") and holds(*_RUN_FILES))


def _is_one_object(file: Path) -> bool:
    return suffix_of(file) == ".json" and len(list(islice(each_record(file), 2))) == 1


def _is_listed(name: str) -> bool:
    return not is_hidden(name) and name not in _HUB_METADATA


def _entries(folder: Path) -> list[Path]:
    return [e for e in sorted(folder.iterdir()) if _is_listed(e.name)]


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
