"""Grounded self-instruct: passages come from the search tool, and a question must be answered by its own."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reflectgym.envs import ToolEnv
from reflectgym.envs.data.queries import names_in, subject_of
from reflectgym.episode import Status, Task
from reflectgym.errors import InputError
from reflectgym.retrievers.encoder import Encoder
from reflectgym.rewards.metrics import normalise
from reflectgym.tools.calls import run_tool
from reflectgym.tools.corpus.reader import NO_RESULTS
from reflectgym.tools.summary import split_sentences, summarise_text
from reflectgym.tools.tool import ToolResult
from reflectgym.trainers.autoact.questions import Pair
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.stages import NothingMade

SEARCHES = 30  # for a passage that is new, before an old one will do
PAGES_TRIED = 200  # for one that names another, or has a date
PARTNER_SEARCHES = 12
SHORT_ANSWER_WORDS = 5
_NAME = re.compile(r"[A-Z][^\W\d]+(?: [A-Z][^\W\d]+)+")
_WORD = re.compile(r"[^\W\d]{4,}|[^\W\da-zA-Z]{2,}")
_POINTS_AT_PASSAGE = re.compile(r"(?i)\b(the|this|these) (passages?|text|article)\b")
_PAGE = re.compile(r"(?m)^\[(.+?)\] (.+)$")
YEAR = re.compile(r"\b(?:1\d|20)\d\d\b")


class NoPages(Exception):
    """The walk finds no more pages for a kind of question. The message says what they would do."""


@dataclass(frozen=True)
class Page:
    """As much of a page as a search showed."""

    title: str
    text: str

    @property
    def name(self) -> str:
        """What a question calls the page's subject."""
        return subject_of(self.title)

    @property
    def whole(self) -> str:
        """The page as it stood in the result."""
        return f"[{self.title}] {self.text}"

    @property
    def opening(self) -> str:
        """The sentences up to the first that says what the subject is. An initial can end one early."""
        sentences = split_sentences(self.text)
        last = next((n for n, one in enumerate(sentences) if re.search(r"\b(is|was|are|were) ", one)), 0)
        return "".join(sentences[: last + 1]).strip()

    @property
    def is_dated(self) -> bool:
        """Whether the opening has a year. One in the title is an event's, which needs no page to date."""
        return bool(YEAR.search(self.opening)) and not YEAR.search(self.name)

    def means(self, other: "Page") -> bool:
        """Whether it has the words that tell the other page from its namesakes, such as "(1960 film)"."""
        return all(holds(self.whole, word) for word in other.title.removeprefix(other.name).split())


def search_argument(env: ToolEnv, task: Task, tool: str) -> str:
    """The name of the search tool's one required argument."""
    pool = env.tool_pool(task)
    required = pool[tool].spec.parameters.get("required", []) if tool in pool else []
    if len(required) != 1:
        raise InputError(
            f"Grounded questions need a tool with one argument that returns passages, and {tool} is none. "
            "Name one with algo.search_tool=, or set algo.grounded=false."
        )
    return required[0]


