import pytest

from reflectgym import InputError
from reflectgym.tools.documents import read_tools
from reflectgym.tools.sources import load_tools

MODULE = """
from __future__ import annotations
from dataclasses import dataclass
from functools import cache
from os.path import join
from reflectgym.tools.documents import tool_from_function

@dataclass
class Point:
    x: int

@cache
def double(number: int) -> int:
    return 2 * number

def shift(point: Point) -> Point:
    return Point(point.x + 1)

def _private(): ...

limited = tool_from_function(shift, call_limit=1)
"""


def test_a_file_gives_its_own_public_functions(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(MODULE)
    double, shift = load_tools(str(path))
    assert (double.function(number=2), shift.function(point={"x": 1})) == (4, {"x": 2})
    assert shift.spec.call_limit == 1
    assert read_tools(path) == [double.spec, shift.spec]
    assert [tool.spec for tool in load_tools(f"{path}:double")] == [double.spec]


def test_a_module_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "named_tools.py").write_text(MODULE + "__all__ = ['double']")
    monkeypatch.syspath_prepend(tmp_path)
    assert [spec.name for spec in read_tools("named_tools")] == ["double"]


def test_library_tools_are_found_by_name(tmp_path):
    (tmp_path / "a.csv").write_text("subject,relation,object\na,b,c")
    sources = ["calculator", "python", f"graph:{tmp_path}/a.csv", f"table:{tmp_path}/a.csv"]
    names = [load_tools(source)[0].spec.name for source in sources]
    assert names == ["calculator", "python", "graph_query", "table_to_text"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("calculater", "Did you mean calculator"),
        ("grap:facts/a.csv", "Did you mean graph"),
        ("sql", "sql:DATABASE"),
        ("calculator:x", "as calculator"),
        ("missing.py", "missing.py"),
        ("tools.json", "a .py file"),
        ("", "a .py file"),
    ],
)
def test_a_faulty_source_gets_advice(source, message):
    with pytest.raises(InputError, match=message):
        load_tools(source)
