"""Reading the number that an answer states."""

import re
from decimal import Decimal

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SIGNED = re.compile(rf"([A-Za-z]?)([-−–]?)[$€£]?((?:{NUMBER})(?:[eE][-+]?\d{{1,4}}\b)?)")
_CHANGES_IT = re.compile(r"\b(?:or|not|hundred|thousand|[mb]illion|trillion)s?\b", re.IGNORECASE)


def stated_number(text: str) -> Decimal | None:
    """The number in `-$1,200.50` or `72 clips`. None for `7 or 8`, `B12` and `5 million`."""
    found = _SIGNED.findall(text)
    if len(found) != 1 or found[0][0] or _CHANGES_IT.search(text):
        return None
    _, sign, digits = found[0]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def same_number(answer: str, gold: str) -> float:
    number = stated_number(answer)
    return float(number is not None and number == stated_number(gold))
