"""Queries that a policy could write from what it has read: names, and parts of the question."""

import re
from collections.abc import Sequence

MOST_ALIKE = 6  # how many names that resemble a title are tried
FEWEST_WORDS = 3  # in a part of a question that is worth a search
_WORD = r"(?:(?:[A-Z]\.)+|[A-Z][\w'-]*)"
_NAME = re.compile(rf"(?<!\w){_WORD}(?: (?:of |the |de )?{_WORD})*")
_COMMON = {"the", "of", "a", "an", "in", "and", "is", "to", "for", "by", "on", "with"}


def names_for(titles: Sequence[str], seen: str, question: str) -> list[str]:
    """The names in the text that may lead to these titles, best first and spelt as they stand there."""
    plain = [re.sub(r" \(.*\)$", "", title) for title in titles]
    spelt = [re.search(rf"(?<!\w){re.escape(name)}(?!\w)", seen, re.IGNORECASE) for name in [*titles, *plain]]
    words = {word for name in plain for word in re.findall(r"[A-Z]\w+", name)} - {"The"}
    alike = [name for name in names_in(seen) if words.intersection(name.split())]
    alike.sort(key=lambda name: -len(words.intersection(name.split())))
    asked = [name for name in names_in(question) if " " in name]
    return list(dict.fromkeys([*(match[0] for match in spelt if match), *alike[:MOST_ALIKE], *asked]))


def names_in(text: str) -> list[str]:
    """The runs of capitalised words in a text."""
    return list(dict.fromkeys(name.rstrip(".") for name in _NAME.findall(text)))


def rest_of_question(question: str, titles: Sequence[str]) -> str:
    """The longer stretch of the question before or after the words of these titles, or its second half."""
    words, covered = question.split(), set(re.findall(r"\w+", " ".join(titles).lower())) - _COMMON
    places = [index for index, word in enumerate(words) if covered & set(re.findall(r"\w+", word.lower()))]
    rest = max(words[places[-1] + 1 :], words[: places[0]], key=len) if places else []
    return " ".join(rest if len(rest) >= FEWEST_WORDS else words[len(words) // 2 :])
