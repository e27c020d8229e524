"""MuSiQue: questions of two to four hops, composed so that no hop can be skipped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reflectgym.envs.data.env import files_by_split, read_rows, text_field
from reflectgym.envs.data.passages import PassageEnv, PassageSettings, page_need
from reflectgym.envs.data.splits import preferred
from reflectgym.episode import Task
from reflectgym.io.hub import hub_snapshot
from reflectgym.rewards.metrics import exact_match, token_f1
from reflectgym.tools.corpus.reader import Passage

REVISION = "22873a405dd809893b22ada0b499299fb612d2df"
LAYOUT = "MuSiQue-Ans JSON Lines: id, question, answer, answer_aliases, paragraphs, question_decomposition"
# The official test file has no answers.
SPLIT_OF_WORD = {"train": "train", "dev": "dev", "validation": "dev"}


@dataclass
class MuSiQueSettings(PassageSettings):
    """The settings of MuSiQue."""

    max_steps: int = 8
    """The most steps in an episode."""


class MuSiQue(PassageEnv):
    """Questions of two to four hops, scored by the official F1 and exact match."""

    Settings = MuSiQueSettings
    metric = "f1"
    grade_names = ("success", "f1", "em")
    report_split = "dev"

    def download(self) -> Path:
        # The authors publish through Google Drive, which has no stable address for a program.
        return hub_snapshot(
            "bdsaglam/musique", ["musique_ans_v1.0_train.jsonl", "musique_ans_v1.0_dev.jsonl"], REVISION
        )

    def read(self, path: Path) -> dict[str, list[Task]]:
        splits = {}
        for split, files in files_by_split(path, SPLIT_OF_WORD).items():
            # The official download has MuSiQue-Full and single-hop questions beside MuSiQue-Ans.
            files = preferred(files, lambda name: "_ans_" in name, "the folder holds MuSiQue-Ans")
            splits[split] = read_rows(files, _task, LAYOUT)
        return splits

    def grade(self, answer: str) -> dict[str, float]:
        golds = self.episode.task.answers
        em = max(exact_match(answer, gold) for gold in golds)
        # Officially, two answers that both normalise to nothing have an F1 of 1.
        return {"success": em, "f1": max(em, *(token_f1(answer, gold) for gold in golds)), "em": em}


def _task(row: dict[str, Any]) -> Task:
    if not row.get("answerable", True):
        raise ValueError("it is an unanswerable question of MuSiQue-Full")
    passages = {
        p["idx"]: Passage(p["title"], " ".join(p["paragraph_text"].split())) for p in row["paragraphs"]
    }
    hops = [passages[hop["paragraph_support_idx"]] for hop in row["question_decomposition"]]
    return Task(
        id=text_field(row, "id"),
        question=text_field(row, "question"),
        answers=tuple(dict.fromkeys([text_field(row, "answer"), *(row.get("answer_aliases") or ())])),
        # Many paragraphs share a title, so the evidence is the paragraph itself.
        needs=tuple(page_need(passage.title, passage.key) for passage in dict.fromkeys(hops)),
        tags={"hops": str(len(hops))},
        extra={"passages": list(passages.values())},
    )
