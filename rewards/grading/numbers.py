"""Reading the one number that an answer states, exactly. What the grammar doesn't know is no number."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable, Set
from dataclasses import dataclass
from fractions import Fraction

from reflectgym.rewards.grading.number_words import (
    IN_WORDS,
    SCALES,
    is_label,
    leads_to_a_number,
    units_after,
    value_of_words,
    words_of,
)
from reflectgym.rewards.grading.text import MAX_WRAPPERS, readings, typed, without_bold
from reflectgym.rewards.grading.units import asked_in, unit_named, units_fit

_DOLLAR = r"(?<!\\)\$"
# What is not listed here stays, so that `\sqrt` or `\pm` makes the text no number.
_REWRITES = tuple(
    (re.compile(pattern), plain)
    for pattern, plain in (
        (rf"^([^$]*)(?<!\d){_DOLLAR}\$?((?:\\\$|[^$])+?){_DOLLAR}\$?(?!\.?\d)([^$]*)$", r"\1\2\3"),
        (r"^#### ?", ""),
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
_LATEX_FRACTION = re.compile(r"(-?)\\[dt]?frac ?\{ ?(-?[\d.,]+) ?\} ?\{ ?([\d.,]+) ?\}")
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
    text = _LATEX_FRACTION.sub(r" \1\2/\3 ", text)
    for _ in range(MAX_WRAPPERS):
        text = _STYLE.sub(r"\1", _WORDS.sub(r" \1 ", text))
    return re.sub(r" (?=\.(?!\d)|\^)", "", typed(text))


def _spelled_out(symbols: str) -> str:
    return unicodedata.normalize("NFKC", symbols)


# With three digits for an exponent, this bounds the time that any answer takes.
MAX_CHARS = 400
MAX_POWER_BITS = 4_000

_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+(?!/)|(?:'\d{3})+)|[1-9]\d?(?:,\d\d)+,\d{3}"
_DECIMAL = rf"(?:(?:{_GROUPED})(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_CURRENCY = r"(?:\b(?:US|CA?|AU?|NZ|HK))?\$|[€£¥₹]|\b(?:rs\.?|usd|eur|gbp|inr|jpy)"
_FRACTION = rf"(?:(?P<whole>\d+) )?(?P<over>{_DECIMAL}) ?/ ?(?P<under>{_DECIMAL})"
_ENDING = r"(?:e| ?[*x] ?10\^)(?P<exponent>[-+]?\d{1,3})|(?:st|nd|rd|th)\b"
_NUMBER = re.compile(
    r"(?P<sign>[-+]|\b(?:negative|minus) )?"
    rf"(?:(?P<currency>{_CURRENCY}) ?(?P<late_sign>-)?)?"
    rf"(?:{_FRACTION}|(?P<decimal>{_DECIMAL})(?:{_ENDING})?|(?P<words>{IN_WORDS}))"
    rf"(?: (?P<scale>{'|'.join(SCALES)})\b)?",
    re.IGNORECASE | re.ASCII,
)
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@dataclass(frozen=True)
class _Quantity:
    value: Fraction
    units: list[str]
    scale: str | None  # the word of "5 million", which the value includes


def stated_number(text: str) -> Fraction | None:
    """The number in `-$1,200.50`, `3/4` or `72 clips`. None for `7 or 8`, `B12` and `more than 5`.

    None too for `5 million`, which makes no gold: it may be rounded, or ask for 5.
    """
    quantity = _gold(text)
    return None if quantity is None or quantity.scale else quantity.value


def same_number(answer: str, gold: str, question: str = "") -> float:
    """Grade an answer that should be one number.

    Args:
        answer: What the policy wrote.
        gold: The right number, with or without a unit.
        question: What was asked. The answer may repeat its words, and use the unit that it asks in.

    Returns:
        1 if both state one exact value and the answer's unit fits, and otherwise 0.
    """
    question = typed(question)
    given, wanted = _quantity(answer, words_of(question, _plain(gold))), _gold(gold)
    if given is None or wanted is None:
        return 0.0
    value = given.value
    # To "How many dozen?", "3 dozen" is 3.
    if given.scale and not wanted.scale and {given.scale, f"{given.scale}s"} & set(asked_in(question)):
        value /= SCALES[given.scale]
    return float(value == wanted.value and units_fit(given.units, wanted.units, question))


def _gold(text: str) -> _Quantity | None:
    """A gold is trusted to name what it counts."""
    return _quantity(text, words_of("", _plain(text)))


def _plain(text: str) -> str:
    """The text without markup. It is empty if it is too long, or has several boxed answers."""
    if len(text) > MAX_CHARS or text.count("\\boxed") > 1:
        return ""
    *_, bare = readings(without_markup(text))
    return bare


def _quantity(text: str, words: Set[str]) -> _Quantity | None:
    *working, result = _plain(text).removesuffix(".").split("=")
    quantity = _stated(result.strip(), words)
    if working and is_label(working[0], words):
        del working[0]
    return quantity if quantity and all(_worked_out(side) == quantity.value for side in working) else None


def _stated(text: str, words: Set[str]) -> _Quantity | None:
    found = _NUMBER.search(text)
    if not found or not leads_to_a_number(text[: found.start()], words) or (value := _value(found)) is None:
        return None
    after = text[found.end() :]
    if (units := units_after(after, words)) is None:
        return None
    # A number in words may be mere prose, as in "one of them", or part of another, as in "twenty second".
    if found["words"] and not re.fullmatch(r"(?: [A-Za-z]+s| percent| dollar)?", after):
        return None
    if currency := found["currency"]:
        # After money, `m` and `mm` are millions.
        if units[:1] in (["m"], ["mm"]):
            return None
        unit = unit_named(currency.removesuffix(".")) or currency.upper()
        units = list(dict.fromkeys([unit, *units]))
    return _Quantity(value, units, found["scale"] and found["scale"].lower())


def _value(found: re.Match[str]) -> Fraction | None:
    if found["sign"] and found["late_sign"]:
        return None
    if found["words"]:
        value = Fraction(value_of_words(found["words"]))
    elif found["decimal"]:
        value = _decimal(found["decimal"]) * Fraction(10) ** int(found["exponent"] or 0)
    else:
        over, under = _decimal(found["over"]), _decimal(found["under"])
        if not under or (found["whole"] and over >= under):
            return None
        value = int(found["whole"] or 0) + over / under
    negative = found["late_sign"] or found["sign"] not in (None, "+")
    return (-value if negative else value) * (SCALES[found["scale"].lower()] if found["scale"] else 1)


def _decimal(digits: str) -> Fraction:
    return Fraction(re.sub("[, ']", "", digits))


def _worked_out(side: str) -> Fraction | None:
    """The value of an equation's side that is plain arithmetic, such as `9 * $2`."""
    side = re.sub(_DECIMAL, lambda digits: digits[0].replace(",", ""), re.sub("[$€£¥₹]", "", side))
    side = re.sub(r"(?<=\d) ?x ?(?=\d)", "*", side).replace("^", "**").strip()
    if not re.fullmatch(r"[-+*/(). 0-9]+", side) or re.search(r"[\d.)] ?\(", side):
        return None
    try:
        return _arithmetic(ast.parse(side, mode="eval").body, side)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _arithmetic(node: ast.expr, source: str) -> Fraction:
    match node:
        case ast.Constant():
            return Fraction(source[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_arithmetic(operand, source)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_arithmetic(left, source), _arithmetic(right, source))
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int() as power)):
            base = _arithmetic(left, source)
            if max(abs(base.numerator), base.denominator).bit_length() * power <= MAX_POWER_BITS:
                return base**power
    raise ValueError("not plain arithmetic")