class Grounding:
    """Walks through the corpus, by searching for names and words in what it has read."""

    def __init__(self, env: ToolEnv, examples: Sequence[Task], settings: AutoActSettings) -> None:
        self.env, self.example, self.settings = env, examples[0], settings
        self._argument = search_argument(env, examples[0], settings.search_tool)
        self._encoder = Encoder(settings.encoder)
        self._read = [f"{task.question} {env.answer_words(task)}" for task in examples]
        self._passages: list[str] = []
        self._titles: set[str] = set()
        self._linked: set[str] = set()
        self._vectors: list[np.ndarray] = []
        longest = max(len(env.answer_words(task).split()) for task in examples)
        self._most_words = max(SHORT_ANSWER_WORDS, 2 * longest)

    def remember(self, questions: Sequence[str]) -> None:
        """Note these questions, so that near-duplicates of them are dropped."""
        self._vectors += list(self._encoder.encode(questions, "query"))

    def passage(self, generator: random.Random) -> str:
        """A passage to write a question from. It is a new one if the searches find any."""
        for _ in range(SEARCHES):
            found = self._search(_query(generator.choice(self._read), generator))
            if found and found not in self._passages:
                self._passages.append(found)
                self._read.append(found)
                return found
        if not self._passages:
            raise NothingMade(
                f"{SEARCHES} calls of {self.settings.search_tool} for words of the examples found nothing. "
                "Give examples that the corpus answers in policy.brief=, or set algo.grounded=false."
            )
        return generator.choice(self._passages)

    def page(self, generator: random.Random) -> Page:
        """A page to write a question from. It is a new one if the searches find any."""
        found: list[Page] = []
        for _ in range(SEARCHES):
            found += self._pages(_query(generator.choice(self._read), generator))
            if new := next((page for page in found if page.title not in self._titles), None):
                self._titles.add(new.title)
                self._read.append(new.text)
                return new
        if not found:
            raise NothingMade(
                f"{SEARCHES} calls of {self.settings.search_tool} found no page with a title. "
                "Give examples that the corpus answers in policy.brief=, or set algo.kinds=[single]."
            )
        return generator.choice(found)

    def dated_page(self, generator: random.Random) -> Page:
        """A page that opens with a year."""
        pages = (self.page(generator) for _ in range(PAGES_TRIED))
        for page in pages:
            if page.is_dated:
                return page
        raise NoPages("opens with a year")

    def linked_pages(self, generator: random.Random) -> tuple[Page, Page]:
        """A page, and another whose subject it names. Hubs such as countries come second only once."""
        pages = (self.page(generator) for _ in range(PAGES_TRIED))
        for page in pages:
            for other in self._named_by(page, generator):
                self._linked.add(other.title)
                return page, other
        raise NoPages("names another page")

    def pages_like(self, words: str, page: Page, generator: random.Random) -> Iterator[Page]:
        """Other pages that are found by these words, together with one of the page's own."""
        for _ in range(PARTNER_SEARCHES):
            query = f"{words} {generator.choice(_WORD.findall(page.text) or [''])}"
            yield from (other for other in self._pages(query) if other.name != page.name)

    def fault(self, task: Task, pair: Pair) -> str | None:
        """Why a question is dropped, or None. A question that is kept is remembered."""
        answer, question = self.env.answer_words(task), pair.question
        # These two are answered by comparing the pages, and not by a span of one.
        if pair.kind not in ("comparison", "yes_no"):
            if len(normalise(answer).split()) > self._most_words or not holds(pair.passage or "", answer):
                return "unsupported"
            # Options always hold the answer.
            gives_away = answer == task.answers[0] and holds(question, answer)
            if gives_away or _POINTS_AT_PASSAGE.search(question):
                return "ill_posed"
        (vector,) = self._encoder.encode([question], "query")
        if (np.array(self._vectors) @ vector).max() >= self.settings.similarity:
            return "near_duplicate"
        self._vectors.append(vector)
        return None

    def _named_by(self, page: Page, generator: random.Random) -> Iterator[Page]:
        names = [name for name in names_in(page.text) if name not in page.title and page.name not in name]
        for name in generator.sample(names, len(names)):
            found = (one for one in self._pages(name) if one.name == name and one.title not in self._linked)
            yield from filter(page.means, found)

    def _pages(self, query: str) -> list[Page]:
        """The pages of a result. A title must be among its evidence, by which a need is seen to be met."""
        result = self._result(query)
        shown = (
            [Page(*found) for found in _PAGE.findall(result.text) if found[0] in result.evidence]
            if result
            else []
        )
        return [page for page in shown if not page.title.startswith("List of ")]  # A list has no subject.

    def _search(self, query: str) -> str | None:
        result = self._result(query)
        return summarise_text(result.text, query, self.env.settings.result_chars) if result else None

    def _result(self, query: str) -> ToolResult | None:
        # Tools keep what they showed, and summarise towards the question. So each search has its own.
        task = Task("", query, self.example.answers, extra=self.example.extra)
        tool = self.env.tool_pool(task)[self.settings.search_tool]
        status, result = run_tool(tool, {self._argument: query}, self.env.settings.tool_timeout)
        is_empty = not result.text.strip() or result.text.startswith(NO_RESULTS)
        return None if status != Status.OK or is_empty else result


def _query(text: str, generator: random.Random) -> str:
    names, words = _NAME.findall(text), _WORD.findall(text) or [text]
    if names and generator.random() < 0.5:
        return generator.choice(names)
    return " ".join(generator.sample(words, min(2, len(words))))


def holds(text: str, words: str) -> bool:
    """Whether the text has these words whole, where the script has spaces. No text holds no words."""
    wanted = re.escape(normalise(words))
    return bool(wanted) and re.search(rf"(?<![a-z0-9]){wanted}(?![a-z0-9])", normalise(text)) is not None
