"""The sets of questions that are known by name, and the other ways in which files spell those names."""

import re
from collections.abc import Iterable
from functools import lru_cache

SET = "set"  # the tag that holds a task's set
UNNAMED = "qa"
# Search-R1's table, in its order: each set's heading, and the file of FlashRAG's that it is scored on.
SEVEN = {
    "nq": ("NQ", "test"),
    "triviaqa": ("TriviaQA", "test"),
    "popqa": ("PopQA", "test"),
    "hotpotqa": ("HotpotQA", "dev"),
    "2wikimultihopqa": ("2Wiki", "dev"),
    "musique": ("MuSiQue", "dev"),
    "bamboogle": ("Bamboogle", "test"),
}
TRAINING_MIX = ("nq", "hotpotqa")
WITH_TRAIN = ("nq", "triviaqa", "hotpotqa", "2wikimultihopqa", "musique")
WITH_YES_NO_RULE = ("hotpotqa", "2wikimultihopqa")  # their official F1 has it

_SPELLINGS = {
    **{name: name for name in SEVEN},
    **dict.fromkeys(("2wiki", "2wikimultihop", "2wikimqa"), "2wikimultihopqa"),
    "naturalquestions": "nq",
    "hotpot": "hotpotqa",
    "trivia": "triviaqa",
    # Its dev is nq's test, and its train holds nq's dev, so it is kept apart.
    "nqopen": "nq_open",
}
# Words that say where a file came from, or which split or shard it is. Any other word makes another set.
_BESIDE_THE_NAME = re.compile(
    r"(?<![a-z0-9])(?:search[-_ ]?r1|flashrag|verl|train|test|dev|val(?:id(?:ation)?)?|\d+-of-\d+)"
    r"(?![a-z0-9])"
)


@lru_cache(1024)
def known_set(text: str) -> str | None:
    """The set that a file's stem, a folder's name or a `data_source` stands for, if it is a known one."""
    name = _BESIDE_THE_NAME.sub("", text.lower().rpartition("/")[2])
    return _SPELLINGS.get(re.sub(r"[\W_]", "", name))


def set_name(text: str) -> str:
    """A known set's usual name. Any other name stays as it is."""
    return known_set(text) or text.strip()


def in_order(names: Iterable[str]) -> list[str]:
    """The seven in the table's order, and then the others."""
    found = set(names)
    return [*(name for name in SEVEN if name in found), *sorted(found - SEVEN.keys())]


def heading(name: str) -> str:
    """A set's name in a table."""
    return SEVEN[name][0] if name in SEVEN else name
