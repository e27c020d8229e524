"""Turning the LaTeX and Markdown around a number into the plain text that a person would type."""

import re
import unicodedata

from reflectgym.rewards.text import MAX_WRAPPERS, typed, without_bold

_DOLLAR = r"(?<!\\)\$"
# What is not listed here stays, so that `\sqrt` or `\pm` makes the text no number.
_REWRITES = tuple(
    (re.compile(pattern), plain)
    for pattern, plain in (
        (rf"^([^$]*)(?<!\d){_DOLLAR}\$?((?:\\\$|[^$])+?){_DOLLAR}\$?(?!\.?\d)([^$]*)$", r"\1\2\3"),
        (r"(?<!\d)`([^`]+)`(?!\d)", r"\1"),
        (r"\\[()\[\]]|\\[,;: ]|(?<!\d)~|~(?!\d)|\\(?:displaystyle|left|right)(?![a-z])", " "),
        (r"(?<=,)\\!", ""),
        (r"\\([$%])", r"\1"),
        (r"\\(?:times|cdot)(?![a-z])|[×·]", "*"),
        (r"\\div(?![a-z])|[÷⁄]", "/"),
        (r"\\approx(?![a-z])|≈", "="),
        (r"\^(?:\\circ|\{\\circ\})", "°"),
        (r"\\([dt]?frac) ?(\d)(\d)", r"\\\1{\2}{\3}"),
        (r"\{([,.])\}", r"\1"),
        (r"\^\{(-?\d+)\}", r"^\1 "),
    )
)
_FRACTION = re.compile(r"(-?)\\[dt]?frac ?\{ ?(-?[\d.,]+) ?\} ?\{ ?([\d.,]+) ?\}")
_STYLE = re.compile(r"(?<!\d)\\(?:boxed|fbox|textbf|mathbf) ?\{([^{}]*)\}(?!\d)")
_WORDS = re.compile(r"\\(?:text|textrm|mathrm|mbox) ?\{([^{}]*)\}")
_SUPERSCRIPTS = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTIONS = re.compile("[¼-¾⅐-⅞]")


def without_markup(text: str) -> str:
    r"""`$\boxed{6{,}400}$` gives `6,400`, and `5\frac{1}{2}` and `5½` give `5 1/2`."""
    # Numbers on two lines must not pass for the groups of one.
    text = typed(re.sub(r"(?<=\d)\s*\n\s*(?=\d)", "; ", text))
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # the digits of any script
    text = _SUPERSCRIPTS.sub(lambda power: f"^{_spelled_out(power[0])} ", text)
    text = _VULGAR_FRACTIONS.sub(lambda fraction: f" {_spelled_out(fraction[0])} ", text)
    text = without_bold(text)
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    text = _FRACTION.sub(r" \1\2/\3 ", text)
    for _ in range(MAX_WRAPPERS):
        text = _STYLE.sub(r"\1", _WORDS.sub(r" \1 ", text))
    return re.sub(r" (?=\.(?!\d)|\^)", "", typed(text))


def _spelled_out(symbols: str) -> str:
    return unicodedata.normalize("NFKC", symbols)
