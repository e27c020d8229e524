"""`search`, `retrieve` and `lookup` over a set of passages."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property
from html import unescape
from typing import Any

from reflectgym.actions import Call
from reflectgym.episode import ToolSpec
from reflectgym.errors import ToolError
from reflectgym.io.cache import fingerprint, stable_number
from reflectgym.retrievers import Retriever, RetrieverSettings, build_retriever
from reflectgym.tools.summary import split_sentences, summarise_text
from reflectgym.tools.tool import Tool, ToolResult

NEAR_TITLES = 3
NEAR_TITLE_POOL = 20
LOOKUP_SENTENCES = 3
FEWEST_CHARS = 200  # of a passage, when several share the title that is opened
NO_RESULTS = "No results."
NO_SUCH_PAGE = "No such page."


@dataclass(frozen=True)
class Passage:
    """A paragraph, with the title of its page."""

    title: str
    text: str

    @cached_property
    def key(self) -> str:
        """Data sets space one paragraph differently from row to row, so the key ignores spacing."""
        return f"{stable_number(self.title, ''.join(self.text.split())):016x}"

    @property
    def indexed_text(self) -> str:
        """The title stands twice because it names what the passage is about."""
        return f"{self.title}. {self.title}. {self.text}"


class Pages(ABC):
    """Passages that can be searched, and opened by title."""

    ordered: Sequence[Passage]  # all of them, where they can be listed

    @abstractmethod
    def with_folded_title(self, title: str) -> list[Passage]:
        """The passages whose folded title is this."""

    @abstractmethod
    def ranked(self, query: str, k: int) -> list[Passage]:
        """The best k passages by the retriever alone."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The corpus's part of a result's protocol."""

    def titled(self, title: str) -> list[Passage]:
        """The passages with this very title, or else with one that differs only in case and spacing."""
        matches = self.with_folded_title(folded(title))
        return [passage for passage in matches if passage.title == title] or matches

    def search(self, query: str, k: int) -> list[Passage]:
        """The best k passages. Those whose title is the query come first."""
        return list(dict.fromkeys(self.titled(query) + self.ranked(query, k)))[:k]

    def has_title(self, title: str) -> bool:
        """Whether `titled` would find a passage."""
        return bool(self.titled(title))

    def near_titles(self, title: str) -> list[str]:
        """The titles to offer when there is no page with this one."""
        titles = dict.fromkeys(passage.title for passage in self.search(title, NEAR_TITLE_POOL))
        wanted = folded(title)[:200]
        return sorted(titles, key=lambda other: -SequenceMatcher(None, wanted, folded(other)).ratio())[
            :NEAR_TITLES
        ]


class Corpus(Pages):
    """Held in memory, and searched with any retriever."""

    def __init__(self, passages: Iterable[Passage], retriever: RetrieverSettings, save: bool = True) -> None:
        self.passages: dict[str, Passage] = {}
        for passage in passages:
            self.passages.setdefault(passage.key, passage)
        # Sorted, so that the order of the rows changes neither the fingerprint nor a tie.
        self.passages = dict(sorted(self.passages.items()))
        self.ordered = list(self.passages.values())
        self._by_title: dict[str, list[Passage]] = {}
        for passage in self.ordered:
            self._by_title.setdefault(folded(passage.title), []).append(passage)
        texts = {key: passage.indexed_text for key, passage in self.passages.items()}
        self.retriever: Retriever = build_retriever(retriever, texts, save=save)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.passages)

    def with_folded_title(self, title: str) -> list[Passage]:
        return self._by_title.get(title, [])

    def ranked(self, query: str, k: int) -> list[Passage]:
        return [self.passages[hit.id] for hit in self.retriever.search(query, k)]

    def describe(self) -> dict[str, Any]:
        return {
            "corpus_fingerprint": self.fingerprint,
            "corpus_passages": len(self.passages),
            "corpus_retriever": self.retriever.describe(),
        }


