"""Queries that a policy could write from what it has read: names, and parts of the question."""

import re
from collections.abc import Sequence

MOST_ALIKE = 6  # how many names that resemble a title are tried
FEWEST_WORDS = (4, 3)  # in the start and in the end of a question
_WORD = r"(?:(?:[A-Z]\.)+|[A-Z][\w'-]*)"
_NAME = re.compile(rf"(?<!\w){_WORD}(?: (?:of |the |de )?{_WORD})*")
_STARTS_A_CLAUSE = re.compile(
    r"who|which|that|whose|where|when|what|and|or|is|was|are|were|has|had|did|in|for|by|with", re.IGNORECASE
)


def subject_of(title: str) -> str:
    """A page's title, less the brackets that tell it from its namesakes."""
    return re.sub(r" \(.*\)$", "", title)


def names_for(titles: Sequence[str], seen: str, question: str) -> list[str]:
    """The names in the text that may lead to these titles, best first and spelt as they stand there."""
    plain = [subject_of(title) for title in titles]
    spelt = [re.search(rf"(?<!\w){re.escape(name)}(?!\w)", seen, re.IGNORECASE) for name in [*titles, *plain]]
    words = {word for name in plain for word in re.findall(r"[A-Z]\w+", name)} - {"The"}
    alike = [name for name in names_in(seen) if words.intersection(name.split())]
    alike.sort(key=lambda name: -len(words.intersection(name.split())))
    asked = [name for name in names_in(question) if " " in name]
    return list(dict.fromkeys([*(match[0] for match in spelt if match), *alike[:MOST_ALIKE], *asked]))


def names_in(text: str) -> list[str]:
    """The runs of capitalised words in a text."""
    return list(dict.fromkeys(name.rstrip(".") for name in _NAME.findall(text)))


def unread_names(question: str, page: str, titles: Sequence[str]) -> list[str]:
    """The names in the question, and then in a page, that none of these titles holds."""
    read = "\n".join(titles).lower()
    asked = [name for name in names_in(question) if " " in name or not question.startswith(name)]
    names = dict.fromkeys([*asked, *(name for name in names_in(page) if " " in name)])
    return [name for name in names if name.lower() not in read]


def question_parts(question: str) -> tuple[str, ...]:
    """The start and the end of a question, or nothing if it is too short to cut.

    The cut is at the first clause, since a policy that can't tell where to stop copies the whole question.
    """
    words = list(re.finditer(r"\S+", question))
    places = range(FEWEST_WORDS[0], len(words) - FEWEST_WORDS[1] + 1)
    if not places:
        return ()
    clauses = (i for i in places if _STARTS_A_CLAUSE.fullmatch(words[i][0]) or words[i - 1][0].endswith(","))
    cut = words[next(clauses, places[len(places) // 2])].start()
    return question[:cut].rstrip(), question[cut:]
