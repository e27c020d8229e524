"""ScienceQA: multiple-choice school questions, with pictures to read and lectures to search."""

import ast
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.data.env import WHOLE_FILE, DataEnv, DataSettings, files_by_split, read_rows, text_field
from reflectgym.envs.data.passages import page_need
from reflectgym.episode import Need, Task, ToolSpec
from reflectgym.errors import InputError, ToolError, check_range
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import RECORD_SUFFIXES, read_bytes, read_records, suffix_of
from reflectgym.io.hub import download_files
from reflectgym.progress import note, warn
from reflectgym.rewards.grading.text import LETTERS, chosen_letter
from reflectgym.tools.corpus.reader import Corpus, Passage, Reader, other_way_to_page
from reflectgym.tools.images import MODEL, REVISION, describe_image
from reflectgym.tools.tool import Tool, ToolResult

BANDS = ("1-4", "5-8", "9-12")
AUTOACT_FOLDER = "autoact_360"
SPLIT_OF_WORD = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}
LAYOUT = (
    "ScienceQA's fields: question, choices, answer (an index), hint, image, grade, subject, skill, lecture"
)
_GITHUB = "https://raw.githubusercontent.com"
_AUTOACT = f"{_GITHUB}/zjunlp/AutoAct/5ff19264ffa4/Self_Plan/Group_Planning/benchmark_run/data/scienceqa"


@dataclass(frozen=True)
class Picture:
    """A question's picture: its published caption and OCR, or else the image itself."""

    caption: str | None = None  # the published one
    ocr: str = "[]"  # published as a Python list of (box, text, confidence)
    image: Path | bytes = b""

    def describe(self) -> str:
        """What the tool `image_to_text` returns."""
        if self.caption is None:
            return describe_image(self.image)
        try:
            words = [text for _, text, _ in ast.literal_eval(self.ocr)]
        except (ValueError, SyntaxError, TypeError) as error:
            raise InputError(f"The OCR {self.ocr[:60]!r} is no list of (box, text, confidence).") from error
        return f"{self.caption}\nText in the image: {' | '.join(words)}" if words else self.caption

    def identity(self) -> str:
        """A digest that tells pictures apart."""
        if self.caption is not None:
            return fingerprint([self.caption, self.ocr])
        return hashlib.sha256(
            read_bytes(self.image) if isinstance(self.image, Path) else self.image
        ).hexdigest()


def download_scienceqa() -> Path:
    """Fetch the problems, captions, OCR and AutoAct's test set, and return their folder."""
    names = [f"format_scienceqa_grade{band}.json" for band in BANDS]
    return download_files(
        {
            "problems.json": f"{_GITHUB}/lupantech/ScienceQA/2cbf8318e07b/data/scienceqa/problems.json",
            "captions.json": f"{_GITHUB}/lupantech/ScienceQA/2cbf8318e07b/data/captions.json",
            "ocrs.json": f"{_GITHUB}/lupantech/chameleon-llm/4ea0212c7570/data/scienceqa/ocrs.json",
            **{f"{AUTOACT_FOLDER}/{name}": f"{_AUTOACT}/{name}" for name in names},
        }
    )


def read_scienceqa(path: Path) -> dict[str, list[Task]]:
    """The tasks by split, from the official files or from rows."""
    if path.is_file():
        return _read_official(path) if path.name.startswith("problems.") else _read_rows({WHOLE_FILE: [path]})
    problems = _find(path, "problems")
    splits = _read_official(problems) if problems else _read_rows(files_by_split(path, SPLIT_OF_WORD))
    if problems:
        # `pid_splits` only repeats the split that each problem states.
        known = [_find(path, stem) for stem in ("problems", "captions", "ocrs", "pid_splits")]
        files = sorted(file for file in path.glob("[!.]*") if suffix_of(file) in RECORD_SUFFIXES)
        if others := [file.name for file in files if file not in known]:
            note(f"Not read: {', '.join(others)}, since {problems.name} holds every split.")
    autoact = sorted((path / AUTOACT_FOLDER).glob("format_scienceqa_*"))
    return splits | _read_rows({"autoact": autoact}) if autoact else splits


def _find(folder: Path, stem: str) -> Path | None:
    return next((file for end in (".json", ".json.gz") if (file := folder / (stem + end)).is_file()), None)