class Reader:
    """One episode's tools over a corpus. It remembers the pages that it showed, for `lookup`."""

    def __init__(
        self, corpus: Pages, question: str, hits: int, budget: int, cut: Callable[[str], str] = str
    ) -> None:
        """`budget` is in characters, which the passages of a result share. `cut` keeps the start of that."""
        self.corpus, self.question, self.hits, self.budget, self.cut = corpus, question, hits, budget, cut
        self.opened: dict[Passage, str] = {}  # each page shown, and all that was shown of it

    def tools(self) -> list[Tool]:
        """`search`, `retrieve` and `lookup`, bound to this episode."""
        return [
            Tool(_spec("search", "query", "Find pages by keywords."), self.search),
            Tool(_spec("retrieve", "title", "Open the page with this title."), self.retrieve),
            Tool(_spec("lookup", "keyword", "Find sentences in the pages opened so far."), self.lookup),
        ]

    def search(self, query: str) -> ToolResult:
        """Show the passages that best fit the query."""
        return self._show(self.corpus.search(query, self.hits), query)

    def retrieve(self, title: str) -> ToolResult:
        """Open the page with this title, or offer near titles."""
        if passages := self.passages_opened_by(title):
            more = len(self.corpus.titled(title)) - len(passages)
            return self._show(passages, title, f"\n{more} more have this title. Use search." if more else "")
        near = self.corpus.near_titles(title)
        return ToolResult(NO_SUCH_PAGE + (f" Near titles: {'; '.join(near)}" if near else ""))

    def passages_opened_by(self, title: str) -> list[Passage]:
        """As many as can be shown, since what is shown counts as found. The question decides which."""
        passages, room = self.corpus.titled(title), max(1, self.budget // FEWEST_CHARS)
        if len(passages) <= room:
            return passages
        best = Corpus(passages, RetrieverSettings(), save=False).search(self.question, room)
        return list(dict.fromkeys(best + passages))[:room]

    def lookup(self, keyword: str) -> ToolResult:
        """Show the sentences of the opened pages that hold the keyword, or offer near words."""
        if not self.opened:
            raise ToolError("No page is open. Call search or retrieve first.")
        found = [
            (passage, sentence.strip())
            for passage in reversed(self.opened)
            for sentence in split_sentences(passage.text)
            if keyword.strip() and folded(keyword) in folded(sentence)
        ][:LOOKUP_SENTENCES]
        uncovered = [passage for passage, sentence in found if sentence not in self.opened[passage]]
        for passage, sentence in found:
            self.opened[passage] += sentence
        lines = [f"[{passage.title}] {sentence}" for passage, sentence in found]
        return ToolResult("\n".join(lines) or NO_RESULTS + self._near_words(keyword), _evidence(uncovered))

    def _near_words(self, keyword: str) -> str:
        """The words of the opened pages that are most like the keyword's, as a sentence to offer."""
        words = sorted(
            {word for passage in self.opened for word in re.findall(r"\w{3,}", folded(passage.text))}
        )
        parts = re.findall(r"\w{3,}", folded(keyword)[:200])
        near = list(dict.fromkeys(word for part in parts for word in get_close_matches(part, words, 1, 0.75)))
        return f" Near words: {'; '.join(near[:NEAR_TITLES])}" if near else ""

    def _show(self, passages: list[Passage], query: str, note: str = "") -> ToolResult:
        lines = []
        for passage in passages:
            # An equal share each, so that every page that counts as found was really shown.
            share = (self.budget - len(note)) // len(passages) - 1
            whole = f"[{passage.title}] {passage.text}"
            lines.append(summarise_text(whole, f"{query} {self.question}", share))
        text, start, shown = self.cut("\n".join(lines)), 0, []
        for passage, line in zip(passages, lines, strict=True):
            kept, start = text[start : start + len(line)], start + len(line) + 1
            # A page that was cut off before its text is not found.
            if kept == line or len(kept) > len(f"[{passage.title}] "):
                self.opened[passage] = self.opened.pop(passage, "") + kept
                shown.append(passage)
        return ToolResult((text or NO_RESULTS) + note, _evidence(shown))


def other_way_to_page(call: Call) -> list[Call]:
    """`search` and `retrieve` can do each other's job, given a title."""
    if call.name == "retrieve":
        return [Call("search", {"query": call.arguments["title"]})]
    return [Call("retrieve", {"title": call.arguments["query"]})] if call.name == "search" else []


def _evidence(passages: Iterable[Passage]) -> tuple[str, ...]:
    return tuple(key for passage in passages for key in (passage.key, passage.title))


def _spec(name: str, argument: str, description: str) -> ToolSpec:
    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return ToolSpec(name, description, schema)


def folded(text: str) -> str:
    """Text with its case, spacing and HTML escapes evened out."""
    return " ".join(unescape(text).casefold().split())
