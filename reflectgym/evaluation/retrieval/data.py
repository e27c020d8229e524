"""Retrieval data: a pool of tools, and queries with the tools that they need."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, replace

from reflectgym.episode import Task, ToolSpec
from reflectgym.errors import InputError, check_choice
from reflectgym.io.cache import fingerprint
from reflectgym.progress import note
from reflectgym.questions import plain_question
from reflectgym.retrievers import tool_text

HELD_OUT = "held_out"  # the part of a train split that a run did not train on


@dataclass(frozen=True)
class Query:
    """A request, with the tools that it needs."""

    id: str
    text: str
    gold: tuple[str, ...]
    """The ids of the tools that it needs, each once."""
    subquestions: tuple["Query", ...] = ()
    """Its parts. They are labels, which training may use and evaluation never does."""
    grades: tuple[int, ...] = ()
    """The relevance of each gold tool, where the data grades it."""

    @property
    def needed(self) -> set[str]:
        """Its gold tools and those of its sub-questions."""
        return set(self.gold).union(*(part.gold for part in self.subquestions))

    @property
    def key(self) -> str:
        """The same under any id, so that a copy of a trained query is still recognised."""
        return fingerprint([plain_question(self.text)])

    @property
    def format_1_key(self) -> str:
        """The key that run folders of format 1 hold. It forgives only case and spacing."""
        return fingerprint([" ".join(self.text.lower().split())])

    @property
    def gains(self) -> dict[str, int]:
        """Each gold tool's grade, which is 1 where the data has none."""
        return dict(zip(self.gold, self.grades or [1] * len(self.gold), strict=True))


@dataclass(frozen=True)
class RetrievalData:
    """A pool of tools, and splits of queries whose gold tools are all in the pool."""

    tools: dict[str, str]
    """Each tool's text by its id."""
    queries: dict[str, list[Query]]
    """The queries of each split."""
    source: str = "memory"

    def __post_init__(self) -> None:
        if not self.tools or not any(self.queries.values()):
            raise InputError(f"{self.source} needs at least one tool, and one query with a gold tool.")
        for split, queries in self.queries.items():
            for query in queries:
                self._check(query, f"Query {query.id} of split {split} in {self.source}")

    def _check(self, query: Query, where: str) -> None:
        if not query.text.strip() or not query.gold:
            raise InputError(f"{where} needs a text and a gold tool. Complete it or remove it.")
        if missing := [tool for tool in query.gold if tool not in self.tools]:
            raise InputError(f"{where} needs the tool {missing[0]!r}, which is not in the pool. Add it.")
        for part in query.subquestions:
            self._check(part, where)

    def split(self, name: str) -> list[Query]:
        """The queries of a split, which must exist and have some."""
        check_choice("split", name, [split for split, queries in self.queries.items() if queries])
        return self.queries[name]

    def test_split(self, among: Sequence[str] | None = None) -> str | None:
        """The split to report on when none is named. It is never the train split."""
        names = [
            name
            for name in (self.queries if among is None else among)
            if self.queries[name] and name != "train"
        ]
        preferred = ("test", "test_in_domain", "all", "dev", "validation", "val")
        return next((name for name in (*preferred, *names) if name in names), None)

    def keys_of(self, stored: Collection[str]) -> set[str]:
        """The keys that a run stored, with today's key of each query here that it stored in format 1."""
        if not (keys := set(stored)):
            return keys
        queries = (query for split in self.queries.values() for query in split)
        return keys | {query.key for query in queries if query.format_1_key in keys}

    def with_held_out(self, trained: Set[str]) -> "RetrievalData":
        """Add the split `held_out`: what training left of the smallest split that holds all it trained on."""
        holding = [
            queries
            for queries in self.queries.values()
            if trained <= {key for query in queries for key in (query.key, query.format_1_key)}
        ]
        if not trained or not holding:
            raise InputError(f"eval.split={HELD_OUT} needs a retriever that was trained on {self.source}.")
        seen = self.keys_of(trained)
        left = [query for query in min(holding, key=len) if query.key not in seen]
        return replace(self, queries={**self.queries, HELD_OUT: left})

    def pool_fingerprint(self) -> str:
        """A digest of the tools, in any order."""
        return fingerprint(sorted(self.tools.items()))


def queries_fingerprint(queries: Iterable[Query]) -> str:
    """A digest of the queries and their labels."""
    return fingerprint(asdict(query) for query in queries)


def from_tasks(tools: Sequence[ToolSpec], tasks_by_split: Mapping[str, Sequence[Task]]) -> RetrievalData:
    """An environment's own splits. A task that needs no call has nothing to retrieve, and is left out."""
    texts: dict[str, str] = {}
    for spec in tools:
        if spec.name in texts:
            raise InputError(f"Two tools are named {spec.name}. Rename one.")
        texts[spec.name] = tool_text(spec)
    queries = {
        split: [_task_query(first) for task in tasks if (first := task.at_turn(0)).needs]
        for split, tasks in tasks_by_split.items()
    }
    if left_out := sum(map(len, tasks_by_split.values())) - sum(map(len, queries.values())):
        note(f"{left_out} tasks have no gold call, so they have nothing to retrieve, and are left out.")
    return RetrievalData(texts, queries, "the environment")


def _task_query(task: Task) -> Query:
    gold = [need.call.name for need in task.needs or ()]
    texts = task.extra.get("subquestions") or []
    if texts and (isinstance(texts, str) or len(texts) != len(gold)):
        raise InputError(
            f"Task {task.id} has {len(gold)} needs. Give it a list of one sub-question for each."
        )
    parts = tuple(Query(f"{task.id}/{n}", text, (gold[n],)) for n, text in enumerate(texts))
    return Query(task.id, task.question, tuple(dict.fromkeys(gold)), parts)
