"""Grounded self-instruct: passages come from the search tool, and a question must be answered by its own."""

import random
import re
from collections.abc import Sequence

import numpy as np

from reflectgym.envs import ToolEnv
from reflectgym.episode import Status, Task
from reflectgym.errors import InputError
from reflectgym.retrievers.encoder import Encoder
from reflectgym.rewards.metrics import normalise
from reflectgym.tools.calls import run_tool
from reflectgym.tools.corpus.reader import NO_RESULTS
from reflectgym.tools.summary import summarise_text
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.stages import NothingMade

SEARCHES = 30  # for a passage that is new, before an old one will do
SHORT_ANSWER_WORDS = 5
_NAME = re.compile(r"[A-Z][^\W\d]+(?: [A-Z][^\W\d]+)+")
_WORD = re.compile(r"[^\W\d]{4,}|[^\W\da-zA-Z]{2,}")
_POINTS_AT_PASSAGE = re.compile(r"(?i)\b(the|this|these) (passages?|text|article)\b")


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

    def fault(self, task: Task, question: str, passage: str) -> str | None:
        """Why a question is dropped, or None. A question that is kept is remembered."""
        answer = normalise(self.env.answer_words(task))
        if not answer or len(answer.split()) > self._most_words or not _holds(passage, answer):
            return "unsupported"
        # Options always hold the answer.
        gives_away = self.env.answer_words(task) == task.answers[0] and _holds(question, answer)
        if gives_away or _POINTS_AT_PASSAGE.search(question):
            return "ill_posed"
        (vector,) = self._encoder.encode([question], "query")
        if (np.array(self._vectors) @ vector).max() >= self.settings.similarity:
            return "near_duplicate"
        self._vectors.append(vector)
        return None

    def _search(self, query: str) -> str | None:
        # Tools keep what they showed, and summarise towards the question. So each search has its own.
        task = Task("", query, self.example.answers, extra=self.example.extra)
        tool = self.env.tool_pool(task)[self.settings.search_tool]
        status, result = run_tool(tool, {self._argument: query}, self.env.settings.tool_timeout)
        if status != Status.OK or not result.text.strip() or result.text.startswith(NO_RESULTS):
            return None
        return summarise_text(result.text, query, self.env.settings.result_chars)


def _query(text: str, generator: random.Random) -> str:
    names, words = _NAME.findall(text), _WORD.findall(text) or [text]
    if names and generator.random() < 0.5:
        return generator.choice(names)
    return " ".join(generator.sample(words, min(2, len(words))))


def _holds(text: str, answer: str) -> bool:
    """As whole words, where the script has spaces."""
    return re.search(rf"(?<![a-z0-9]){re.escape(answer)}(?![a-z0-9])", normalise(text)) is not None
