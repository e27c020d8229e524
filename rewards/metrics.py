"""Official answer metrics, and the comparison of argument values."""

import re
import string
from collections import Counter
from typing import Any

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CLOSED_ANSWERS = {"yes", "no", "noanswer"}


def normalise(text: str) -> str:
    """SQuAD's normal form: lower case, with no punctuation, articles or extra spaces."""
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())


def exact_match(answer: str, gold: str) -> float:
    """SQuAD's exact match.

    Args:
        answer: The policy's answer.
        gold: The gold answer.

    Returns:
        1 if they are equal apart from case, punctuation, articles and spacing, or else 0.
    """
    return float(normalise(answer) == normalise(gold))


def token_f1(answer: str, gold: str) -> float:
    """SQuAD's F1 of the words that the answer shares with the gold answer."""
    answer_words, gold_words = normalise(answer).split(), normalise(gold).split()
    shared = (Counter(answer_words) & Counter(gold_words)).total()
    return 2 * shared / (len(answer_words) + len(gold_words)) if shared else 0.0


def hotpot_f1(answer: str, gold: str) -> float:
    """Token F1, with no partial credit where either side is yes or no."""
    sides = {normalise(answer), normalise(gold)}
    return 0.0 if len(sides) > 1 and sides & _CLOSED_ANSWERS else token_f1(answer, gold)


def same_value(given: Any, accepted: Any) -> bool:
    """Compare two JSON values.

    Args:
        given: The value in the policy's call.
        accepted: A gold value.

    Returns:
        Whether they are equal. `1.0` equals `1`, but `true` does not.
    """
    if isinstance(given, dict) and isinstance(accepted, dict):
        return given.keys() == accepted.keys() and all(same_value(given[key], accepted[key]) for key in given)
    if isinstance(given, list) and isinstance(accepted, list):
        return len(given) == len(accepted) and all(map(same_value, given, accepted))
    return isinstance(given, bool) == isinstance(accepted, bool) and given == accepted
