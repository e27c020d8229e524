"""Whatever a file holds, a reader gives its content or an InputError."""

import csv
import json
import pickle
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.evaluation.retrieval.layouts import load_retrieval_data
from reflectgym.experiment.sweeps.files import read_sweep
from reflectgym.inference.adapters import check_adapter
from reflectgym.io.files import MAX_DEPTH, MAX_DOCUMENT_CHARS, MAX_ROW_CHARS, read_records
from reflectgym.io.tables import read_table
from reflectgym.policies.agents.brief import read_brief
from reflectgym.tools.corpus.wikipedia import open_dump
from reflectgym.tools.documents import read_tools
from tests.helpers import hotpot_rows

seeded = settings(
    derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
STEP = {"thought": "Count.", "tool": "count", "arguments": {"item": "hinge"}, "result": "12"}
OPERATION = {
    "operationId": "city",
    "parameters": [{"name": "id", "in": "path", "schema": {"type": "string"}}],
}


def retrieval(path):
    for name in ("queries.jsonl", "corpus.jsonl"):
        if name != path.name:
            path.with_name(name).write_text('{"_id": "a", "text": "Rain?"}')
    (path.parent / "qrels").mkdir(exist_ok=True)
    (path.parent / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\na\ta\t1\n")
    return load_retrieval_data(path.parent)


def tasks_of(env, **more):
    return lambda path: make_env(env, data=str(path), split=None, **more).tasks


# A file's name, a sound content, and its reader.
READERS = {
    "hotpotqa": ("dev.json", hotpot_rows()[:1], tasks_of("hotpotqa", corpus="own")),
    "gsm8k": ("test.json", [{"question": "1+1?", "answer": "<<1+1=2>>2\n#### 2"}], tasks_of("gsm8k")),
    "custom": (
        "test.json",
        [
            {
                "id": 1,
                "question": "2+2?",
                "answer": "4",
                "calls": [{"name": "calculator", "arguments": {"expression": "2+2"}}],
            }
        ],
        tasks_of("custom", tools=["calculator"]),
    ),
    "tools": ("tools.json", [{"name": "weather", "description": "Rain?", "parameters": SCHEMA}], read_tools),
    "openapi": ("api.yaml", {"openapi": "3.0.0", "paths": {"/city/{id}": {"get": OPERATION}}}, read_tools),
    "dump": ("wiki.jsonl", {"id": "0", "contents": '"Oslo"\nA city.'}, open_dump),
    "corpus": ("corpus.jsonl", {"_id": "a", "title": "Weather", "text": "Rain"}, retrieval),
    "queries": ("queries.jsonl", {"_id": "a", "text": "Rain?"}, retrieval),
    "brief": (
        "brief.yaml",
        {
            "name": "Stock",
            "description": "Count.",
            "examples": [{"question": "?", "answer": "1", "steps": [STEP]}],
        },
        read_brief,
    ),
    "sweep": (
        "sweep.yaml",
        {
            "program": "train.py",
            "method": "random",
            "run_cap": 2,
            "parameters": {"seed": {"values": [0]}, "algo.beta": {"min": 0.1, "max": 1}},
        },
        read_sweep,
    ),
}


def spoilt(value, draw):
    """With one part of it dropped, or replaced by anything."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 4)) == 4:
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 5)) == 5:
        del copy[key]
    else:
        copy[key] = spoilt(value[key], draw)
    return copy


@pytest.mark.parametrize("kind", READERS)
@seeded
@given(data=st.data())
def test_a_spoilt_file_is_read_or_refused(tmp_path_factory, kind, data):
    name, sound, read = READERS[kind]
    path = tmp_path_factory.mktemp(kind) / name
    path.write_text(json.dumps(sound))
    assert read(path)
    text = json.dumps(spoilt(sound, data.draw)).encode()
    path.write_bytes(data.draw(st.sampled_from([text, text, text, text[: len(text) // 2], b"\xff" + text])))
    with suppress(InputError):
        read(path)


@seeded
@given(rows=st.lists(st.dictionaries(st.text(), VALUES), min_size=1), lines=st.booleans())
def test_records_come_back_as_they_were_written(tmp_path, rows, lines):
    texts = [json.dumps(row, ensure_ascii=False) for row in (rows if lines else [rows])]
    (tmp_path / "rows.json").write_text("\n".join(texts), encoding="utf-8")
    assert read_records(tmp_path / "rows.json") == rows


@seeded
@given(
    rows=st.lists(st.tuples(st.text().map("q{}".format), st.text()), min_size=1),
    separator=st.sampled_from(",;\t"),
)
def test_a_table_comes_back_as_it_was_written(tmp_path, rows, separator):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("question", "answer"), *rows])
    assert [tuple(row.values()) for row in read_table(tmp_path / "rows.csv", ["question", "answer"])] == rows


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 1_000_000])
def test_deep_nesting_is_refused(tmp_path, depth):
    (tmp_path / "rows.json").write_text('{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(InputError, match="nests"):
        read_records(tmp_path / "rows.json")
    (tmp_path / "rows.json").write_text('{"a":' * MAX_DEPTH + "1" + "}" * MAX_DEPTH)
    assert len(read_records(tmp_path / "rows.json")) == 1


@pytest.mark.parametrize(
    ("name", "form", "limit", "read"),
    [
        ("rows.json", '{"question": "X"}', MAX_ROW_CHARS, read_records),
        ("rows.csv", "question,answer\nX,1", MAX_ROW_CHARS, read_table),
        ("tools.json", '{"name": "a", "description": "X", "parameters": {}}', MAX_DOCUMENT_CHARS, read_tools),
    ],
)
def test_a_row_or_a_tool_past_the_limit_is_refused(tmp_path, name, form, limit, read):
    (tmp_path / name).write_text(form.replace("X", "x" * limit))
    with pytest.raises(InputError, match=f"over {limit:,} characters"):
        read(tmp_path / name)


def test_a_pickled_adapter_is_not_opened(tmp_path):
    (tmp_path / "adapter_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="holds no adapter"):
        check_adapter(tmp_path)
