import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reflectgym import InputError, ServiceError, ToolError
from reflectgym.tools.library.sql import sql_tool

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "shop #1?.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "CREATE TABLE item(id TEXT, price REAL); INSERT INTO item VALUES ('007', NULL)"
        )
    return path


def test_queries_run_from_any_thread(database):
    tool = sql_tool(database)
    assert "item(id TEXT, price REAL)" in tool.spec.description
    with ThreadPoolExecutor(4) as threads:
        results = set(threads.map(lambda _: tool.function(query="SELECT * FROM item;"), range(8)))
    assert results == {'["id", "price"]\n["007", null]'}
    assert tool.function(query="SELECT * FROM item WHERE price > 1") == "No rows."
    assert tool.function(query="SELECT printf('%.2f', 1.5)").endswith('["1.50"]')
    assert "first 50 rows" in tool.function(query=ENDLESS + "SELECT i FROM n")


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM item",
        "SELECT 1; DROP TABLE item",
        "CREATE TEMP TABLE copy AS SELECT * FROM item",
        "PRAGMA query_only = OFF",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/other.db'",
        "SELECT load_extension('{folder}/other')",
        "SELECT printf('%.*c', 2000000000, 'x')",
        "SELECT zeroblob(900000000)",
        ENDLESS + "SELECT count(*) FROM n",
        "SELECT colour FROM item",
        "",
    ],
)
def test_anything_but_a_bounded_read_is_a_tool_error(database, query):
    before = database.read_bytes()
    with pytest.raises(ToolError):
        sql_tool(database, seconds=0.1).function(query=query.format(folder=database.parent))
    assert list(database.parent.iterdir()) == [database]
    assert database.read_bytes() == before


def test_a_missing_database_is_not_the_policys_fault(database):
    tool = sql_tool(database)
    database.unlink()
    with pytest.raises(ServiceError):
        tool.function(query="SELECT 1")
    with pytest.raises(InputError, match="SQLite file"):
        sql_tool(database)
