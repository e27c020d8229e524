"""Which files hold which sets, and the tasks that they give."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from pathlib import Path

from reflectgym.envs.data.env import WHOLE_FILE, question_key, read_rows
from reflectgym.envs.data.passages import page_need
from reflectgym.envs.data.splits import FolderLayout
from reflectgym.envs.qa.rows import ANSWER_FIELDS, LAYOUT, Row, read_row
from reflectgym.envs.qa.sets import SET, UNNAMED, in_order, known_set, set_name
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.io.copies import refuse_copies
from reflectgym.io.files import RECORD_SUFFIXES, is_hidden, suffix_of
from reflectgym.progress import note, warn

SPLIT_OF_WORD = {"train": "train", "test": "test"} | dict.fromkeys(
    ("dev", "val", "valid", "validation"), "dev"
)
_FOLDERS = FolderLayout(SPLIT_OF_WORD, RECORD_SUFFIXES, (*ANSWER_FIELDS, "reward_model"))

# Many questions share a page.
_page_need = lru_cache(1 << 16)(lambda title: page_need(title, evidence=title))


@dataclass(frozen=True)
class Source:
    """A file of questions."""

    path: Path
    split: str
    set: str
    """The set of each row that has no `data_source`."""
    in_own_folder: bool = False
    """Whether it lies in the subfolder of one set, so that it need not be read for another."""


def corpus_files(folder: Path) -> list[Path]:
    """The files beside the questions that are named as a corpus."""
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    named = (file for file in files if "corpus" in file.name.lower() and not is_hidden(file.name))
    return [file for file in named if suffix_of(file) in (*RECORD_SUFFIXES, ".tsv") and file.is_file()]


def find_sources(path: Path, corpus: Path | None) -> list[Source]:
    """The files of a folder, and of its subfolders of one set each, as FlashRAG has them."""
    if path.is_file():
        return [Source(path, WHOLE_FILE, _set_of_file(path, path.parent))]
    subfolders, corpora = list(filter(_FOLDERS.has_splits, sorted(path.iterdir()))), corpus_files(path)

    def in_use(file: Path) -> bool:
        return file in subfolders or file in corpora or file.resolve() == corpus

    top = _FOLDERS.sort(path, in_use, may_be_empty=bool(subfolders))
    sources = [Source(file, split, _set_of_file(file, path)) for split in top for file in top[split]]
    for folder in subfolders:
        for split, files in _FOLDERS.sort(folder, in_use).items():
            own = known_set(folder.name)
            sources += [
                Source(f, split, own or _set_of_file(f, folder, folder.name), bool(own)) for f in files
            ]
    return sources


def _set_of_file(file: Path, folder: Path, otherwise: str = UNNAMED) -> str:
    stem = Path(file.name.lower().removesuffix(".gz")).stem
    return known_set(stem) or known_set(folder.name) or otherwise


def read_sets(
    sources: Iterable[Source], wanted: Sequence[str], setting: str, where: Path, question_mark: bool
) -> list[Task]:
    """The tasks of the `wanted` sets, or else of all. A set with no test split gives its dev split."""
    parts: dict[str, dict[Source, list[Row]]] = defaultdict(lambda: defaultdict(list))
    unread = set()
    for source in sources:
        if wanted and source.in_own_folder and source.set not in wanted:
            unread.add(source.set)
            continue
        for row in _rows(source):
            parts[set_name(row.source) if row.source else source.set][source].append(row)
    if missing := [name for name in wanted if name not in parts]:
        found = ", ".join(in_order([*parts, *unread])) or "none"
        raise InputError(
            f"{setting} names {', '.join(missing)}, and {where} has no such questions. For that split it "
            f"has: {found}. Add the files, as in nq/train.jsonl and nq/test.jsonl, or set {setting}=."
        )
    sets = {name: _tasks(name, parts[name], question_mark) for name in in_order(wanted or parts)}
    _warn_of_overlaps(sets)
    return [task for tasks in sets.values() for task in tasks]


def _rows(source: Source) -> list[Row]:
    rows = read_rows([source.path], read_row, LAYOUT)
    splits = {SPLIT_OF_WORD.get(str(row.split).lower()) for row in rows} - {None}
    if len(splits) > 1 and "train" in splits:
        raise InputError(f"{source.path} holds both train and held-out rows. Save a file for each split.")
    blank = [number for number, row in enumerate(rows, 1) if not row.answers]
    if blank and (source.split != "train" or len(blank) == len(rows)):
        raise InputError(
            f"Row {blank[0]} of {source.path} has no answer, so it can't be scored. Give it one."
        )
    if blank:
        warn(f"{len(blank)} rows of {source.path} have no answer, and are left out of training.")
    return [row for row in rows if row.answers]


def _tasks(name: str, rows: Mapping[Source, list[Row]], question_mark: bool) -> list[Task]:
    used = [source for source in rows if source.split == "test"] or list(rows)
    if left := [str(source.path) for source in rows if source not in used]:
        note(f"{name} is scored on its test split, and not on {', '.join(left)}.")
    refuse_copies({source.path: (row.question for row in rows[source]) for source in used})
    tasks, counts = [], Counter[str]()
    for source in used:
        for row in rows[source]:
            # A row with no id gets one like FlashRAG's.
            number, counts[source.split] = counts[source.split], counts[source.split] + 1
            tasks.append(
                Task(
                    id=f"{name}/{row.id or f'{source.split}_{number}'}",
                    question=row.question + "?" * (question_mark and not row.question.endswith("?")),
                    answers=row.answers,
                    needs=tuple(map(_page_need, row.titles)) or None,
                    tags={SET: name},
                    extra={SET: name, "passages": (), "absent": list(row.titles)},  # a mixture renames tags
                )
            )
    return tasks


def _warn_of_overlaps(sets: Mapping[str, list[Task]]) -> None:
    keys = {name: set(map(question_key, tasks)) for name, tasks in sets.items()}
    for one, other in combinations(keys, 2):
        if 2 * (shared := len(keys[one] & keys[other])) >= min(len(keys[one]), len(keys[other])):
            warn(f"The sets {one} and {other} share {shared} questions, which count twice.")
