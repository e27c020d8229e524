"""What environments share whose tools read a corpus: its settings, its tools, and imitable searches."""

import random
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from html import unescape
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from reflectgym.actions import Call
from reflectgym.envs.data.env import DataEnv, DataSettings
from reflectgym.envs.data.queries import names_for, question_parts, unread_names
from reflectgym.envs.loop.turns import TurnRules
from reflectgym.episode import CallResult, Need, Task, ToolSpec
from reflectgym.errors import InputError, check_address, check_range
from reflectgym.progress import warn
from reflectgym.settings import Positive
from reflectgym.tools.corpus.reader import NO_SUCH_PAGE, Corpus, Pages, Passage, Reader, other_way_to_page
from reflectgym.tools.corpus.server import ServedCorpus
from reflectgym.tools.corpus.store import PassageStore, StoredCorpus
from reflectgym.tools.corpus.token_limit import TokenLimit
from reflectgym.tools.corpus.wikipedia import open_dump
from reflectgym.tools.tool import Tool, ToolResult

NAME_MISSES = 2  # how many names a demonstration tries in vain before it searches for parts of the question
ONE_CALL = "Make at most one call in a step, and none in the last."
_SHOWN_TITLE = re.compile(r"^\[(.+?)\] ", re.MULTILINE)


@dataclass
class PassageSettings(DataSettings):
    """The settings of an environment whose tools search a corpus."""

    corpus: str = "pooled"
    """`pooled` is the paragraphs of all splits, and `own` only the question's. A path is a Wikipedia dump."""
    search_url: str | None = None
    """The address of a retrieval server, which takes the place of the corpus."""
    hits: int = 2
    """The number of pages that a search shows."""
    search_only: bool = False
    """Whether to offer only `search`, without `retrieve` and `lookup`."""
    metric: Literal["f1", "em"] = "f1"
    """The metric that the answer is rewarded and reported by."""
    strict_turns: bool = False
    """Search-R1's turns: only a step's first call runs, none runs in the last, and loops are played out."""
    result_tokens: Positive | None = None
    """The pages that a call finds are cut off after so many tokens of `env.tokenizer`."""
    tokenizer: str | None = None
    """The model or folder whose tokens `env.result_tokens` counts. A run takes its local model's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search_url is not None:
            check_address("env.search_url", self.search_url, "http://localhost:8000/retrieve")
            if self.corpus != "pooled":
                raise InputError("env.search_url= takes the place of env.corpus=. Set only one.")
        check_range("env.hits", self.hits, 1, self.result_chars // 50)

    def for_protocol(self) -> dict[str, Any]:
        """What is not in use is left out, so that runs from before these settings compare and resume."""
        optional = ("strict_turns", "result_tokens", "tokenizer")
        return {key: value for key, value in super().for_protocol().items() if value or key not in optional}

    @property
    def is_external(self) -> bool:
        """Whether the passages come from elsewhere than the data set."""
        return self.search_url is not None or self.corpus not in ("pooled", "own")


def page_need(title: str, evidence: str) -> Need:
    """A page to find. `evidence` is its title, or a passage's key where titles are not unique."""
    return Need(Call("retrieve", {"title": title}), tools=("search",), evidence=evidence)


