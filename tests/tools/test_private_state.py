import copy
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reflectgym import InputError, Status, Stop, Task
from reflectgym.envs import ToolEnv, make_env
from reflectgym.policies import OraclePolicy
from reflectgym.tools.documents import read_tools, tool_from_function
from reflectgym.tools.running import releasing_tools
from reflectgym.tools.sources import load_tools
from tests.tools.playing import begin, env_of, result_of, text_of

# Each `put` returns how many calls its state has seen.
STATEFUL = {
    "list": "_tray = []\ndef put():\n    _tray.append(1)\n    return len(_tray)",
    "number": "_n = 0\ndef put():\n    global _n\n    _n += 1\n    return _n",
    "default": "def put(seen: list = []):\n    seen.append(1)\n    return len(seen)",
    "counter": "import itertools\n_n = itertools.count(1)\ndef put():\n    return next(_n)",
    "generator": "_n = (n for n in range(1, 99))\ndef put():\n    return next(_n)",
    "attribute": "class _Tray:\n    n = 0\ndef put():\n    _Tray.n += 1\n    return _Tray.n",
    "array": "import numpy\n_n = numpy.zeros(3, int)\ndef put():\n    _n[1] += 1\n    return _n[1]",
    "cached": "import functools\n@functools.cache\ndef _tray():\n    return []\n"
    "def put():\n    _tray().append(1)\n    return len(_tray())",
    "closure": "def _make():\n    n = 0\n    def put():\n        nonlocal n\n        n += 1\n"
    "        return n\n    return put\nput = _make()",
    "instance": "from reflectgym.tools.documents import tool_from_function\nclass _Tray:\n"
    "    def __init__(self):\n        self.n = 0\n    def put(self):\n        self.n += 1\n"
    "        return self.n\nput = tool_from_function(_Tray().put)",
    "database": "import sqlite3\n_db = sqlite3.connect(':memory:', check_same_thread=False)\n"
    "_db.execute('CREATE TABLE t (n)')\ndef put():\n"
    "    return _db.execute('INSERT INTO t VALUES (1)').lastrowid",
}
TRAY = '''
from pathlib import Path

class Tray:
    def __init__(self):
        self.cups = []

    def put(self, cup: str) -> int:
        """Put a cup down."""
        self.cups.append(cup)
        return len(self.cups)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        Path(__file__).with_name("cleared").write_text(" ".join(self.cups))
'''


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(text, name="pantry"):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return tmp_path / f"{name}.py"

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def two_rounds(env, **arguments):
    sessions = [begin(env) for _ in range(3)]
    return [[text_of(session, "put", **arguments) for session in sessions] for _ in range(2)]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("kind", STATEFUL)
def test_interleaved_episodes_each_have_their_own_module(write, kind, by_name):
    path = write(STATEFUL[kind])
    assert two_rounds(env_of(path.stem if by_name else path)) == [["1"] * 3, ["2"] * 3]


def test_a_perfect_policy_scores_one_alone_and_in_threads(write, tmp_path):
    calls = '"[{""name"": ""put"", ""arguments"": {}}]"'
    (tmp_path / "test.csv").write_text(
        "question,answer,calls\n" + "".join(f"Q{n}?,1,{calls}\n" for n in range(8))
    )
    env = make_env("custom", split=None, data=tmp_path / "test.csv", tools=write(STATEFUL["list"]))
    assert [r.episode.results[0].text for r in OraclePolicy().play(env, env.tasks)] == ["1"] * 8
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda task: text_of(env.begin(task), "put"), env.tasks)) == ["1"] * 8


def test_reset_and_restart_begin_with_new_state(write):
    env = env_of(write(STATEFUL["list"]))
    for start in (env.reset, env.reset, env.restart):
        start()
        assert text_of(env, "put") == "1"


def test_two_sources_of_one_file_share_an_episodes_state(write):
    path = write(STATEFUL["list"] + "\ndef size():\n    return len(_tray)")
    env = copy.deepcopy(env_of(f"{path}:put", f"{path}:size"))
    first, second = begin(env), begin(env)
    assert [text_of(first, "put"), text_of(second, "size"), text_of(first, "size")] == ["1", "0", "1"]


def test_a_module_that_only_reads_and_caches_is_loaded_once(write, tmp_path):
    path = write(
        "import functools, logging, re, threading, pandas\n"
        "open(__file__ + '.loads', 'a').write('x')\n"
        "__shared__ = ['_seen']\n"
        "_log, _lock, _word, _seen = logging.getLogger('pantry'), threading.Lock(), re.compile('a'), {}\n"
        "_table = pandas.DataFrame({'n': [1, 2], 'cup': ['a', 'b']})\n"
        "@functools.cache\ndef _index():\n    return {'a': [1]}\n"
        "def put():\n    _seen[len(_seen)] = 1\n    return _index()['a'][0] * _table['n'][0]"
    )
    assert two_rounds(env_of(path)) == [["1"] * 3] * 2
    assert (tmp_path / "pantry.py.loads").read_text() == "x"


