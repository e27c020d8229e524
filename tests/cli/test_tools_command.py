import json

import pytest

from reflectgym import InputError
from reflectgym.cli.tools import run
from reflectgym.tools.documents import read_tools

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"name": "send_mail", "description": "Send [/bold] mail :smile: \x1b[2J", "call_limit": 1},
    {"name": "forecast", "description": "Rain or sun.", "parameters": CITY, "examples": [{"city": "Oslo"}]},
    {"name": "add", "description": "Sum numbers.", "returns": "The total."},
    {"name": "add", "description": "Put in the basket."},
]


@pytest.fixture
def document(tmp_path):
    (tmp_path / "a=b.json").write_text(json.dumps(TOOLS))
    return str(tmp_path / "a=b.json")


def test_the_table_shows_tool_text_as_text(document, capsys):
    run([document])
    out = capsys.readouterr().out
    assert "Send [/bold] mail :smile:" in out
    assert "city*" in out
    assert "\x1b" not in out


def test_jsonl_is_alone_on_stdout_and_reads_back(document, tmp_path, capsys):
    run([document, document, "format=jsonl"])
    out, err = capsys.readouterr()
    assert [json.loads(line)["name"] for line in out.splitlines()] == [
        "send_mail",
        "forecast",
        "add",
        "add_2",
    ]
    assert "add to add_2" in err
    (tmp_path / "again.jsonl").write_text(out)
    assert read_tools(tmp_path / "again.jsonl") == read_tools(document)


def test_a_query_ranks_the_tools(document, capsys):
    run([document, "query=will it rain in my city", "k=1", "format=jsonl"])
    best = json.loads(capsys.readouterr().out)
    assert best["name"] == "forecast"
    assert best["score"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["qeury=rain"], "Did you mean query"),
        (["retriever.modle=a/b"], "Did you mean retriever.model"),
        (["format=json"], "Did you mean jsonl"),
        (["--format", "jsonl"], "Did you mean format"),
        (["k=3"], "needs a query"),
        (["query=rain", "k=few"], "k=few"),
        (["query=rain", "k=0"], "at least 1"),
        (["query=rain", "retriever=dens"], "Did you mean dense"),
        (["query=rain", "retriever.model=mine"], "retriever=dense"),
    ],
)
def test_a_faulty_setting_gets_advice(document, settings, message):
    with pytest.raises(InputError, match=message):
        run([document, *settings])


def test_a_source_is_needed():
    with pytest.raises(InputError, match="Name a file"):
        run([])
