"""HotpotQA: questions that join two Wikipedia paragraphs."""

from pathlib import Path
from typing import Any

from reflectgym.envs.data import files_by_split, read_rows, text_field
from reflectgym.envs.passages import PassageEnv, page_need
from reflectgym.episode import Task
from reflectgym.hub import hub_snapshot
from reflectgym.rewards.metrics import exact_match, hotpot_f1
from reflectgym.tools.corpus import Passage

LAYOUT = (
    "HotpotQA's official JSON or the hub's columns: _id or id, question, answer, supporting_facts, context"
)
# The hub calls dev "validation". The official test file has no answers.
SPLIT_OF_WORD = {"autoact": "autoact", "train": "train", "dev": "dev", "validation": "dev"}


class HotpotQA(PassageEnv):
    metric = "f1"
    grade_names = ("success", "f1", "em")
    report_split = "dev"

    def download(self) -> Path:
        return hub_snapshot("hotpotqa/hotpot_qa", ["distractor/*"]) / "distractor"

    def read(self, path: Path) -> dict[str, list[Task]]:
        splits = {}
        for split, files in files_by_split(path, SPLIT_OF_WORD).items():
            # The official download has dev twice, and only the distractor file holds every gold paragraph.
            files = [file for file in files if "fullwiki" not in file.name.lower()] or files
            splits[split] = read_rows(files, _task, LAYOUT)
        return splits

    def grade(self, answer: str) -> dict[str, float]:
        (gold,) = self.episode.task.answers
        em = exact_match(answer, gold)
        return {"success": em, "f1": hotpot_f1(answer, gold), "em": em}


def _task(row: dict[str, Any]) -> Task:
    question, answer = text_field(row, "question"), text_field(row, "answer")
    context, facts = row["context"], row["supporting_facts"]
    if isinstance(context, dict):
        context = zip(context["title"], context["sentences"], strict=True)
    titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
    return Task(
        id=text_field(row, "_id" if "_id" in row else "id"),
        question=question,
        answers=(answer,),
        needs=tuple(page_need(title, evidence=title) for title in dict.fromkeys(titles)),
        tags={name: str(row[name]) for name in ("level", "type") if row.get(name)},
        extra={"passages": [Passage(title, " ".join("".join(text).split())) for title, text in context]},
    )
