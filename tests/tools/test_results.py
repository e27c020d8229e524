import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from reflectgym import Status, ToolSpec
from reflectgym.tools.calls import run_tool
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool


class Berth:
    def __init__(self):
        self.depth, self.tides, self._note = 4.5, np.arange(2), "private"


class Named:
    def __str__(self):
        return "Berth 4"


@pytest.fixture(params=["function", "tool"])
def run(request):
    def run(value):
        def read():
            return value

        tool = tool_from_function(read) if request.param == "function" else Tool(ToolSpec("read"), read)
        return run_tool(tool, {}, 20)

    return run


@pytest.mark.parametrize(
    ("value", "whole"),
    [
        (pd.DataFrame({"n": range(90), "m": 0.1 + 0.2}), [{"n": n, "m": 0.1 + 0.2} for n in range(90)]),
        (
            pd.DataFrame({"n": [1.5, None]}, index=["a", "b"]),
            [{"index": "a", "n": 1.5}, {"index": "b", "n": None}],
        ),
        (pd.DataFrame([[1, 2]], columns=["n", "n"]), [["n", "n"], [1, 2]]),
        (
            pd.DataFrame({"day": pd.to_datetime(["2020-02-03", None])}),
            [{"day": "2020-02-03T00:00:00"}, {"day": None}],
        ),
        (pd.Series(range(90)), list(range(90))),
        (pd.Series([1, 2], index=["a", "a"]), [["a", 1], ["a", 2]]),
        (pd.Index(range(300)), list(range(300))),
        ({"all": np.arange(1500), "mean": np.float32(0.5)}, {"all": list(range(1500)), "mean": 0.5}),
        (np.array(["2020-02-03"], "datetime64[D]"), ["2020-02-03"]),
        (Berth(), {"depth": 4.5, "tides": [0, 1]}),
        (SimpleNamespace(tides=np.arange(1500)), {"tides": list(range(1500))}),
        ([Named()], ["Berth 4"]),
        ({"b": 1, "a": 2}.keys(), ["b", "a"]),
        (set("harbour"), list("abhoru")),
    ],
)
def test_the_whole_value_is_shown(run, value, whole):
    status, result = run(value)
    assert (status, json.loads(result.text)) == (Status.OK, whole)


@pytest.mark.parametrize(
    ("value", "message"),
    [(object(), "can't be shown"), (lambda: 1, "can't be shown"), (np.zeros(10**7), "Ask for less")],
)
def test_what_cannot_be_shown_is_an_error(run, value, message):
    status, result = run(value)
    assert status != Status.OK
    assert message in result.text
