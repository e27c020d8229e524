"""A question with no gold answer is played with the real tools, and is never graded."""

import pytest

from reflectgym import InputError, Status, Task
from reflectgym.envs import ToolEnv, make_env
from reflectgym.episode import Stop
from reflectgym.policies import OraclePolicy, RandomPolicy
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.history import PLAN, REFLECT, TOOL
from reflectgym.policies.agents.team import UNTRAINED, Team
from reflectgym.policies.settings import BASELINES, PolicySettings
from reflectgym.tools.documents import tool_from_function
from tests.envs.suite import FIXTURE_ENVS, play
from tests.scripted_models import ScriptedModel


def assert_ungraded(episode):
    assert episode.error is None
    assert (episode.task.answers, episode.task.needs) == ((), None)
    assert not episode.metrics.keys() & {"success", "f1", "em", "needs_met"}
    assert all(not step.grade and not step.rewards for step in episode.steps)


@pytest.mark.parametrize("settings", [{}, {"reflection": "both", "context": "full", "faults": {"rate": 0.5}}])
@pytest.mark.parametrize("name", FIXTURE_ENVS)
def test_any_play_on_a_new_question_ends_ungraded(name, settings, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path, **settings, **({"pool": "all", "k": 2} if name == "bfcl" else {}))
    question = f"Once more: {env.tasks[0].question}"
    asked = env.with_question(f" {question} ")
    assert [task.question for task in asked.tasks] == [question]
    assert env.tasks[0].question != asked.tasks[0].question
    episodes = [rollout.episode for rollout in RandomPolicy().play(asked, [*asked.tasks] * 12)]
    assert any(episode.results for episode in episodes)
    for episode in episodes:
        assert_ungraded(episode)
        assert all(result.status != Status.CRASHED for result in episode.results)


def test_the_calculator_works_without_a_published_solution(tmp_path):
    asked = FIXTURE_ENVS["gsm8k"](tmp_path).with_question("What is 12 times 7?")
    episode = play(asked, "question", ("calculator", {"expression": "12*7"}), answer="84")
    assert (episode.results[0].text, episode.answer, episode.steps[-1].grade) == ("84", "84", {})


def test_an_unanswered_question_is_not_counted_as_a_failure(hotpot):
    asked = hotpot().with_question("Who?")
    session = asked.begin(asked.tasks[0])
    session.end(Stop.TOKEN_BUDGET)
    assert_ungraded(session.episode)


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_toolworld_knows_the_entities_of_every_split(split):
    env = make_env("toolworld", split="test", hops=[1], train_tasks=5)
    known = env.with_split(split).tasks[0]
    call = (known.needs[0].call.name, known.needs[0].call.arguments)
    episode = play(env.with_question(known.question), "question", call, answer="Nobody")
    assert episode.results[0].text.endswith(f" is {known.answers[0]}.")
    assert_ungraded(episode)
    # The environment that was asked still knows only its own split.
    assert (play(env, "test-0", call).results[0].status == Status.OK) == (split == "test")


@pytest.mark.parametrize("name", BASELINES)
def test_the_baselines_answer_a_new_question(name, hotpot):
    asked = hotpot(reflection="off").with_question("Who directed Glass Harbour?")
    model = ScriptedModel(*["Action: answer\nAnswer: Inés"] * 3)
    (rollout,) = baseline(PolicySettings(name), model).play(asked, asked.tasks)
    assert rollout.episode.answer == "Inés"
    assert_ungraded(rollout.episode)


def test_the_team_revises_its_answer_to_a_new_question(hotpot):
    asked = hotpot(reflection="final").with_question("Who directed Glass Harbour?")
    team = Team(dict.fromkeys((PLAN, TOOL, REFLECT), "Work."), ("search",), (), UNTRAINED)
    replies = [
        "Action: answer",
        "Answer: Bo",
        "Review: No.\nVerdict: wrong",
        "Action: answer",
        "Answer: Inés",
    ]
    (rollout,) = team.policy(ScriptedModel(*replies)).play(asked, asked.tasks)
    assert [step.action.answer for step in rollout.episode.answered] == ["Bo", "Inés"]
    assert_ungraded(rollout.episode)


class Shelves(ToolEnv):
    def load_tasks(self, split):
        return [Task("a", "What is on the shelf?", ("jam",), extra={"shelf": "jam"})]

    def episode_tools(self, task):
        shelf = task.extra["shelf"]

        def look() -> str:
            """Look at the shelf."""
            return shelf

        return [tool_from_function(look)]


class StockedShelves(Shelves):
    def question_extra(self, question):
        return {"shelf": "tea"}


def test_a_subclass_says_what_its_tools_need():
    with pytest.raises(InputError, match=r"'shelf'.*question_extra"):
        Shelves().with_question("What is there?")
    episode = play(StockedShelves().with_question("What is there?"), "question", ("look", {}), answer="tea")
    assert episode.results[0].text == "tea"
    assert_ungraded(episode)


def test_a_question_that_cannot_be_played_is_refused_with_the_remedy(hotpot, hotpot_data, tmp_path):
    mixture = make_env(
        "mixture",
        weights={"toolworld": 1, "hotpotqa": 1},
        parts={"toolworld": {"train_tasks": 5}, "hotpotqa": {"data": hotpot_data}},
    )
    for env, question, remedy in [
        (hotpot(), " ", "not blank"),
        (hotpot(corpus="own"), "Who?", "env.corpus=pooled"),
        (FIXTURE_ENVS["bfcl"](tmp_path), "Who?", "env.pool=all"),
        (mixture, "Who?", "env=toolworld or env=hotpotqa"),
    ]:
        with pytest.raises(InputError, match=remedy):
            env.with_question(question)
    asked = hotpot().with_question("Who?")
    with pytest.raises(InputError, match="oracle"):
        OraclePolicy().play(asked, asked.tasks)
