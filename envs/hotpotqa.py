"""HotpotQA: questions that join two Wikipedia paragraphs."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from reflectgym.envs.data.env import files_by_split, read_rows, text_field
from reflectgym.envs.data.passages import PassageEnv, page_need
from reflectgym.envs.data.splits import preferred
from reflectgym.episode import Task
from reflectgym.io.cache import cached, fingerprint, remembered_digest
from reflectgym.io.hub import hub_snapshot
from reflectgym.rewards.metrics import exact_match, hotpot_f1
from reflectgym.tools.corpus.reader import Passage
from reflectgym.tools.corpus.store import LAYOUT_VERSION, PassageStore, StoredRows

_ENDS_A_SENTENCE = re.compile(r"""(?:\w\w|\w[)"”])[.!?]["”]?$""")
_STARTS_A_SENTENCE = re.compile(r"[A-Z][a-z]|[AI] ")
_CLOSES = re.compile(r"""[,;:!?)\]”]|[."'](?!\w)""")
_OPENS = re.compile(r"""(?:[(\[“]|\s")$""")


def join_sentences(sentences: Sequence[str]) -> str:
    """Join a paragraph's sentences. HotpotQA starts each with its space, and 2WikiMultiHopQA doesn't."""
    if isinstance(sentences, str):
        return sentences
    parts = [sentence for sentence in sentences if sentence]
    tight = [not (before[-1].isspace() or after[0].isspace()) for before, after in pairwise(parts)]
    brings_spaces = not all(tight)
    joined = parts[:1]
    for (before, after), touches in zip(pairwise(parts), tight, strict=True):
        joined.append(f" {after}" if touches and _lacks_a_space(before[-5:], after, brings_spaces) else after)
    return "".join(joined)


def _lacks_a_space(before: str, after: str, brings_spaces: bool) -> bool:
    """If other sentences start with a space, one without is usually a false cut, as in `.|ZIP`."""
    if brings_spaces:
        return bool(_ENDS_A_SENTENCE.search(before) and _STARTS_A_SENTENCE.match(after))
    return not _CLOSES.match(after) and not _OPENS.search(before)


LAYOUT = (
    "HotpotQA's official JSON or the hub's columns: _id or id, question, answer, supporting_facts, context"
)
# The hub calls dev "validation". The official test file has no answers.
SPLIT_OF_WORD = {"autoact": "autoact", "train": "train", "dev": "dev", "validation": "dev"}
REVISION = "1908d6afbbead072334abe2965f91bd2709910ab"
READING_VERSION = 2  # part of the cache's key: raise it when `_question` changes


class HotpotQA(PassageEnv):
    """Questions that join two Wikipedia paragraphs, scored by the official F1 and exact match."""

    metric = "f1"
    grade_names = ("success", "f1", "em")
    report_split = "dev"

    def download(self) -> Path:
        return hub_snapshot("hotpotqa/hotpot_qa", ["distractor/*"], REVISION) / "distractor"

    def read(self, path: Path) -> dict[str, list[Task]]:
        """The official train file is half a gigabyte, so it is parsed only once."""
        files = {
            split: preferred(found, lambda name: "fullwiki" not in name, "fullwiki lacks gold paragraphs")
            for split, found in files_by_split(path, SPLIT_OF_WORD).items()
        }
        digests = [(split, remembered_digest(file)) for split, found in files.items() for file in found]
        key = fingerprint([READING_VERSION, LAYOUT_VERSION, *digests])
        self.store, splits = cached("hotpotqa", key, lambda folder: _write(folder, files), _read)
        return splits

    def grade(self, answer: str) -> dict[str, float]:
        (gold,) = self.episode.task.answers
        em = exact_match(answer, gold)
        return {"success": em, "f1": hotpot_f1(answer, gold), "em": em}


def _write(folder: Path, files: dict[str, list[Path]]) -> None:
    passages: dict[str, Passage] = {}

    @cache  # a paragraph stands in many rows
    def key_of(title: str, text: str) -> str:
        passage = Passage(title, " ".join(text.split()))
        return passages.setdefault(passage.key, passage).key

    splits = {
        split: read_rows(found, lambda row: _question(row, key_of), LAYOUT) for split, found in files.items()
    }
    # Sorted, so that the order of the rows changes neither the fingerprint nor a tie.
    row_of = {key: row for row, key in enumerate(sorted(passages))}
    PassageStore.write(folder, map(passages.__getitem__, row_of))
    for questions in splits.values():
        for question in questions:
            question["passages"] = [row_of[key] for key in question["passages"]]
    (folder / "questions.json").write_text(json.dumps(splits))


def _read(folder: Path) -> tuple[PassageStore, dict[str, list[Task]]]:
    store, splits = PassageStore(folder), json.loads((folder / "questions.json").read_text())
    return store, {split: [_task(one, store) for one in questions] for split, questions in splits.items()}


def _question(row: dict[str, Any], key_of: Callable[[str, str], str]) -> dict[str, Any]:
    """A row with keys in the place of its paragraphs."""
    question, answer = text_field(row, "question"), text_field(row, "answer")
    context, facts = row.pop("context"), row["supporting_facts"]
    if isinstance(context, dict):
        context = zip(context["title"], context["sentences"], strict=True)
    own = [(str(title), join_sentences(text)) for title, text in context]
    titles = list(dict.fromkeys(map(str, facts["title"] if isinstance(facts, dict) else dict(facts))))
    return {
        "id": text_field(row, "_id" if "_id" in row else "id"),
        "question": question,
        "answer": answer,
        "titles": titles,
        "absent": [title for title in titles if title not in dict(own)],
        "tags": {name: str(row[name]) for name in ("level", "type") if row.get(name)},
        "passages": [key_of(*passage) for passage in own],
    }


def _task(question: dict[str, Any], store: PassageStore) -> Task:
    return Task(
        id=question["id"],
        question=question["question"],
        answers=(question["answer"],),
        needs=tuple(page_need(title, evidence=title) for title in question["titles"]),
        tags=question["tags"],
        extra={"passages": StoredRows(store, question["passages"]), "absent": question["absent"]},
    )
