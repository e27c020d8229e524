"""The choices of the user's multiple-choice questions, and which of them each gold answer names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reflectgym.envs.custom.rows import as_text, is_blank, is_missing, structure
from reflectgym.rewards.grading.text import LETTERS, loose, typed

CHOICE_COLUMNS = ("choices", "options", "answer_choices")
_NUMBERED_COLUMN = re.compile(r"(?:choice|option|answer)_?([a-z]|\d{1,2})")
_LABELLED = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)", re.DOTALL)


@dataclass(frozen=True)
class Choices:
    """The texts to choose from, and what the file itself calls each, where it does."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()

    def readings(self, gold: str) -> dict[str, int]:
        """The index that each way of reading a gold answer gives, where that way gives one."""
        plain = loose(typed(gold))
        labels = [label.casefold() for label in self.labels]
        # A file that numbers its choices may still answer with letters.
        own = labels and (plain in labels or all(map(str.isalpha, labels)))
        letters = labels if own else list(LETTERS.lower()[: len(self.texts)])
        if (marked := re.fullmatch(r"\((\w)\)", plain)) and marked[1] in letters:
            return dict.fromkeys(("its label", "its text"), letters.index(marked[1]))
        found: dict[str, int] = {}
        close = [i for i, text in enumerate(self.texts) if loose(typed(text)) == plain]
        if named := [i for i in close if self.texts[i] == gold] or close:
            found["its text"] = named[0]
        elif (both := _LABELLED.fullmatch(plain)) and both[1] in letters:
            index = letters.index(both[1])
            found = {"its text": index} if loose(typed(self.texts[index])) == both[2] else {}
        if (label := re.sub(r"^(?:option|choice)[ _]?|\)$", "", plain)) in letters:
            found["its label"] = letters.index(label)
        elif number := re.fullmatch(r"(\d{1,2})(?:\.0)?", plain):
            for first in (0, 1):
                if 0 <= int(number[1]) - first < len(self.texts):
                    found[f"an index from {first}"] = int(number[1]) - first
        return found


def choice_columns(rows: Sequence[Mapping[str, Any]], golds: Sequence[str]) -> list[str]:
    """The one column that lists the choices, or the several that hold one each, such as A, B, C and D."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if listed := [name for name in names if name in CHOICE_COLUMNS]:
        return listed[:1]
    # answer_1 and answer_2 are as often two accepted answers.
    numbered = [n for n in names if _NUMBERED_COLUMN.fullmatch(n) and not re.fullmatch(r"answer_?\d+", n)]
    if len(numbered) > 1:
        return sorted(numbered, key=lambda name: (len(name), name))
    count = next((i for i, letter in enumerate(LETTERS.lower()) if letter not in names), len(LETTERS))
    letters = list(LETTERS.lower()[:count])
    # The columns a and b may as well be a sum's operands, so the answers must bear them out.
    by_label = all(gold.casefold().strip("().") in letters for gold in golds)
    by_text = all(
        gold in (str(row.get(n)).strip() for n in letters) for row, gold in zip(rows, golds, strict=True)
    )
    by_index = all(gold in map(str, range(count + 1)) for gold in golds)
    return letters if (count > 1 and by_label) or (count > 2 and by_text) or (count > 3 and by_index) else []


def read_choices(row: Mapping[str, Any], columns: Sequence[str]) -> Choices | None:
    """A row's choices, or None if its question has none."""
    filled = [name for name in columns if not is_blank(row.get(name))]
    if not filled:
        return None
    if len(columns) > 1:
        # The number in a column's name says nothing of how the answer counts.
        marks = [name[-1] for name in filled] if columns[0][-1].isalpha() else []
        labels, texts = marks, [row[name] for name in filled]
    else:
        labels, texts = _listed(structure(row[filled[0]], filled[0]))
    if not texts:
        return None
    texts = [as_text(text, "choice") for text in texts]
    marked = [found for text in texts if (found := _LABELLED.fullmatch(text))]
    if "".join(found[1].upper() for found in marked) == LETTERS[: len(texts)]:
        texts = [found[2] for found in marked]
    if not 2 <= len(texts) <= len(LETTERS) or len(labels) not in (0, len(texts)):
        raise ValueError(
            f'its choices are {texts!r:.80}. Give from 2 to {len(LETTERS)}, as in ["Oslo", "Rome"].'
        )
    return Choices(tuple(texts), tuple(as_text(label, "choice's label") for label in labels))


def _listed(value: Any) -> tuple[list[Any], list[Any]]:
    """The labels and the texts of one cell's choices."""
    if isinstance(value, str):
        separator = next((mark for mark in "\n|;" if mark in value.strip()), "\n")
        return [], value.strip().split(separator)
    if isinstance(value, dict):
        if isinstance(value.get("text"), list) and isinstance(labels := value.get("label", []), list):
            return labels, value["text"]
        given = {label: text for label, text in value.items() if not is_missing(text)}  # Parquet pads objects
        return list(given), list(given.values())
    if isinstance(value, list) and all(isinstance(one, dict) and "text" in one for one in value):
        return [one["label"] for one in value if "label" in one], [one["text"] for one in value]
    return [], value if isinstance(value, list) else [value]


def shared_ways(questions: Sequence[tuple[Choices, str]]) -> set[str]:
    """The ways of reading a gold answer that suit all of a file's questions."""
    ways = [set(found) for choices, gold in questions if (found := choices.readings(gold))]
    return set.intersection(*ways) if ways else set()


def gold_letter(choices: Choices, gold: str, ways: set[str]) -> str:
    """The letter of the choice that a gold answer names. A ValueError says why there is not just one."""
    every = choices.readings(gold)
    # A file may mix letters and texts, but a number is an index only where all its answers are.
    mixed = {way: index for way, index in every.items() if way in ("its label", "its text")}
    readings = {way: index for way, index in every.items() if way in ways} or mixed
    if not readings:
        raise ValueError(
            f"its answer {gold!r} is none of its choices {list(choices.texts)!r:.200}. "
            "Write the right choice's text or letter."
        )
    if len(set(readings.values())) > 1:
        meanings = ", or ".join(f"{choices.texts[index]!r} as {way}" for way, index in readings.items())
        raise ValueError(f"its answer {gold!r} may name {meanings}. Write the answers as letters: (A), (B).")
    return LETTERS[next(iter(readings.values()))]
