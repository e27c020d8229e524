from pathlib import Path

import pytest

from reflectgym import write_action
from reflectgym.envs import make_env
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.envs.suite import oracle_failures

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize("name", ["my_tools.py", "my_reward.py", "my_env.py"])
def test_an_example_is_under_40_lines(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 40


def test_the_tool_answers_its_tasks():
    env = make_env("custom", data=EXAMPLES / "stock.csv", tools=EXAMPLES / "my_tools.py")
    assert oracle_failures(env) == []
    for shown in demonstrations(env, 4, seed=0, mistakes=0, noise=0):
        assert shown.episode.results[0].text == shown.episode.task.answers[0]


def test_the_environment_can_be_played_and_imitated():
    env = make_env(f"{EXAMPLES / 'my_env.py'}:Weekdays", split="test")
    assert oracle_failures(env) == []
    assert len(demonstrations(env, 5, seed=0, mistakes=0, noise=0)) == 5


@pytest.mark.parametrize(("words", "expected"), [(3, 0.2), (31, 0.1)])
def test_the_reward_joins_the_others(words, expected):
    rewards = {"brevity": {"function": f"{EXAMPLES / 'my_reward.py'}:brevity", "weight": 0.2}}
    env = make_env(f"{EXAMPLES / 'my_env.py'}:Weekdays", rewards=rewards)
    env.reset(seed=0)
    *_, info = env.step(write_action(thought="word " * words, answer="Monday"))
    assert info["rewards"]["brevity"] == pytest.approx(expected)