def _published(folder: Path, stem: str, key: str) -> dict[str, str]:
    # The official repository keeps captions.json one folder above the problems.
    file = _find(folder, stem) or _find(folder.parent, stem)
    return (
        read_rows([file], lambda row: dict(row[key]), f"an object with {key} by problem id")[0]
        if file
        else {}
    )


def _read_official(file: Path) -> dict[str, list[Task]]:
    captions, ocrs = _published(file.parent, "captions", "captions"), _published(file.parent, "ocrs", "texts")
    splits: dict[str, list[Task]] = {}
    records = read_records(file)
    if len(records) != 1:
        raise InputError(f"{file} must be one JSON object of problems by their ids. Rename a file of rows.")
    for pid, row in records[0].items():
        try:
            picture = None
            if row["image"]:
                image = file.parent / "images" / row["split"] / pid / row["image"]
                picture = Picture(captions.get(pid), ocrs.get(pid, "[]"), image)
                if pid not in captions and not image.is_file():
                    raise ValueError(f"it has no caption in captions.json, and no picture at {image}")
            splits.setdefault(SPLIT_OF_WORD[row["split"]], []).append(problem_task(pid, row, picture))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"Problem {pid} of {file} can't be read ({error}). Expected {LAYOUT}."
            ) from error
    return splits


def _read_rows(files: dict[str, list[Path]]) -> dict[str, list[Task]]:
    return {
        split: [replace(t, id=t.id or f"{split}-{n}") for n, t in enumerate(read_rows(paths, _row, LAYOUT))]
        for split, paths in files.items()
    }


def _row(row: dict[str, Any]) -> Task:
    if "Question" not in row:
        return problem_task("", row, Picture(image=bytes(row["image"]["bytes"])) if row["image"] else None)
    stem, _, hint = row["Question"].rpartition("\nOptions: ")[0].partition("\nContext: ")
    fields = {"question": stem, "hint": hint, "answer": list(LETTERS).index(row["Answer"])}
    picture = Picture(row["caption"], row["orc"]) if row["metadata"]["has_image"] else None
    return problem_task(text_field(row, "pid"), row | row["metadata"] | fields, picture)


def problem_task(pid: str, row: dict[str, Any], picture: Picture | None) -> Task:
    """Make a problem's task. The row's `solution` gives the answer away, so it is never read."""
    stem, hint = text_field(row, "question"), (row["hint"] or "").strip()
    choices: Sequence[str] = [choice.strip() for choice in row["choices"]]
    grade = int(str(row["grade"]).removeprefix("grade"))
    if row["answer"] not in range(len(choices)) or len(choices) > len(LETTERS) or not 1 <= grade <= 12:
        raise ValueError("its answer is not one of its choices, or its grade is not from 1 to 12")
    lines = [
        stem,
        *([f"Context: {hint}"] if hint else []),
        *(["It comes with a picture."] if picture else []),
    ]
    options = " ".join(f"({letter}) {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
    return Task(
        id=pid,
        question="\n".join([*lines, f"Options: {options}"]),
        answers=(LETTERS[row["answer"]],),
        tags={
            "grades": BANDS[(grade - 1) // 4],
            "subject": row["subject"],
            "picture": "yes" if picture else "no",
        },
        extra={
            # One text stands over many pictures, and a copy may list its choices in another order.
            "identity": "\n".join([stem, hint, *sorted(choices), picture.identity() if picture else ""]),
            "stem": stem,
            "choices": choices,
            "picture": picture,
            "skill": row["skill"],
            "lecture": " ".join((row.get("lecture") or "").split()),
        },
    )


IMAGE_TO_TEXT = ToolSpec("image_to_text", "Describe the question's picture, and read the text in it.")


@dataclass
class ScienceQASettings(DataSettings):
    """The settings of ScienceQA."""

    tool_timeout: float = 600.0
    """The seconds that one call may take. Reading a picture may first have to load a model."""
    hits: int = 2
    """The number of lectures that a search shows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("env.hits", self.hits, 1, self.result_chars // 50)


class ScienceQA(DataEnv):
    """Multiple-choice questions, with tools to read a picture and to search the train split's lectures."""

    Settings = ScienceQASettings
    settings: ScienceQASettings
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

    def question_extra(self, question: str) -> dict[str, Any]:
        return {"picture": None}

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
            **({"captioner": f"{MODEL}@{REVISION}"} if any(one.caption is None for one in pictures) else {}),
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
