"""Tools that are given as objects, as a notebook gives them."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import pytest

from reflectgym import InputError, Status, Task
from reflectgym.envs import ToolEnv
from reflectgym.plugins import providing
from reflectgym.tools.sources import load_tools
from tests.tools.playing import begin, result_of, text_of
from tests.tools.test_private_state import STATEFUL, two_rounds

PRIVATE = [["1"] * 3, ["2"] * 3]
CART = "cart = []\ndef put():\n    cart.append(1)\n    return len(cart)\n"
TRAY = """
class Tray:
    def __init__(self, cups=None):
        self.cups, self._lock = cups or [], __import__("threading").Lock()
    def put(self):
        with self._lock:
            self.cups.append(1)
        return len(self.cups)
    def size(self):
        return len(self.cups)
"""


@pytest.fixture
def cell(monkeypatch):
    """Runs code in a `__main__` that has no file, and returns that module."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))

    def run(code):
        exec(code, vars(main))
        return main

    return run


def env_with(*sources):
    tools = [tool for source in sources for tool in load_tools(source)]

    class Small(ToolEnv):
        def load_tasks(self, split):
            return [Task("t", "How many?", ("1",))]

        def shared_tools(self):
            return tools

    return Small(max_steps=20)


@pytest.mark.parametrize("kind", ["list", "number", "default", "counter", "array", "closure", "instance"])
def test_a_function_has_its_own_state_as_it_would_in_a_file(cell, kind):
    assert two_rounds(env_with(cell(STATEFUL[kind]).put)) == PRIVATE


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (STATEFUL["generator"], "its own _n"),
        (STATEFUL["attribute"], "Episodes share n"),
        (STATEFUL["cached"], "Episodes share _tray"),
        (STATEFUL["database"], "Episodes share _db"),
        (STATEFUL["database"].replace(", check_same_thread=False", ""), "_db .*check_same_thread"),
        ("cart = []\nadd = cart.append\ndef put():\n    add(1)", "Episodes share (add|cart)"),
        (
            "n = 0\nclass A:\n    def get(self):\n        return n\n"
            "def put():\n    global n\n    n += 1\n    return A().get()",
            "Episodes share n",
        ),
    ],
)
def test_state_that_cannot_be_copied_stops_the_run(cell, code, message):
    with pytest.raises(InputError, match=message):
        two_rounds(env_with(cell(code).put))


def test_functions_that_are_listed_apart_share_one_copy(cell):
    main = cell(CART + "same = {'cart': cart}\nasync def size():\n    return len(same['cart'])")
    env = env_with(main.put, "__main__:size")
    first, second = begin(env), begin(env)
    calls = [(first, "size"), (first, "put"), (second, "size"), (first, "size")]
    assert [text_of(*call) for call in calls] == ["0", "1", "0", "1"]
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: text_of(begin(env), "put"), range(8))) == {"1"}
    assert main.cart == []


def test_a_class_never_reads_the_original_of_what_an_episode_changed(cell):
    main = cell(CART + "class Till:\n    def size(self):\n        return len(cart)")
    session = begin(env_with(main.put, main.Till))
    assert text_of(session, "put") == "1"
    with pytest.raises(InputError, match="Episodes share cart"):
        text_of(session, "size")


def test_classes_instances_methods_partials_and_modules(cell):
    main = cell(TRAY + "def put(cups, step: int = 1):\n    cups.append(step)\n    return len(cups)")
    tray, cups, module = main.Tray(), [], ModuleType("pantry")
    exec(CART, vars(module))
    for source in (main.Tray, tray, tray.put, partial(main.put, cups), partial(main.put, cups=cups), module):
        assert two_rounds(env_with(source)) == PRIVATE
    assert tray.cups == cups == module.cart == []
    assert list(load_tools(partial(main.put, cups=cups))[0].spec.parameters["properties"]) == ["step"]
    session = begin(env_with(tray.put, tray.size))
    assert [text_of(session, "put"), text_of(session, "size")] == ["1", "1"]


def test_a_global_with_the_name_of_an_attribute_is_no_shared_state(cell):
    main = cell(TRAY + "cups = [0]\ntray = Tray(cups)")
    assert two_rounds(env_with(main.tray)) == [["2"] * 3, ["3"] * 3]
    assert main.cups == [0]


def test_a_table_that_is_only_read_is_copied_once_and_the_notebook_may_go_on(cell):
    main = cell(
        "import pandas\nfrom random import choice\nIn, Out, _ = [], {}, None\n"
        "table = pandas.DataFrame({'n': [1, 2], 'cup': ['a', 'b']})\n"
        "def put():\n    for _ in range(2):\n        choice([1])\n"
        "    return [int(table[table.cup == 'b'].n.sum()), id(table)]"
    )
    env = env_with(main.put)
    first = text_of(begin(env), "put")
    cell("In.append('x'); Out[1] = _ = 5")
    assert first.startswith("[2,")
    assert two_rounds(env) == [[first] * 3] * 2
    cell("table.loc[1, 'n'] = 7")
    assert text_of(begin(env), "put").startswith("[7,")


def test_a_declared_name_is_shared(cell):
    main = cell(CART + "__shared__ = ['cart']")
    assert two_rounds(env_with(main.put)) == [["1", "2", "3"], ["4", "5", "6"]]


def test_a_reference_stands_for_the_object_that_was_provided(cell):
    with providing({"/gone/file.py:put": cell(CART).put}):
        env = env_with("/gone/file.py:put")
    assert two_rounds(env) == PRIVATE
    with pytest.raises(InputError, match="Give that setting again"):
        load_tools("unsaved:put_1a2b")


def test_an_async_tool_works_under_a_running_loop():
    async def double(number):
        await asyncio.sleep(0)
        return 2 * number

    async def notebook():
        result = result_of(begin(env_with(double)), "double", number=2)
        return result.status, result.text, load_tools(double)[0].function(number=3)

    assert asyncio.run(notebook()) == (Status.OK, "4", 6)


@pytest.mark.parametrize(("source", "message"), [(lambda x: x, "with def"), (7, "type int has no tools")])
def test_an_object_that_is_no_tool_gets_advice(source, message):
    with pytest.raises(InputError, match=message):
        load_tools(source)
