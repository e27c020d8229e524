"""ScienceQA: multiple-choice school questions, with pictures to read and lectures to search."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.cache import fingerprint
from reflectgym.envs.data import DataEnv, DataSettings
from reflectgym.envs.passages import page_need
from reflectgym.envs.scienceqa_data import Picture, download_scienceqa, problem_task, read_scienceqa
from reflectgym.episode import Need, Task, ToolSpec
from reflectgym.errors import ToolError, check_range
from reflectgym.progress import warn
from reflectgym.rewards.choices import LETTERS, chosen_letter
from reflectgym.tools.corpus import Corpus, Passage, Reader, other_way_to_page
from reflectgym.tools.tool import Tool, ToolResult

IMAGE_TO_TEXT = ToolSpec("image_to_text", "Describe the question's picture, and read the text in it.")


@dataclass
class ScienceQASettings(DataSettings):
    tool_timeout: float = 600.0  # reading a picture may first have to load a model
    hits: int = 2  # lectures that a search shows

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("env.hits", self.hits, 1, self.result_chars // 50)


class ScienceQA(DataEnv):
    Settings = ScienceQASettings
    answer_form = "Answer with the letter of one option."

    def download(self) -> Path:
        return download_scienceqa()

    def read(self, path: Path) -> dict[str, list[Task]]:
        return read_scienceqa(path)

    def prepare(self) -> None:
        super().prepare()
        # A lecture has no title of its own, so it takes the first of the skills that it teaches.
        taught = sorted({(t.extra["skill"], t.extra["lecture"]) for t in self.splits.get("train", ())})
        lectures = {text: Passage(skill, text) for skill, text in reversed(taught) if text}
        self.corpus = Corpus(lectures.values(), self.retriever) if lectures else None
        if self.corpus is None:
            warn(f"{self.data_path} has no train lectures, so the only tool is image_to_text.")
        self.splits = {
            split: [_with_needs(t, lectures) for t in tasks] for split, tasks in self.splits.items()
        }

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        """The question ends in its options. A line `Caption: …` stands for a picture."""
        text, _, options = question.rpartition("Options:")
        stem, _, caption = map(str.strip, text.partition("Caption:"))
        _, *marked = re.split(r"\(([A-J])\)", options)
        letters, choices = "".join(marked[::2]), [choice.strip() for choice in marked[1::2]]
        if (
            not stem
            or len(set(choices)) < max(2, len(choices))
            or "" in choices
            or not LETTERS.startswith(letters)
        ):
            raise ValueError("it doesn't end in Options: (A) one (B) another")
        if (letter := chosen_letter(answer, choices)) is None:
            raise ValueError("its answer is not one of its options")
        row = {"question": stem, "choices": choices, "answer": LETTERS.index(letter), "hint": ""}
        unknown = {"grade": 1, "subject": "", "skill": ""}
        return replace(problem_task(task_id, row | unknown, Picture(caption) if caption else None), tags={})

    def answer_words(self, task: Task) -> str:
        return task.extra["choices"][LETTERS.index(task.answers[0])]

    def describe_data(self) -> dict[str, Any]:
        pictures = [task.extra["picture"] for task in self.tasks if task.extra["picture"]]
        return {
            **super().describe_data(),
            "corpus": self.corpus and "train lectures",
            "corpus_fingerprint": self.corpus and self.corpus.fingerprint,
            "corpus_retriever": self.corpus and self.corpus.retriever.describe(),
            "pictures": sorted({"read" if picture.caption is None else "published" for picture in pictures}),
            "pictures_fingerprint": fingerprint(task.extra["identity"] for task in self.tasks),
        }

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        def image_to_text() -> str:
            if task.extra["picture"] is None:
                raise ToolError("This question has no picture.")
            return task.extra["picture"].describe()

        tools = [Tool(IMAGE_TO_TEXT, image_to_text)]
        if self.corpus is None:
            return tools
        return [
            *Reader(self.corpus, task.question, self.settings.hits, self.settings.result_chars).tools(),
            *tools,
        ]

    def grade(self, answer: str) -> dict[str, float]:
        task = self.episode.task
        return {"success": chosen_letter(answer, task.extra["choices"]) == task.answers[0]}

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Reading on in the question's lecture, or any reading where no lecture is known to be the one."""
        lectures = [need.evidence for need in self.episode.task.needs or () if need.evidence]
        reads_on = call.name == "lookup" and any(key in result.evidence for key in lectures)
        return call.name != IMAGE_TO_TEXT.name and (reads_on or not lectures)

    def alternatives(self, call: Call) -> list[Call]:
        return other_way_to_page(call)

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        need, extra = open_needs[0], self.episode.task.extra
        if self.corpus is None or need.evidence is None:
            return need.call
        first_line = extra["stem"].partition("\n")[0]
        for query in (first_line, " ".join([first_line, *extra["choices"]])):
            if any(passage.key == need.evidence for passage in self.corpus.search(query, self.settings.hits)):
                return Call("search", {"query": query})
        return None

    def thought(self, call: Call) -> str:
        return "I need the picture." if call.name == IMAGE_TO_TEXT.name else "I will look for a lecture."


def _with_needs(task: Task, lectures: dict[str, Passage]) -> Task:
    needs = [Need(Call(IMAGE_TO_TEXT.name))] if task.extra["picture"] else []
    if lecture := lectures.get(task.extra["lecture"]):
        needs.append(page_need(lecture.title, lecture.key))
    return replace(task, needs=tuple(needs) or None)
