import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from reflectgym import ToolError
from reflectgym.tools.library.sandbox import python_tool


@pytest.fixture(scope="module")
def python():
    return python_tool(seconds=0.3).function


def test_it_returns_what_is_printed_and_the_last_value(python):
    assert python(code="import math, re, json, datetime\nprint('root')\n[math.sqrt(16)]") == "root\n[4.0]"
    assert (
        python(code="from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n[P(1)]")
        == "[P(x=1)]"
    )
    assert python(code="print(1); x = 2") == python(code="print(1)") == "1"
    assert "Cut at" in python(code="'a' * 50_000")


def test_calls_share_nothing_and_repeat(python):
    python(code="kept = 1")
    with pytest.raises(ToolError, match="NameError"):
        python(code="kept")
    assert len({python(code="import random\nrandom.random()") for _ in range(2)}) == 1


@pytest.mark.parametrize(
    "code",
    [
        "9**9**9",
        "while True: pass",
        "while True:\n    try:\n        while True: pass\n    except BaseException: pass",
        "'a' * 10**11",
        "while True: print('a' * 1000)",
        "def f(): return f()\nf()",
        "a = [1]\nfor _ in range(80): a = [a, a]\na",
        "def",
        "1" * 30_000,
    ],
    ids=range(9),
)
def test_runaway_and_faulty_code_is_a_tool_error(python, code):
    with pytest.raises(ToolError):
        python(code=code)


def test_files_are_out_of_reach(python, tmp_path):
    path = tmp_path / "note.txt"
    path.write_text("private")
    for code in (
        f"open({str(path)!r}).read()",
        f"import pathlib\npathlib.Path({str(path)!r}).write_text('x')",
    ):
        with pytest.raises(ToolError):
            python(code=code)
    assert path.read_text() == "private"


def test_sockets_are_out_of_reach(python):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(ToolError):
            python(code=f"import socket\nsocket.create_connection({listener.getsockname()})")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_threads_get_their_own_results(python):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: python(code=f"print({n})"), range(8))) == list("01234567")
