"""What environments share whose tools read a corpus: its settings, its tools, and imitable searches."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.data import DataEnv, DataSettings
from reflectgym.episode import Need, Task
from reflectgym.errors import check_choice, check_range
from reflectgym.progress import warn
from reflectgym.tools.corpus import Corpus, Reader, other_way_to_page
from reflectgym.tools.tool import Tool, ToolResult


@dataclass
class PassageSettings(DataSettings):
    corpus: str = "pooled"  # the paragraphs of all splits; or own: only the question's
    hits: int = 2  # pages that a search shows

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("env.corpus", self.corpus, ("pooled", "own"))
        check_range("env.hits", self.hits, 1, self.result_chars // 50)


def page_need(title: str, evidence: str) -> Need:
    """A page to find. `evidence` is its title, or a passage's key where titles are not unique."""
    return Need(Call("retrieve", {"title": title}), tools=("search",), evidence=evidence)


class PassageEnv(DataEnv):
    """Each task holds its own paragraphs in `extra["passages"]`."""

    Settings = PassageSettings
    answer_form = "Answer in a few words."
    reader: Reader

    def prepare(self) -> None:
        super().prepare()
        passages = (p for tasks in self.splits.values() for task in tasks for p in task.extra["passages"])
        self.pooled = Corpus(passages, self.retriever) if self.settings.corpus == "pooled" else None
        if self.pooled is None:
            self.cannot_pose = "with env.corpus=own a new question would have no paragraphs"

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        return Task(task_id, question, (answer,), extra={"passages": []})

    def load_tasks(self, split: str) -> Sequence[Task]:
        tasks = super().load_tasks(split)
        if lacking := sum(not self._holds_the_evidence(task) for task in tasks):
            warn(f"For {lacking} of {len(tasks)} questions, the corpus lacks a supporting paragraph.")
        return tasks

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        corpus = self.pooled or Corpus(task.extra["passages"], self.retriever, save=False)
        self.reader = Reader(corpus, task.question, self.settings.hits, self.settings.result_chars)
        return self.reader.tools()

    def describe_data(self) -> dict[str, Any]:
        if self.pooled is None:
            return {"corpus_fingerprint": None}
        return {
            "corpus_fingerprint": self.pooled.fingerprint,
            "corpus_passages": len(self.pooled.passages),
            "corpus_retriever": self.pooled.retriever.describe(),
        }

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """A look-up that uncovers more of a supporting page, which its summary had left out."""
        needs = self.episode.task.needs or ()
        return call.name == "lookup" and any(need.evidence in result.evidence for need in needs)

    def alternatives(self, call: Call) -> list[Call]:
        return other_way_to_page(call)

    def irrelevant_result(self, call: Call, generator: random.Random) -> str:
        passage = generator.choice(self.reader.corpus.ordered)
        # One of the question's own paragraphs might well be relevant.
        if any(passage.key == own.key for own in self.episode.task.extra["passages"]):
            return super().irrelevant_result(call, generator)
        return f"[{passage.title}] {passage.text}"

    def oracle_call(self, need: Need) -> Call:
        """A search for the passage itself, where too many share its title for it to be shown."""
        wanted = self.reader.corpus.passages.get(need.evidence or "")
        if wanted is None or wanted in self.reader.passages_opened_by(wanted.title):
            return need.call
        return Call("search", {"query": wanted.text})

    def can_be_met(self, need: Need) -> bool:
        return bool(self.reader.corpus.titled(need.call.arguments["title"]))

    def thought(self, call: Call) -> str:
        return "I will search." if call.name == "search" else "I need its page."

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        """Search for the question, and then for a missing page by a name that the policy has read."""
        question = self.episode.task.question
        if not self.reader.opened:
            return Call("search", {"query": question})
        wanted = {need.evidence for need in open_needs}
        for call in _calls_by_name(open_needs, seen, question):
            (text,) = call.arguments.values()
            reader, opens = self.reader, call.name == "retrieve"
            found = reader.passages_opened_by(text) if opens else reader.corpus.search(text, reader.hits)
            if any({passage.key, passage.title} & wanted for passage in found):
                return call
        return None

    def _holds_the_evidence(self, task: Task) -> bool:
        titles = {need.call.arguments["title"] for need in task.needs or ()}
        titles -= {passage.title for passage in task.extra["passages"]}
        return all(self.pooled and self.pooled.titled(title) for title in titles)


def _calls_by_name(needs: Sequence[Need], seen: str, question: str) -> Iterator[Call]:
    titles = [need.call.arguments["title"] for need in needs]
    for title in titles:
        if title in seen:
            yield Call("retrieve", {"title": title})
    for title in titles:
        if (name := re.sub(r" \(.*\)$", "", title)) in seen:
            yield Call("search", {"query": name})
    for name in dict.fromkeys(re.findall(r"[A-Z][\w'.-]*(?: (?:of |the |de )?[A-Z][\w'.-]*)+", seen)):
        if any(set(name.split()) & set(title.split()) for title in titles) or name in question:
            yield Call("search", {"query": name.rstrip(".")})
