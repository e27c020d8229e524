"""Tasks, corpora, tables and graphs, in the formats that people save."""

import gzip
import json
import subprocess
import sys
from datetime import datetime

import openpyxl
import pytest
from matplotlib.figure import Figure

from reflectgym import InputError
from reflectgym.io.files import read_records
from reflectgym.io.tables import read_table
from reflectgym.tools.library.graph import graph_tool
from reflectgym.tools.library.table import table_tool
from tests.envs.suite_data import write_csv, write_json
from tests.envs.test_custom import ROWS, custom, written

HEADER = ["Question", "Answer"]


def workbook(path, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for line, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(line, column, value).number_format = number_format
    book.save(path)
    return path


def test_a_workbooks_cells_are_read_as_they_are_shown_but_never_rounded(tmp_path):
    cells = {
        "12": 12,
        "0.3": 0.1 + 0.2,
        "007": (7, "000"),
        "1.10": (1.1, "0.00"),
        "2.718": (2.718, "0.0"),
        "50%": (0.5, "0%"),
        "1200.50": (1200.5, "[$€-407] #,##0.00"),
        "2024-01-31": (datetime(2024, 1, 31), "dd/mm/yyyy"),
        "NA": "NA",
    }
    rows = [["Our tasks"], [], HEADER, *([f"Question {n}?", cell] for n, cell in enumerate(cells.values()))]
    write_json(tmp_path / "train.json", [{"question": f"Other {n}?", "answer": n} for n in range(9)])
    workbook(tmp_path / "test.xlsx", notes=[["Checked in May"]], tasks=rows)
    env = custom(tmp_path)
    assert [task.answers[0] for task in env.with_split(env.report_split).tasks] == list(cells)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"easy": [HEADER, ["Why?", "x"]], "hard": [HEADER, ["How?", "y"]]}, "sheets easy, hard"),
        ({"sums": [HEADER, ["Why?", "=1+1"]]}, "B2 .* formula with no saved value"),
    ],
)
def test_a_workbook_that_would_lose_something_is_refused(tmp_path, sheets, message):
    with pytest.raises(InputError, match=message):
        custom(workbook(tmp_path / "t.xlsx", **sheets))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", "question\tanswer\r\nOù?\tŁódź\r\n"),
        ("t.json", '{"version": 2, "data": [{"question": "Où?", "answer": "Łódź"}]}'),
    ],
)
def test_a_byte_order_mark_gives_the_encoding(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(f"\ufeff{text}".encode(encoding))
    assert [(task.question, task.answers) for task in custom(tmp_path / name).tasks] == [("Où?", ("Łódź",))]


def test_a_legacy_code_page_is_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes("question,answer\nOù?,x\n".encode("cp1252"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        custom(tmp_path / "t.csv")


def test_a_lone_task_is_not_taken_for_a_wrapper(tmp_path):
    row = {"question": "Why?", "answer": "x", "examples": ROWS}
    assert [task.question for task in custom(write_json(tmp_path / "t.json", row)).tasks] == ["Why?"]


@pytest.mark.parametrize("chunk", range(1, 24))
def test_json_is_the_same_wherever_a_read_ends(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr("reflectgym.io.files.CHUNK_CHARS", chunk)
    rows = [{"a": [-1.5e-7, True, None, -float("inf")], "b": 'é😀"\\' * n} for n in range(5)]
    text = json.dumps(rows, indent=1)
    assert read_records(written(tmp_path, text, "t.json")) == rows
    with pytest.raises(InputError, match=f"line {text.count(chr(10)) + 2}: Remove the comment"):
        read_records(written(tmp_path, text + "\n// The end", "t.json"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
@pytest.mark.parametrize(
    ("name", "start", "reader"),
    [
        ("t.jsonl.gz", '{"question": "', "io.files:read_records"),
        ("t.csv.gz", "question,answer\n", "io.tables:read_table"),
        ("t.txt.gz", "", "io.files:read_text"),
    ],
)
def test_a_gzipped_row_larger_than_the_memory_gets_the_limits_message(tmp_path, name, start, reader):
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + gzip.compress(b"x" * 2**22) * 512)
    program = (
        f"import pathlib, pkgutil, resource; read = pkgutil.resolve_name('reflectgym.{reader}');"
        f"resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)); read(pathlib.Path({name!r}))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "which is the limit" in done.stderr.splitlines()[-1]


def test_a_corpus_folders_files_are_read_or_named(tmp_path, capsys):
    folder = tmp_path / "notes"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    written(folder / ".ipynb_checkpoints", "Tin melts at 100.", "tin-checkpoint.md")
    written(folder, "Tin melts at 232.", "tin.rst")
    page = (
        "<style>p {}</style><script>x()</script><p>An <b>oak</b>\n\nis&nbsp;tall.</p><ul><li>A<br>corn</ul>"
    )
    written(folder, page, "oak.html")
    written(folder, "", "slides.pptx")
    for name, text in (("elm.pdf", "An elm has leaves."), ("scan.pdf", "")):
        figure = Figure()
        figure.text(0.1, 0.5, text)
        figure.savefig(folder / name)
    env = custom(write_json(tmp_path / "t.json", ROWS), corpus=folder)
    assert {(passage.title, passage.text) for passage in env.corpus.ordered} == {
        ("tin", "Tin melts at 232."),
        ("oak", "An oak is tall."),
        ("oak", "A corn"),
        ("elm", "An elm has leaves."),
    }
    assert "not in the corpus: scan.pdf, slides.pptx." in capsys.readouterr().err


def test_what_a_table_loses_is_named(tmp_path, capsys):
    pages = write_csv(tmp_path / "pages.csv", "text author", [("Tin is soft.", "Ada")])
    custom(write_json(tmp_path / "t.json", ROWS), corpus=pages)
    graph_tool(
        write_csv(tmp_path / "g.csv", "head relation tail until", [("Bonn", "capital of", "BRD", 1990)])
    )
    read_table(written(tmp_path, "Answers are in cents\nquestion,answer\nWhy?,5\n"), ["question"])
    said = capsys.readouterr().err
    assert [lost for lost in ("not read: author", "not read: until", "lines above") if lost not in said] == []


def test_a_table_and_a_graph_are_read_from_json_as_written(tmp_path):
    stock = written(tmp_path, '[{"part": "nut", "price": 1.10},\n{"part": "bolt", "note": "long"}]', "s.json")
    assert "It has 2 rows. Columns: part, price, note." in table_tool(stock).spec.description
    with pytest.raises(InputError, match="several values"):
        graph_tool(write_json(tmp_path / "g.json", [{"head": "a", "relation": "has", "tail": ["b", "c"]}]))
