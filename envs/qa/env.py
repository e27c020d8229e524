"""`env=qa`: open-domain questions with aliases, over a corpus or a retrieval server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from reflectgym.actions import Call
from reflectgym.envs.data.env import WHOLE_FILE, question_key
from reflectgym.envs.data.passages import PassageEnv, PassageSettings
from reflectgym.envs.data.queries import question_parts
from reflectgym.envs.qa.files import Source, corpus_files, find_sources, read_sets
from reflectgym.envs.qa.sets import (
    SET,
    SEVEN,
    TRAINING_MIX,
    WITH_TRAIN,
    WITH_YES_NO_RULE,
    in_order,
    set_name,
)
from reflectgym.episode import CallResult, Need, Task
from reflectgym.errors import InputError, check_choice
from reflectgym.io.hub import Unreachable, hub_snapshot
from reflectgym.rewards.metrics import exact_match, hotpot_f1, normalise, token_f1
from reflectgym.tools.corpus.wikipedia import open_dump
from reflectgym.tools.tool import ToolResult

REPOSITORY, REVISION = "RUC-NLPIR/FlashRAG_datasets", "bcafb8dd07d453be3cbeeeb3f78be1841bddf92c"
STATES_THE_ANSWER = "a passage that states the answer"  # the evidence of a need that only scripted play has
_NO_CORPUS = (
    "env=qa needs passages to search. Set env.corpus= to a file of them, or env.search_url= to a server."
)


@dataclass
class QASettings(PassageSettings):
    """The settings of open-domain questions."""

    train_sets: list[str] = field(default_factory=list)
    """The sets to train on, joined whole. The default is all of your data, or the hub's `nq,hotpotqa`."""
    test_sets: list[str] = field(default_factory=list)
    """The sets to report on. The default is all of your data, or the hub's seven."""
    question_mark: bool = False
    """Whether a question that doesn't end in `?` gets one, as in Search-R1's data."""
    corpus: str = "pooled"
    """A file of passages. `pooled` is the one in the data's folder that has `corpus` in its name."""
    hits: int = 3
    """The number of passages that a search shows."""
    search_only: bool = True
    """Whether to offer only `search`, without `retrieve` and `lookup`."""
    metric: Literal["f1", "em"] = "em"
    """The metric that the answer is rewarded and reported by."""
    result_chars: int = 3000
    """A longer result is summarised. Three passages of 100 words fit whole."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus == "own":
            raise InputError(f"These questions bring no paragraphs of their own. {_NO_CORPUS}")
        self.train_sets = in_order(map(set_name, self.train_sets))
        self.test_sets = in_order(map(set_name, self.test_sets))


class QA(PassageEnv):
    """Open-domain questions, scored by exact match and F1 against the best of their aliases."""

    Settings = QASettings
    settings: QASettings
    metric = "em"
    grade_names = ("success", "f1", "em")
    _is_downloaded = _is_the_hubs = False

    def download(self) -> Path:
        if not self.settings.is_external:
            raise InputError(_NO_CORPUS)
        self._is_downloaded = self._is_the_hubs = True
        for name in self._test_sets():
            check_choice("env.test_sets", name, SEVEN)
        for name in self._train_sets():
            check_choice("env.train_sets", name, WITH_TRAIN)
        files = [f"{name}/{SEVEN[name][1]}.jsonl" for name in self._test_sets()]
        return hub_snapshot(REPOSITORY, files, REVISION)

    def read(self, path: Path) -> dict[str, list[Task]]:
        """The train split waits until it is asked for, since HotpotQA's alone is half a gigabyte."""
        # A saved run names the folder of its download, which other runs may have added sets to since.
        self._is_the_hubs |= path.name == REVISION
        self._sources = sources = self._find(path)
        self._own_corpus = None if self.settings.is_external else self._corpus_in(path)
        if sources[0].split == WHOLE_FILE:
            return {WHOLE_FILE: self._read(sources, self.settings.hold_out)}
        held_out = [source for source in sources if source.split != "train"]
        if held_out or self._test_sets():
            return {"test": self._read(held_out, False)}
        return {"train": self._read(sources, True)}

    def load_tasks(self, split: str) -> Sequence[Task]:
        if split in ("train", "validation") and self.splits.keys() == {"test"}:
            self._add_train()
        return super().load_tasks(split)

    def carve_key(self, task: Task) -> str:
        return question_key(task)

    def subset(self, tasks: Sequence[Task], limit: int) -> Sequence[Task]:
        """The limit holds for each set, so that a small set is not crowded out of the average."""
        sets: dict[str | None, list[Task]] = {}
        for task in tasks:
            sets.setdefault(task.extra.get(SET), []).append(task)
        return [task for own in sets.values() for task in PassageEnv.subset(self, own, limit)]

    def protocol(self, tasks: Sequence[Task]) -> dict[str, Any]:
        named = {"corpus": str(self._own_corpus)} if self._own_corpus else {}
        return super().protocol(tasks) | named

    def identity(self, tasks: Sequence[Task]) -> dict[str, Any]:
        return super().identity(tasks) | ({"corpus": self.settings.corpus} if self._own_corpus else {})

    def grade(self, answer: str) -> dict[str, float]:
        task = self.episode.task
        f1 = hotpot_f1 if task.extra.get(SET) in WITH_YES_NO_RULE else token_f1
        em = max(exact_match(answer, gold) for gold in task.answers)
        return {"success": em, "f1": max(em, *(f1(answer, gold) for gold in task.answers)), "em": em}

    # Scripted play. A question with no supporting facts is demonstrated by finding its answer in a passage.

    def for_teaching(self, task: Task) -> Task:
        """Give a question that has no supporting facts one need: a passage that states its answer."""
        if task.needs is not None:
            return task
        need = Need(Call("search", {"query": task.question}), ("retrieve",), STATES_THE_ANSWER)
        return replace(task, needs=(need,))

    def gold_answer(self, task: Task) -> str:
        """The alias that was read, if one was, since a policy can only learn to copy that one."""
        results = self.episode.results if hasattr(self, "episode") else []
        stated = _alias_in("\n".join(result.text for result in results), task)
        return stated or next(filter(normalise, task.answers), task.answers[0])

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        if not self._seeks_the_answer():
            return super().needs_met(open_needs, call, result)
        return tuple(open_needs) if result.evidence and _alias_in(result.text, self.episode.task) else ()

    def can_be_met(self, need: Need) -> bool:
        return self._seeks_the_answer() or super().can_be_met(need)

    def oracle_call(self, need: Need) -> Call:
        return need.call if self._seeks_the_answer() else super().oracle_call(need)

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        if not self._seeks_the_answer():
            return super().demonstration_call(open_needs, seen)
        question = self.episode.task.question
        tried = [result.call for result in self.episode.results if not result.fault]
        calls = (Call("search", {"query": query}) for query in (question, *question_parts(question)))
        return next((call for call in calls if call not in tried), None)

    def likely_misses(self, seen: str) -> Sequence[Call]:
        return () if self._seeks_the_answer() else super().likely_misses(seen)

    def found_in(self, result: CallResult) -> str:
        if self._seeks_the_answer() and result.met:
            return _alias_in(result.text, self.episode.task) or "the answer"
        return super().found_in(result)

    def _seeks_the_answer(self) -> bool:
        return any(need.evidence == STATES_THE_ANSWER for need in self.episode.task.needs or ())

    # Reading

    def _test_sets(self) -> list[str]:
        return self.settings.test_sets or list(SEVEN if self._is_the_hubs else ())

    def _train_sets(self) -> list[str]:
        return self.settings.train_sets or list(TRAINING_MIX if self._is_the_hubs else ())

    def _find(self, path: Path) -> list[Source]:
        return find_sources(path, Path(self.settings.corpus).expanduser().resolve())

    def _read(self, sources: Sequence[Source], trains: bool) -> list[Task]:
        wanted, setting = (self._train_sets(), "train_sets") if trains else (self._test_sets(), "test_sets")
        return read_sets(sources, wanted, f"env.{setting}", self.data_path, self.settings.question_mark)

    def _corpus_in(self, path: Path) -> Path:
        files = corpus_files(path)
        if len(files) != 1:
            raise InputError(f"{path} has {'several corpora' if files else 'no corpus file'}. {_NO_CORPUS}")
        self.store = open_dump(files[0])
        return files[0]

    def _add_train(self) -> None:
        """All copies of the environment share `splits`, so this is done once."""
        sources = self._sources
        if self._is_downloaded:
            try:
                hub_snapshot(REPOSITORY, [f"{name}/train.jsonl" for name in self._train_sets()], REVISION)
            except Unreachable as error:
                raise InputError(f"{error} Add the test files, and set env.data= to that folder.") from error
            sources = self._find(self.data_path)
        if tasks := self._read([source for source in sources if source.split == "train"], True):
            ids: set[str] = set()
            for task in tasks:
                if task.id in ids:
                    raise InputError(f"The id {task.id} stands twice in the train split of {self.data_path}.")
                ids.add(task.id)
            self.splits["train"] = tasks
            self._separate_train()


def _alias_in(text: str, task: Task) -> str | None:
    """The first alias that stands in the text as whole words."""
    words = f" {normalise(text)} "
    return next((one for one in task.answers if normalise(one) and f" {normalise(one)} " in words), None)
