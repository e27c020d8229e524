"""One question, from a row of FlashRAG's, NQ-open's or verl's."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import unescape
from typing import Any

from reflectgym.envs.data.env import text_field

LAYOUT = (
    "FlashRAG's question and golden_answers, NQ-open's question and answer, "
    "or verl's prompt and reward_model.ground_truth"
)
ANSWER_FIELDS = ("golden_answers", "answers", "answer")

_MARKER = re.compile(r"<\|\w*(?:split|sep)\w*\|>")
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
# A list that was saved as text, by JSON, Python or NumPy. NumPy writes no commas.
_WRITTEN_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)*\]")
_TEMPLATE_TAG = re.compile(r"</?(?:answer|search|think|tool_call)>")
_INSTRUCTION = re.compile(r"\banswer\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Row:
    """What a row says. A field that it lacks is None."""

    id: str | None
    source: str | None
    split: str | None
    question: str
    answers: tuple[str, ...]
    titles: tuple[str, ...]
    """Of its supporting pages. It is empty where the set has no such labels."""


def read_row(row: Mapping[str, Any]) -> Row:
    """Read a row of any of the layouts. A KeyError or a ValueError says what is wrong with it."""
    # A table of several sets has every set's columns, which are empty in the rows of the others.
    row, extra = _filled(row), _filled(_nested(row.get("extra_info")))
    if row.get("choices"):
        raise ValueError("it is a multiple-choice question, which env=custom can ask")
    return Row(
        id=text_field(row, "id") if "id" in row else None,
        source=text_field(row, "data_source") if "data_source" in row else None,
        split=row.get("split", extra.get("split")),
        question=_question(row, extra),
        answers=tuple(dict.fromkeys(_answers(row, extra))),
        titles=tuple(dict.fromkeys(unescape(str(title)) for title in _supporting_titles(row))),
    )


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _nested(value: Any) -> Mapping[str, Any]:
    """Some tools save a nested column as JSON text."""
    return (json.loads(value) if value and isinstance(value, str) else value) or {}


def _question(row: Mapping[str, Any], extra: Mapping[str, Any]) -> str:
    if "question" in row or ("question" not in extra and "prompt" not in row):
        return text_field(row, "question")
    if "question" in extra:
        return text_field(extra, "question")
    prompt = row["prompt"]
    if isinstance(prompt, str) and prompt.startswith("[{"):
        prompt = json.loads(prompt)
    if not isinstance(prompt, str):
        prompt = next((turn["content"] for turn in reversed(prompt) if turn["role"] == "user"), "")
    # Another trainer's instructions stand before the question, and would contradict ours.
    before, label, after = prompt.rpartition("Question:")
    if label and (not before.strip() or _INSTRUCTION.search(before)):
        prompt = after
    if _TEMPLATE_TAG.search(prompt):
        raise ValueError(
            "its prompt's question can't be told from the instructions, so add a question column"
        )
    return text_field({"prompt": prompt}, "prompt")


def _answers(row: Mapping[str, Any], extra: Mapping[str, Any]) -> Iterator[str]:
    if "reward_model" in row:
        yield from _aliases(_nested(row["reward_model"])["ground_truth"])
        # A lone text there may be a worked solution.
        listed = extra.get("answer")
        if isinstance(listed, list) or (isinstance(listed, str) and _is_several(listed)):
            yield from _aliases(listed)
        return
    yield from _aliases(row[next((name for name in ANSWER_FIELDS if name in row), ANSWER_FIELDS[0])])
    yield from _aliases(row.get("answer_aliases", row.get("aliases")))


def _is_several(text: str) -> bool:
    return bool(_MARKER.search(text) or _WRITTEN_LIST.fullmatch(text.strip()))


def _aliases(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith('{"target"'):
        value = json.loads(value)
    if isinstance(value, Mapping):
        # The second is how the hub's own TriviaQA holds them.
        for name in ("value", "aliases") if "aliases" in value else ("target",):
            yield from _aliases(value[name])
        return
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value.strip()):
        value = list(map(_unquoted, re.findall(_QUOTED, value)))
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list):
            yield from _aliases(item)
        elif isinstance(item, bool) or not isinstance(item, str | int | None):
            raise ValueError(f"the answer {item!r:.40} is not text, so put it in quotes")
        elif item is not None:
            yield from filter(None, map(str.strip, _MARKER.split(str(item))))


def _unquoted(text: str) -> str:
    try:
        return json.loads(text) if text.startswith('"') else ast.literal_eval(text)
    except SyntaxError as error:
        raise ValueError(f"the answer {text:.40} is badly quoted") from error


def _supporting_titles(row: Mapping[str, Any]) -> list[Any]:
    metadata = _nested(row.get("metadata"))
    if facts := metadata.get("supporting_facts") or row.get("supporting_facts"):
        return (facts["title"] or []) if isinstance(facts, Mapping) else [title for title, _ in facts]
    pages = [hop.get("support_paragraph") for hop in metadata.get("question_decomposition") or ()]
    return [page["title"] for page in pages] if all(pages) else []