class PassageEnv(DataEnv):
    """An environment whose tools search a corpus.

    A task's `extra` holds its own `passages`, and under `absent` any supporting titles that they lack.
    """

    Settings = PassageSettings
    settings: PassageSettings
    answer_form = "Answer in a few words."
    patience: int = 5
    reader: Reader
    store: PassageStore | None = None  # every task's paragraphs, where `read` keeps them on disk

    def prepare(self) -> None:
        self.metric = self.settings.metric
        self._token_limit()
        super().prepare()
        self.pooled = self._open_corpus()
        if self.pooled is None:
            self.cannot_pose = "with env.corpus=own a new question would have no paragraphs"

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        return Task(task_id, question, (answer,), extra={"passages": []})

    def question_extra(self, question: str) -> dict[str, Any]:
        if self.pooled is None:
            raise InputError("With env.corpus=own a new question has no paragraphs. Set env.corpus=pooled.")
        return {"passages": []}

    def load_tasks(self, split: str) -> Sequence[Task]:
        tasks = super().load_tasks(split)
        if self.settings.is_external:
            tasks = [_needing_pages(task) for task in tasks]
        if not self.settings.search_url and (lacking := sum(map(self._lacks_evidence, tasks))):
            warn(f"For {lacking} of {len(tasks)} questions, the corpus lacks a supporting paragraph.")
        return tasks

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        corpus = self.pooled or Corpus(task.extra["passages"], self.retriever, save=False)
        settings = self.settings
        if settings.strict_turns:
            self.turn_rules = TurnRules(stops_loops=False)
        self.reader = Reader(corpus, task.question, settings.hits, settings.result_chars, self._token_limit())
        return self.reader.tools()[: 1 if settings.search_only else None]

    def prompt_instructions(self) -> str:
        text = super().prompt_instructions()
        return f"{text} {ONE_CALL}" if self.settings.strict_turns and not self.has_system_prompt else text

    def argument_problem(self, spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
        # The episode gets a step's results only once all its calls have run.
        made = len(self.toolbox.results) - len(self.episode.results)
        if self.settings.strict_turns and (made or self.steps_left == 1):
            return f"This call was not run. {ONE_CALL}"
        return super().argument_problem(spec, arguments)

    def describe_data(self) -> dict[str, Any]:
        return self.pooled.describe() if self.pooled else {"corpus_fingerprint": None}

    def identity(self, tasks: Sequence[Task]) -> dict[str, Any]:
        # The tokenizer may be a folder, which lies elsewhere on another machine.
        return {key: value for key, value in super().identity(tasks).items() if key != "tokenizer"}

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """A look-up that uncovers more of a supporting page, which its summary had left out."""
        needs = self.episode.task.needs or ()
        return call.name == "lookup" and any(need.evidence in result.evidence for need in needs)

    def alternatives(self, call: Call) -> list[Call]:
        return other_way_to_page(call)

    def irrelevant_result(self, call: Call, generator: random.Random) -> str:
        passages, own = self.reader.corpus.ordered, self.episode.task.extra["passages"]
        passage = generator.choice(passages) if passages else None
        # One of the question's own pages might well be relevant.
        if passage is None or any(passage.title == other.title for other in own):
            return super().irrelevant_result(call, generator)
        return f"[{passage.title}] {passage.text}"

    def oracle_call(self, need: Need) -> Call:
        """A search for the passage itself, where too many share its title for it to be shown."""
        title = need.call.arguments["title"]
        wanted = next((p for p in self.reader.corpus.titled(title) if p.key == need.evidence), None)
        if wanted and (self.settings.search_only or wanted not in self.reader.passages_opened_by(title)):
            return Call("search", {"query": wanted.text})
        return self._offered(need.call)

    def can_be_met(self, need: Need) -> bool:
        return bool(self.reader.corpus.titled(need.call.arguments["title"]))

    def found_in(self, result: CallResult) -> str:
        shown = dict.fromkeys(_SHOWN_TITLE.findall(result.text))
        needs = self.episode.task.needs or ()
        if titles := [needs[index].call.arguments["title"] for index in result.met]:
            return " and ".join([title for title in shown if title in titles] or titles)
        earlier = "\n".join(other.text for other in self.episode.results if other is not result)
        if shown and all(f"[{title}] " in earlier for title in shown):
            return "what I have read"
        if result.text.startswith(NO_SUCH_PAGE):
            return "near titles"
        return " and ".join(shown) or super().found_in(result)

    def sought_by(self, call: Call) -> str:
        text = str(next(iter(call.arguments.values()), ""))
        return text if call.name == "retrieve" and 0 < len(text) <= 80 else "another page"

    def thought(self, call: Call) -> str:
        if call.name != "search":
            return "I will open it."
        parts = dict(zip(question_parts(self.episode.task.question), ("start", "end"), strict=False))
        part = parts.get(call.arguments.get("query", ""))
        return f"I will search for the question's {part}." if part else "I will search."

    def closing_thought(self, task: Task) -> str:
        """Repeat the question, because by now it lies several pages back."""
        return f"I can answer. {task.question}"

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        """Search for the question, open pages by names that were read, and then search for its two parts.

        The labels choose among the names. They put off the parts only where a miss offered a missing page.
        """
        question, results = self.episode.task.question, self.episode.results
        tried = [result.call for result in results if not result.fault]
        if not self.reader.opened and (first := Call("search", {"query": question})) not in tried:
            return first
        titles = [need.call.arguments["title"] for need in open_needs]
        wanted = {need.evidence for need in open_needs}
        leading = (
            call
            for call in self._opening(names_for(titles, seen, question))
            if call not in tried and (self._brings(call, wanted) or self._suggests(call, titles))
        )
        names = chain(leading, self._opening(self._unread_names(seen)))
        parts = [Call("search", {"query": part}) for part in question_parts(question)]
        last = results[-1].text
        is_offered = last.startswith(NO_SUCH_PAGE) and any(title in last for title in titles)
        calls = chain(names, parts) if self._tries_names() or is_offered else chain(parts, names)
        return next((call for call in calls if call not in tried), None)

    def likely_misses(self, seen: str) -> Sequence[Call]:
        """Open a page that was read already, or one named in the question or a supporting page."""
        if not self.reader.opened or not self._tries_names():
            return ()
        wanted = {need.evidence for need in self.episode.unmet_needs}
        read = [page.title for page in self.reader.opened if page.title in seen]
        calls = self._opening(dict.fromkeys([*read, *self._unread_names(seen)]))
        return [call for call in calls if not self._brings(call, wanted)]

    def _tries_names(self) -> bool:
        return sum(result.wasted for result in self.episode.results[1:]) < NAME_MISSES

    def _unread_names(self, seen: str) -> list[str]:
        opened = self.reader.opened
        text = "\n".join(opened[page] for page in self._supporting_pages() or list(opened)[:1])
        names = unread_names(self.episode.task.question, text, [page.title for page in opened])
        return [name for name in names if name in seen]

    def _opening(self, names: Iterable[str]) -> Iterable[Call]:
        return (self._offered(Call("retrieve", {"title": name})) for name in names)

    def _supporting_pages(self) -> list[Passage]:
        evidence = {need.evidence for need in self.episode.task.needs or ()}
        return [page for page in self.reader.opened if {page.key, page.title} & evidence]

    def _brings(self, call: Call, wanted: Collection[str | None]) -> bool:
        (text,), reader = call.arguments.values(), self.reader
        opens = call.name == "retrieve"
        found = reader.passages_opened_by(text) if opens else reader.corpus.search(text, reader.hits)
        return any(passage.key in wanted or passage.title in wanted for passage in found)

    def _suggests(self, call: Call, titles: Collection[str]) -> bool:
        """Whether the call finds no page, but is offered one of these titles."""
        (text,), corpus = call.arguments.values(), self.reader.corpus
        if call.name != "retrieve" or corpus.titled(text):
            return False
        return any(title in titles for title in corpus.near_titles(text))

    def _offered(self, call: Call) -> Call:
        return other_way_to_page(call)[0] if self.settings.search_only and call.name == "retrieve" else call

    def _token_limit(self) -> Callable[[str], str]:
        if (tokens := self.settings.result_tokens) is None:
            return str
        if self.settings.tokenizer is None:
            raise InputError(f"env.result_tokens={tokens} needs env.tokenizer=, the model that counts them.")
        return TokenLimit(self.settings.tokenizer, tokens)

    def _open_corpus(self) -> Pages | None:
        settings = self.settings
        if settings.search_url:
            return ServedCorpus(settings.search_url, settings.tool_timeout)
        if settings.corpus == "own":
            return None
        store = open_dump(Path(settings.corpus).expanduser()) if settings.is_external else self.store
        if store and self.retriever.name == "bm25" and not self.retriever.subquestions:
            return StoredCorpus(store)
        pooled = (p for tasks in self.splits.values() for task in tasks for p in task.extra["passages"])
        return Corpus(store or pooled, self.retriever)

    def _lacks_evidence(self, task: Task) -> bool:
        return not all(self.pooled and self.pooled.has_title(title) for title in task.extra.get("absent", ()))


def _needing_pages(task: Task) -> Task:
    """Another corpus cuts pages up in its own way, so any passage of a supporting page meets its need."""
    titles = list(dict.fromkeys(unescape(need.call.arguments["title"]) for need in task.needs or ()))
    if task.needs is None or titles == task.extra.get("absent") == [need.evidence for need in task.needs]:
        return task
    needs = tuple(page_need(title, evidence=title) for title in titles)
    return replace(task, needs=needs, extra={**task.extra, "absent": titles})
