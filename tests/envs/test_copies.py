import pytest

from reflectgym import InputError, Stop, Task, ToolSpec
from reflectgym.envs import ToolEnv, make_env
from reflectgym.tools.sources import load_tools
from reflectgym.tools.tool import Tool
from tests.envs.suite_data import write_musique
from tests.helpers import play

TOPICS = ["tides", "ferries", "herring"]


class Shuffled(ToolEnv):
    """Each task gives the same names to other tools."""

    def load_tasks(self, split):
        return [Task(str(n), "Tell me of tides.", ("high",), extra={"turn": n}) for n in range(3)]

    def episode_tools(self, task):
        topics = TOPICS[task.extra["turn"] :] + TOPICS[: task.extra["turn"]]
        return [Tool(ToolSpec(f"tool{n}", f"Look up {topic}."), str) for n, topic in enumerate(topics)]


@pytest.fixture
def mixture(tmp_path):
    parts = {
        "toolworld": {"train_tasks": 5, "tools": 60},
        "musique": {"data": str(write_musique(tmp_path / "m"))},
    }
    return make_env("mixture", weights={"toolworld": 1, "musique": 1}, parts=parts)


def first_of_each_part(env):
    return {task.tags["env"]: task for task in env.tasks}


def test_tools_are_searched_by_each_tasks_own_descriptions():
    env = Shuffled(k=1)
    assert [next(iter(env.begin(task).toolbox.candidates)) for task in env.tasks] == [
        "tool0",
        "tool2",
        "tool1",
    ]


def test_changed_settings_are_checked_and_read_like_others():
    assert Shuffled().with_settings(faults={"rate": 0.5}).settings.faults.rate == 0.5
    with pytest.raises(InputError, match="Did you mean max_steps"):
        Shuffled().with_settings(max_step=2)


def test_chosen_tools_stay_chosen_in_another_split():
    env = Shuffled().with_tools(["tool1", "calculator"], load_tools("calculator")).with_split("test")
    assert set(env.begin(env.tasks[0]).toolbox.candidates) == {"tool1", "calculator"}


def test_a_mixtures_settings_reach_its_parts(mixture):
    short = mixture.with_settings(max_steps=1)
    for env in (short, short.with_split("test")):
        assert env.most_steps == 1
        assert {play(env, ["?"], task).stop for task in first_of_each_part(env).values()} == {Stop.STEP_LIMIT}
    assert play(mixture, ["?"]).stop is None
    with pytest.raises(InputError, match="weights"):
        mixture.with_settings(weights={"musique": 1})


def test_a_mixtures_parts_offer_the_chosen_tools_that_they_have(mixture):
    env = mixture.with_tools(["search", "calculator"], load_tools("calculator"))
    offered = {
        name: set(env.begin(task).toolbox.candidates) for name, task in first_of_each_part(env).items()
    }
    assert offered == {"toolworld": {"calculator"}, "musique": {"search", "calculator"}}
    with pytest.raises(InputError, match="abacus"):
        mixture.with_tools(["abacus"])


def test_a_mixture_that_was_reset_can_be_ended(mixture):
    mixture.reset(seed=0)
    assert mixture.steps_left == mixture.begin(mixture.episode.task).steps_left
    mixture.end(Stop.TOKEN_BUDGET)
    assert (mixture.episode.stop, mixture.episode.metrics["success"]) == (Stop.TOKEN_BUDGET, 0)
