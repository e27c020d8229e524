"""Comparing an answer's text with the gold's, whatever the keyboard and the markup."""

import re
import string
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

# Part of the protocol. Raise it when a text, a number or an option is graded differently.
GRADER_VERSION = 2
MAX_WRAPPERS = 8

# NFKC would do some of this, but it also turns 5² into 52.
_KEYBOARD = str.maketrans(
    {
        **{chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # full-width forms
        **dict.fromkeys("‘’‚‛ʼʻ´′", "'"),
        **dict.fromkeys("“”„‟«»″", '"'),
        **dict.fromkeys("‐‑‒–—−", "-"),
        **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff"),  # invisible
        "…": "...",
        "。": ".",
    }
)
_WRAPPERS = (
    *((mark, mark) for mark in ("**", "*", "`", '"', "'", "$$", "$")),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    *((f"\\{command}{{", "}") for command in ("boxed", "text", "textbf", "mathrm", "mathbf")),
)
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_LEAD_IN = re.compile(
    r"(?:(?:so|thus|therefore|hence),? )?(?:\*\*)?(?:the |my )?(?:(?:final|correct|right|best) )?"
    r"(?:answer|option|choice)(?: is\b:?|:|(?=\*\*:))(?:\*\*:?(?= ))? ?",
    re.IGNORECASE,
)


def same_text(answer: str, gold: str) -> bool:
    """Signs, points, zeros and accents count. Case, spacing, typography and a closing full stop don't."""
    wanted = loose(typed(gold))
    return any(loose(reading) == wanted for reading in readings(answer))


def same_phrase(answer: str, gold: str) -> bool:
    """`same_text`, which also forgives a leading "the" and the commas between a number's thousands."""
    wanted = _phrase(typed(gold))
    return any(_phrase(reading) == wanted for reading in readings(answer))


def typed(text: str) -> str:
    """The text with plain quotes, hyphens and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_KEYBOARD).split())


def readings(answer: str) -> Iterator[str]:
    """The answer as typed, and then with one layer after another of markup or "The answer is" taken off."""
    text: str | None = typed(answer)
    for _ in range(MAX_WRAPPERS + 1):
        if text is None:
            return
        yield text
        text = _unwrapped(text)


def without_bold(text: str) -> str:
    """Bold may cover any part of an answer, as in `**B.** Dover`. The stars of `2**3` stay."""
    return re.sub(r"(?<![\w*)])\*\*([^*]+)\*\*(?!\d)", r"\1", text)


def _phrase(text: str) -> str:
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), loose(text).removeprefix("the "))


def _unwrapped(text: str) -> str | None:
    body = text.removesuffix(".")
    for opening, closing in _WRAPPERS:
        if body.startswith(opening) and body.endswith(closing):
            return body[len(opening) : -len(closing)].strip() or None
    lead_in = _LEAD_IN.match(text)
    return (lead_in and text[lead_in.end() :]) or None


def loose(text: str) -> str:
    """Typed text without its case and its closing full stop."""
    return text.casefold().removesuffix(".") or text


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
