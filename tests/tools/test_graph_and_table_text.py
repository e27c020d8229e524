import pytest

from reflectgym import InputError, ToolError
from reflectgym.tools.library.graph import graph_tool
from reflectgym.tools.library.table import table_tool


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Object,Subject,Predicate\nLondon,Ada,born_in\nLondon,Alan,born_in\nLondon,Ada,born_in"),
        ("a.tsv", "Births\nhead\trelation\ttail\nAda\tborn_in\tLondon\nAlan\tborn_in\tLondon"),
        (
            "a.jsonl",
            '{"subject": "Ada", "relation": "born_in", "object": "London"}\n'
            '{"Subject": "Alan", "relation": "born_in", "object": "London"}',
        ),
    ],
)
def test_a_pattern_finds_its_facts(tmp_path, name, text):
    query = graph_tool(written(tmp_path, name, text)).function
    assert query(subject="ada", relation="born in") == "Ada | born_in | London"
    assert query(object="London") == "Ada | born_in | London\nAlan | born_in | London"
    assert query(subject="London") == "No facts match."
    with pytest.raises(ToolError):
        query()


@pytest.mark.parametrize(
    ("text", "message"),
    [("Ada,born_in,London", "column names"), ("head,relation,tail\nAda,,London", "empty part")],
)
def test_faulty_triples_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        graph_tool(written(tmp_path, "a.csv", text))


def test_long_results_come_in_pages(tmp_path):
    path = written(
        tmp_path, "a.csv", "head,relation,tail\n" + "".join(f"{n:03},is,odd\n" for n in range(1, 52))
    )
    query, table = graph_tool(path).function, table_tool(path).function
    assert query(relation="is").endswith("Use start=51 for more.)")
    assert query(relation="is", start=51) == "051 | is | odd"
    assert table().endswith("(31 more. Use start=21 for them.)")
    assert table(start=51) == "Row 51: head is 051; relation is is; tail is odd."


def test_rows_are_found_by_their_text(tmp_path):
    tool = table_tool(written(tmp_path, "a.csv", "Agent;Code\nBond;007\nRene\u0301;\n"))
    assert "Columns: Agent, Code" in tool.spec.description
    assert tool.function(contains="bond") == "Row 1: Agent is Bond; Code is 007."
    assert tool.function(contains="ren\u00e9").startswith("Row 2")
    assert tool.function(contains="Smiley") == "No rows match."
    with pytest.raises(ToolError, match="from 1 to 2"):
        tool.function(start=0)
