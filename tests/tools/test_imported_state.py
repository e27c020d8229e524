"""What a tool may do with the values of a module that it imports, which all episodes share."""

import pytest

from reflectgym import InputError
from tests.tools.playing import begin, env_of, text_of
from tests.tools.test_live_objects import cell, env_with  # noqa: F401
from tests.tools.test_private_state import two_rounds, write  # noqa: F401

IMPORTS = "import collections, csv, functools, os, re\n"
INDEX = "it = collections.defaultdict(list, a=[1])"
LAZY = """
class Shelf:
    def __init__(self):
        self.index = collections.defaultdict(int)
    @functools.cached_property
    def size(self):
        return 1
    @functools.cached_property
    def cups(self):
        return {"red": [self.size]}
it = Shelf()
"""


@pytest.fixture
def env_over(write):  # noqa: F811
    def make(shelf, *bodies):
        write(IMPORTS + shelf, "shelf")
        start = "from shelf import it, it as same\n"
        texts = (
            f"{start}def {name}(key):\n    {body}" for name, body in zip(("put", "see"), bodies, strict=False)
        )
        return env_of(*(write(text, f"pantry{number}") for number, text in enumerate(texts)))

    return make


def three_episodes(env):
    return [text_of(begin(env), "put", key=key) for key in "xyz"]


@pytest.mark.parametrize(
    ("shelf", "body"),
    [
        ("it = (i for i in range(1, 999))", "next(it)"),
        ("def f():\n    for _ in range(9):\n        yield 1\nit = f()\nnext(it)", "next(it)"),
        ("it = {'ids': map(str, (i for i in range(9)))}", "next(it['ids'])"),
        ("it = re.finditer('.', 'abcdef')", "next(it)"),
        ("it = os.scandir(os.path.dirname(os.__file__))", "next(it)"),
        ("it = csv.reader(['a', 'b', 'c'])", "next(it)"),
        ("it = csv.DictReader(['a', 'b', 'c', 'd'])", "next(it)"),
        ("it = open(__file__)", "it.readline()"),
        ("it = open(__file__, 'rb')", "it.read(1)"),
        ("it = open(__file__)\nnext(it)\n\n\n", "next(it)"),
        (INDEX, "it[key].append(1)"),
        (INDEX, "it['a'].clear()"),
        (INDEX, "it[key] = []"),
        (INDEX, "return it[key], len(it)"),
        (INDEX, "return it[key], 'x' in same"),
        ("it = collections.defaultdict(int)", "it[key] += 1"),
        (LAZY, "it.size += 1"),
        (LAZY, "it.size = 5"),
        (LAZY, "it.cups['red'].append(1)"),
        (LAZY, "return it.index[key], list(it.index)"),
    ],
)
def test_a_change_that_another_episode_could_see_stops_the_run(env_over, shelf, body):
    with pytest.raises(InputError, match="Episodes share it of shelf"):
        three_episodes(env_over(shelf, body))
    if hasattr(opened := __import__("shelf").it, "close"):
        opened.close()


@pytest.mark.parametrize(
    ("shelf", "body"),
    [
        (INDEX, "return len(it[key]) + len(same[key.upper()]) + it['a'][0]"),
        ("it = collections.defaultdict(lambda: 1)", "return it[key]"),
        (LAZY, "return it.size"),
        (LAZY, "return it.cups['red'][0] + it.index[key]"),
        ("it = {'n': 1, 'unread': (i for i in range(9))}", "return it['n']"),
        ("it = open(__file__ + '.log', 'a')", "return it.write(key)"),
    ],
)
def test_what_cannot_change_a_result_is_let_through(env_over, shelf, body):
    assert three_episodes(env_over(shelf, body)) == ["1"] * 3
    if hasattr(opened := __import__("shelf").it, "close"):
        opened.close()


def test_keys_that_one_tool_adds_stop_the_run_when_another_tool_can_see_them(env_over):
    env = env_over(INDEX, "return len(it[key])", "return len(it)")
    assert three_episodes(env) == ["0"] * 3
    with pytest.raises(InputError, match="Episodes share it of shelf"):
        text_of(begin(env), "see", key="x")


def test_a_live_functions_iterator_that_cannot_be_copied_stops_the_run(cell):  # noqa: F811
    main = cell("import csv\nrows = csv.reader('abcdefg')\ndef put():\n    return next(rows)")
    with pytest.raises(InputError, match="Episodes share rows"):
        two_rounds(env_with(main.put))
