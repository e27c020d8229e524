"""A subclass's hooks may return functions and instances, and `grade` sees what an episode's calls changed."""

import pytest

from reflectgym import Call, InputError, Need, Task
from reflectgym.envs import ToolEnv
from reflectgym.policies import OraclePolicy
from reflectgym.tools import load_tools, tool_from_function
from tests.helpers import parts


class Tally:
    def __init__(self):
        self.total = 0

    def add(self, number: int) -> int:
        """Add a number."""
        self.total += number
        return self.total


class Twice(ToolEnv):
    def load_tasks(self, split):
        return [
            Task(f"{n}", f"Add {n} twice.", (f"{2 * n}",), (Need(Call("add", {"number": n})),) * 2)
            for n in (1, 2)
        ]

    def grade(self, answer):
        return {"success": self.tally.total == int(answer)}


def played(env):
    return [rollout.episode for rollout in OraclePolicy().play(env, env.tasks)]


@pytest.mark.parametrize(
    "offer",
    [
        lambda tally: [tally],
        lambda tally: [tally.add],
        lambda tally: [tool_from_function(tally.add)],
        load_tools,
        lambda tally: load_tools(tally.add),
    ],
)
def test_grade_sees_the_episodes_own_object(offer):
    class Own(Twice):
        def episode_tools(self, task):
            self.tally = Tally()
            return offer(self.tally)

    episodes = played(Own())
    assert [episode.metrics["success"] for episode in episodes] == [1, 1]
    assert parts(episodes[0])["reflection"] == 0.1  # the second call was needed


def test_an_object_that_episodes_share_stops_the_run_and_is_named():
    class Kept(Twice):
        def prepare(self):
            self.tally = Tally()

        def episode_tools(self, task):
            return [self.tally]

    class Bound(Twice):
        def shared_tools(self):
            self.tally = Tally()
            return [tool_from_function(self.tally.add)]

    for kind in (Kept, Bound):
        with pytest.raises(InputError, match=r"Episodes share \S*(tally|add|Tally)"):
            played(kind())


def test_a_shared_instance_is_copied_for_each_episode():
    class Copied(Twice):
        def shared_tools(self):
            return [Tally()]

        def grade(self, answer):
            return {"success": self.episode.results[-1].text == answer}

    assert [episode.metrics["success"] for episode in played(Copied())] == [1, 1]


@pytest.mark.parametrize("answers", ["409", (409,)])
def test_answers_must_be_texts(answers):
    with pytest.raises(InputError, match="Give texts"):
        Task("t", "How many?", answers)


def test_a_reward_at_the_default_weight_cannot_outrank_an_answer_that_is_never_revised(capsys):
    Twice(rewards={"mine": {"function": lambda episode: 1}})
    assert "outrank" not in capsys.readouterr().err
    Twice(rewards={"mine": {"function": lambda episode: 1}}, reflection="final")
    assert "outrank" in capsys.readouterr().err
