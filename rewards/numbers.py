"""Reading the number that an answer states."""

import re
from decimal import Decimal

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SIGNED = re.compile(rf"([-−]?)[$€£]?({NUMBER})")


def stated_number(text: str) -> Decimal | None:
    """The number in `-$1,200.50` or `72 clips`. None where there are several, so that hedging fails."""
    found = _SIGNED.findall(text)
    if len(found) != 1:
        return None
    sign, digits = found[0]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def same_number(answer: str, gold: str) -> float:
    number = stated_number(answer)
    return float(number is not None and number == stated_number(gold))