def test_loading_a_copy_is_not_on_the_calls_clock(write):
    env = env_of(write("import time\ntime.sleep(0.4)\n" + STATEFUL["list"]), tool_timeout=0.3)
    assert [result_of(begin(env), "put").status for _ in range(2)] == [Status.OK] * 2


def test_a_class_has_an_instance_for_each_episode(write, tmp_path):
    source = f"{write(TRAY)}:Tray"
    (spec,) = read_tools(source)
    assert (spec.name, spec.description, list(spec.parameters["properties"])) == (
        "put",
        "Put a cup down.",
        ["cup"],
    )
    env = env_of(source)
    assert two_rounds(env, cup="red") == [["1"] * 3, ["2"] * 3]
    text_of(session := begin(env), "put", cup="blue")
    session.end(Stop.TOKEN_BUDGET)
    assert (tmp_path / "cleared").read_text() == "blue"
    (tool,) = load_tools(source)
    assert [tool.function(cup="red"), tool.function(cup="red")] == [1, 2]


def test_a_class_that_needs_arguments_is_refused(write):
    with pytest.raises(InputError, match="defaults"):
        load_tools(f"{write(TRAY.replace('__init__(self)', '__init__(self, size)'))}:Tray")


@pytest.mark.parametrize(
    ("text", "member"),
    [
        ("from shelf import cups\ndef put():\n    cups.append(1)", ""),
        ("import shelf\ndef put():\n    shelf.cups.append(1)", ""),
        ("from shelf import add\ndef put():\n    add()", ""),
        ("import shelf\n_mine = shelf.cups\ndef put():\n    _mine.append(1)", ""),
        ("class Tray:\n    cups = []\n    def put(self):\n        self.cups.append(1)", ":Tray"),
    ],
)
def test_state_that_no_copy_holds_stops_the_run(write, text, member):
    write("cups = []\ndef add():\n    cups.append(1)", "shelf")
    with pytest.raises(InputError, match="Episodes share cups"):
        two_rounds(env_of(f"{write(text)}{member}"))


def test_a_declared_cache_in_an_imported_module_is_shared(write):
    write("__shared__ = ['cups']\ncups = []", "shelf")
    env = env_of(write("from shelf import cups\ndef put():\n    cups.append(1)\n    return len(cups)"))
    assert two_rounds(env) == [["1", "2", "3"], ["4", "5", "6"]]


def test_a_module_that_the_program_set_up_keeps_its_settings(write):
    write("SIZE = 1\ndef put():\n    return SIZE")
    importlib.import_module("pantry").SIZE = 7
    assert two_rounds(env_of("pantry")) == [["7"] * 3] * 2


def test_a_closure_may_change_within_one_episode_but_not_reach_another():
    cups = []

    def put():
        cups.append(1)
        return len(cups)

    env = env_of(put)
    session = begin(env)
    assert [text_of(session, "put"), text_of(session, "put")] == ["1", "2"]
    with pytest.raises(InputError, match="Episodes share cups"):
        text_of(begin(env), "put")


class Kitchen(ToolEnv):
    def prepare(self):
        self.cups = []

    def load_tasks(self, split):
        return [Task("t", "How many?", ("1",), extra={"cups": []})]

    def episode_tools(self, task):
        return [tool_from_function(self.put)]

    def put(self):
        self.cups.append(1)
        return len(self.cups)


class TaskKitchen(Kitchen):
    def episode_tools(self, task):
        self.cups = task.extra["cups"]
        return super().episode_tools(task)


class CleanKitchen(Kitchen):
    def episode_tools(self, task):
        self.cups = []
        return super().episode_tools(task)


def test_what_a_copy_of_the_environment_shares_is_watched():
    for kind, name in ((Kitchen, "cups"), (TaskKitchen, "task.extra")):
        with pytest.raises(InputError, match=f"Episodes share {name}"):
            two_rounds(kind())
    assert two_rounds(CleanKitchen()) == [["1"] * 3, ["2"] * 3]


def test_an_episodes_draws_do_not_depend_on_earlier_episodes():
    env = CleanKitchen()
    env.reset(seed=1)
    assert begin(env).np_random.random() == begin(env).np_random.random()


def test_released_copies_are_dropped_and_an_edited_file_is_read_afresh(write):
    with releasing_tools():
        assert two_rounds(env := env_of(write(STATEFUL["list"]))) == [["1"] * 3, ["2"] * 3]
    assert not [
        name for name in set(sys.modules) if name.startswith(f"pantry@{write('').parent}".replace(".", "_"))
    ]
    assert two_rounds(env) == [["1"] * 3, ["2"] * 3]
    assert text_of(begin(env_of(write("def put():\n    return 7"))), "put") == "7"
