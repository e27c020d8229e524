"""Cutting a long text to a budget, by keeping the sentences that bear on a query."""

import re

GAP = " … "


def split_sentences(text: str) -> list[str]:
    """The sentences and lines of a text, each with the space that follows it."""
    return [piece for piece in re.split(r"(?<=[.!?][ \t])|(?<=\n)|(?<=\}, )", text) if piece.strip()]


def summarise_text(text: str, query: str, budget: int) -> str:
    """At most `budget` characters: the opening, then the sentences sharing most words with the query."""
    if len(text) <= budget:
        return text
    sentences = split_sentences(text)
    wanted = _words(query)
    kept, room = [], budget
    for index in sorted(range(len(sentences)), key=lambda i: (i > 0, -len(_words(sentences[i]) & wanted))):
        if (size := len(sentences[index]) + len(GAP)) <= room:
            kept.append(index)
            room -= size
    if 0 not in kept:
        return text[: budget - 1] + "…"
    return "".join(
        sentences[i] if i + 1 in kept else sentences[i].rstrip() + GAP for i in sorted(kept)
    ).rstrip()


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{3,}|\d+", text.lower()))
