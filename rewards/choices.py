"""Reading which option of a multiple-choice question an answer picks."""

import re
import string
from collections.abc import Mapping, Sequence

from reflectgym.rewards.text import loose, readings, typed, without_bold

LETTERS = string.ascii_uppercase

_LABEL = r"[(\[]?(?:(?:option|choice|answer|letter) )?[(\[]?(?P<letter>[a-z])"
_FLAGS = re.IGNORECASE | re.ASCII
_LETTER_ALONE = re.compile(
    rf"{_LABEL}[)\].:]{{0,3}}(?: is (?:the )?(?:correct|right)(?: answer)?\.?)?", _FLAGS
)
_LETTER_AND_TEXT = (
    re.compile(rf"{_LABEL}(?:[)\].:,]{{1,3}} ?| )(?P<text>.+)", _FLAGS),
    re.compile(rf"{_LABEL}[)\]]? - (?P<text>.+)", _FLAGS),
    re.compile(rf"{_LABEL} \((?P<text>.+)\)\.?", _FLAGS),
    re.compile(r"(?P<text>.+) [(\[](?:(?:option|choice) )?(?P<letter>[a-z])[)\]]\.?", _FLAGS),
)


def chosen_letter(answer: str, choices: Sequence[str]) -> str | None:
    """The option that `B`, `Option B`, `Dover` or `Dover (B)` names. None for `A or B`, or `A. Dover`."""
    options = dict(zip(LETTERS, map(typed, choices), strict=False))
    for text in dict.fromkeys([*readings(answer), *readings(without_bold(answer))]):
        if letter := _letter(text, options):
            return letter
    return None


def _letter(text: str, options: Mapping[str, str]) -> str | None:
    # The prompt asks for a letter, so that is what a capital is, even where an option reads the same.
    if text in options:
        return text
    alone = _LETTER_ALONE.fullmatch(text)
    letter = alone[1].upper() if alone and alone[1].upper() in options else None
    if named := _copied(text, options) if letter else _named(text, options):
        return named[0] if len(named) == 1 else None
    for pattern in _LETTER_AND_TEXT:
        if (both := pattern.fullmatch(text)) and both["letter"].upper() in _named(both["text"], options):
            return both["letter"].upper()
    return letter


def _copied(text: str, options: Mapping[str, str]) -> list[str]:
    return [letter for letter, choice in options.items() if choice == text]


def _named(text: str, options: Mapping[str, str]) -> list[str]:
    """Some questions are about capitals, quotes and full stops, so the closest copy comes first."""
    for reading in readings(text):
        wanted = loose(reading)
        close = [letter for letter, choice in options.items() if loose(choice) == wanted]
        if named := _copied(reading, options) or close:
            return named
    return []
