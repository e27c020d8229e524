"""Episodes of `gymnasium.make`, which each adapter must repeat, and environments that fail."""

import random
import re
import runpy
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import gymnasium as gym
import pytest

import reflectgym
from reflectgym import Call, Task, write_action
from reflectgym.envs import ToolEnv, make_env
from reflectgym.policies import OraclePolicy, RandomPolicy
from reflectgym.tools.documents import tool_from_function
from tests.envs.suite import FIXTURE_ENVS
from tests.helpers import write_hotpot

ROOT = Path(__file__).resolve().parents[2]
GOLD = "Zanzibar"


@reflectgym.batched
def brevity(episodes):
    return [1 / len(episode.steps) for episode in episodes]


REWARDS = {"brevity": {"function": brevity, "weight": 0.01}}
LOOP = {"reflection": "both", "faults": {"rate": 0.2}, "rewards": REWARDS}
ENVS = {
    **FIXTURE_ENVS,
    "toolworld": lambda _, **loop: make_env("toolworld", tools=30, train_tasks=50, **loop),
    "hotpotqa": lambda folder, **loop: make_env("hotpotqa", data=write_hotpot(folder / "hotpotqa"), **loop),
    "mixture": lambda folder, **loop: make_env(
        "mixture",
        weights={"toolworld": 1, "hotpotqa": 1},
        parts={"toolworld": {"train_tasks": 9}, "hotpotqa": {"data": write_hotpot(folder / "hotpotqa")}},
        **loop,
    ),
}
each_env = pytest.mark.parametrize("name", ENVS)


@dataclass
class Played:
    seed: int
    start: tuple
    actions: list
    outcomes: list

    @property
    def task_id(self):
        return self.start[1]["task_id"]


def played(made, count):
    """Even seeds are the oracle's. The others mix its actions with random ones and with nonsense."""
    episodes = []
    for seed in range(count):
        generator, one = random.Random(seed), Played(seed, made.reset(seed=seed), [], [])
        # The scripted policies need the part of a mixture that plays the task.
        twin = made.unwrapped.begin(made.unwrapped.episode.task)
        while not twin.episode.stop:
            policy = generator.choice([OraclePolicy(), RandomPolicy(), None]) if seed % 2 else OraclePolicy()
            one.actions.append(policy.act(twin, generator) if policy else "Ünsinn <tool_call>{")
            one.outcomes.append(made.step(one.actions[-1]))
            twin.step(one.actions[-1])
        episodes.append(one)
    assert len({sum(outcome[1] for outcome in one.outcomes) for one in episodes}) > 1
    return episodes


def case(name, folder, count=8):
    """An environment, and episodes of another that Gymnasium made with the same settings."""
    env = ENVS[name](folder, **LOOP)
    made = gym.make(f"reflectgym/{type(env).__name__}-v0", rewards=REWARDS, **asdict(env.settings))
    return env, played(made, count)


class Notes(ToolEnv):
    """Each episode has a notepad of its own, and a tool whose service is down."""

    def load_tasks(self, split):
        return [Task(str(number), f"Take {split} note {number}.", (GOLD,)) for number in range(3)]

    def episode_tools(self, task):
        notes = []

        def note(text: str) -> str:
            """Add a note, and read them all."""
            notes.append(text)
            return " ".join(notes)

        def search() -> str:
            """Search."""
            raise ConnectionError("refused")

        return [tool_from_function(note), tool_from_function(search)]


def call(name, **arguments):
    return write_action(thought="So.", calls=[Call(name, arguments)])


def judge_is_down(episode):
    if episode.answer:
        raise ConnectionError(f"No reply about {episode.task.answers[0]}.")


@reflectgym.batched
def batched_judge_is_down(episodes):
    raise ConnectionError(f"No reply about {episodes[0].task.answers[0]}.")


ANSWER = write_action(thought="So.", answer="Paris")
each_outage = pytest.mark.parametrize(
    ("rewards", "action"),
    [
        ({}, call("search")),
        ({"judge": {"function": judge_is_down}}, ANSWER),
        ({"judge": {"function": batched_judge_is_down}}, ANSWER),
    ],
    ids=["tool", "reward", "batched reward"],
)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def snippet(word):
    """The snippet of the how-to page that has this word."""
    page = (ROOT / "docs/how-to/other-trainers.md").read_text()
    (text,) = [text for text in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S) if word in text]
    return text
