"""`env.tools` takes Python objects, and an environment can be initialised again on a copy."""

import copy
import json

import gymnasium as gym
import pytest

from reflectgym import InputError
from reflectgym.envs import ToolEnv, make_env
from reflectgym.tools.documents import tool_from_function
from tests.envs.suite import play
from tests.envs.suite_data import write_lines
from tests.helpers import answer

NOTES = []


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def jot(text: str) -> str:
    """Write a note."""
    NOTES.append(text)
    return "Noted."


def recall() -> str:
    """Read the notes."""
    return ", ".join(NOTES) or "None."


class Tally:
    def __init__(self, start=0):
        self.total = start

    def add(self, number: int) -> int:
        """Add to the total."""
        self.total += number
        return self.total


@pytest.fixture
def data(tmp_path):
    rows = [{"id": f"t{n}", "question": f"What is twice {n}?", "answer": str(2 * n)} for n in range(4)]
    return write_lines(tmp_path / "tasks.jsonl", rows)


@pytest.mark.parametrize(
    ("source", "tool", "result", "recorded"),
    [
        (double, "double", "6", f"{__name__}:double"),
        (tool_from_function(double), "double", "6", "double"),
        (Tally, "add", "3", f"{__name__}:Tally"),
        (Tally(10), "add", "13", f"{__name__}:Tally"),
    ],
)
def test_an_object_is_a_source_of_tools_and_is_recorded_by_name(data, source, tool, result, recorded):
    env = gym.make("reflectgym/Custom-v0", data=data, tools=[source, "calculator"]).unwrapped
    for _ in range(2):
        assert play(env, "t3", (tool, {"number": 3})).results[0].text == result
    assert json.loads(json.dumps(env.protocol(env.tasks)))["tools"] == [recorded, "calculator"]
    assert list(make_env("custom", data=data, tools=source).shared) == [tool]


def test_functions_share_their_state_within_an_episode_and_no_further(data):
    env = make_env("custom", data=data, tools=[jot, recall])
    assert play(env, "t0", ("jot", {"text": "milk"}), ("recall", {})).results[1].text == "milk"
    assert play(env, "t0", ("recall", {})).results[0].text == "None."
    assert NOTES == []


def test_a_part_of_a_mixture_takes_objects_too(data):
    env = make_env("mixture", weights={"custom": 1}, parts={"custom": {"data": data, "tools": double}})
    assert json.loads(json.dumps(env.protocol(env.tasks)))["parts"]["custom"]["tools"] == [
        f"{__name__}:double"
    ]
    assert play(env.with_question("Twice 9?"), "question", ("double", {"number": 9})).results[0].text == "18"


@pytest.mark.parametrize("tools", [3, {"double": double}, [None]])
def test_what_cannot_hold_tools_is_refused(data, tools):
    with pytest.raises(InputError, match="must name a source of tools"):
        make_env("custom", data=data, tools=tools)


def test_a_copy_that_is_initialised_again_leaves_the_original_and_its_episode_alone(data):
    env = make_env("custom", data=data, tools=double)
    env.reset(options={"task_id": "t2"})
    ToolEnv.__init__(other := copy.copy(env), data=data, tools=Tally, max_steps=2)
    with pytest.raises(gym.error.ResetNeeded):
        other.step(answer("4"))
    other.reset(seed=0)
    assert (list(other.shared), other.steps_left) == (["add"], 2)
    assert (list(env.shared), env.steps_left) == (["double"], 6)
    assert env.step(answer("4"))[-1]["metrics"]["success"] == 1


def test_with_tasks_plays_only_those_tasks(data):
    env = make_env("custom", data=data, tools=double)
    few = env.with_tasks(env.tasks[2:3])
    assert (few.reset()[1], len(env.tasks)) == ({"task_id": "t2"}, 4)
    with pytest.raises(InputError, match="no task t0"):
        few.reset(options={"task_id": "t0"})
