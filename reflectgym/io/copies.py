"""Telling the parts of a split from copies of one file, which would count each question several times."""

import re
from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.progress import warn

_SHARD = re.compile(r"(\d+)-of-(\d+)(?:-[0-9a-f]{16})?")
_VERSION = re.compile(
    r"(?<![a-z])(?:old|new|final|copy(?: of| \d+)?|backup|bak|v\d+(?:\.\d+)*)(?![a-z])|\(\d+\)"
)
# These are also ordinary words, as in `test_new_york`, where a word other than a split's follows.
_IN_A_PHRASE = re.compile(
    rf"(?<![a-z])(old|new|final)[\W_]+(?!{_VERSION.pattern}|train|test|dev|val|eval|data)(?=[a-z])"
)


def refuse_copies(questions: Mapping[Path, Iterable[str]]) -> None:
    """`questions` holds the keys of each file that is to be joined with the others."""
    if len(questions) < 2:
        return
    shards = [found for file in questions if (found := _SHARD.search(file.name))]
    series = {_SHARD.sub(r"\2", file.name) for file in questions}
    if len(series) == 1 and len({shard[1] for shard in shards}) == len(questions):
        if len(shards) < (count := int(shards[0][2])):
            warn(f"Only {len(shards)} of the {count} shards like {next(iter(questions))} are there.")
        return
    keys = {file: set(found) for file, found in questions.items()}
    copies = {
        file
        for one, other in combinations(keys, 2)
        if _named_alike(one, other, keys[one].isdisjoint(keys[other]))
        or _mostly_shared(keys[one], keys[other])
        for file in (one, other)
    }
    if copies:
        raise InputError(
            f"{', '.join(file.name for file in sorted(copies))} in {min(copies).parent} look like versions "
            "of one file, by their names or their questions. Keep one in the folder, or join them into one."
        )


def _named_alike(one: Path, other: Path, disjoint: bool) -> bool:
    """A word that may be part of a phrase marks a version only where the files share a question."""
    return _without_version(one, disjoint) == _without_version(other, disjoint)


def _without_version(file: Path, keeps_phrases: bool) -> list[str]:
    """The same for `test.csv`, `test_old.jsonl`, `test - Copy.csv` and `test (2).csv`."""
    stem = Path(file.name.lower().removesuffix(".gz")).stem
    stem = _IN_A_PHRASE.sub(r"\1", stem) if keeps_phrases else stem
    return re.findall(r"[^\W_]+", _VERSION.sub(" ", stem))


def _mostly_shared(one: set[str], other: set[str]) -> bool:
    return 2 * len(one & other) >= max(1, min(len(one), len(other)))
