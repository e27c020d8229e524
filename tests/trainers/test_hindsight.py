"""From attempts at self-made questions to what each role is taught."""

from dataclasses import replace

import pytest

from reflectgym.actions import Call
from reflectgym.policies.agents.history import as_text, lines_of
from reflectgym.policies.agents.policy import AgentPolicy
from reflectgym.trainers.autoact.differentiation import cut_by_role
from reflectgym.trainers.autoact.guidance import demonstrated, guided
from reflectgym.trainers.autoact.hindsight import Hindsight
from reflectgym.trainers.autoact.questions import Pair
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.synthesis import is_correct, keep, read_trajectories
from tests.helpers import answer, call
from tests.models import random_policy
from tests.scripted_models import ScriptedModel
from tests.teams import TEAM

PAIR = Pair(
    "What is the home of the Moss Quartet famed for?",
    "smoked eels",
    "",
    "bridge",
    ("Moss Quartet", "Kettle Bay"),
)
ONE, BOTH = ["Moss Quartet"], ["Moss Quartet", "Kettle Bay"]


@pytest.fixture
def env(hotpot):
    return hotpot(hits=1, reflection="off")


def task(env, id_="a"):
    return PAIR.task(env, id_, Call("search", {"query": ""}))


@pytest.fixture
def attempt(env):
    def attempt(id_, queries, said):
        session = env.begin(task(env, id_))
        for action in (*(call("search", query=query) for query in queries), answer(said)):
            session.step(action)
        return session.episode

    return attempt


def test_a_guided_attempt_makes_both_hops_and_leaves_the_answer_to_the_model(env):
    model = ScriptedModel("Answer: smoked eels", "Answer: copper")
    right, wrong = (one.episode for one in AgentPolicy("react", guided, model).play(env, [task(env)] * 2))
    assert [result.call.arguments["query"] for result in right.results] == [PAIR.question, "Kettle Bay"]
    assert (is_correct(right), is_correct(wrong), wrong.answer) == (True, False, "copper")
    assert model.prompts[0].count("smoked eels") == 1  # in the page


def test_guidance_searches_for_no_name_that_was_not_read_and_keeps_a_step_to_answer(env):
    unlinked = Pair(PAIR.question, "copper", "", "bridge", ("Moss Quartet", "Upper Fenn"))
    for played, posed in ((env, unlinked), (env.with_settings(max_steps=2), PAIR)):
        policy = AgentPolicy("react", guided, ScriptedModel(f"Answer: {posed.answer}"))
        (rollout,) = policy.play(played, [posed.task(env, "a", Call("search", {"query": ""}))])
        assert (len(rollout.episode.results), rollout.episode.answer) == (1, posed.answer)


@pytest.mark.parametrize(("said", "correct"), [("smoked eels", True), ("copper", False)])
def test_a_demonstration_gives_only_an_answer_that_its_results_show(env, said, correct):
    posed = replace(PAIR, answer=said).task(env, "a", Call("search", {"query": ""}))
    (rollout,) = AgentPolicy("react", demonstrated, ScriptedModel()).play(env, [posed])
    assert (is_correct(rollout.episode), rollout.episode.answer) == (correct, said if correct else None)


@pytest.mark.parametrize(("filtered", "answers"), [(True, ["smoked eels"]), (False, ["smoked eels", "tin"])])
def test_a_task_gives_one_trajectory_and_a_lucky_guess_is_none(attempt, tmp_path, filtered, answers):
    attempts = [
        attempt("a", ONE, "smoked eels"),
        attempt("b", ONE, "copper"),
        *(attempt("a", BOTH, said) for said in ("smoked eels", "Smoked eels", "copper")),
        attempt("b", BOTH, "tin"),
    ]
    counts = keep(tmp_path, attempts, AutoActSettings(filter=filtered))
    assert [episode.answer for episode in read_trajectories(tmp_path)] == answers
    assert (counts["correct"], counts["with_two_calls"]) == (1, len(answers))


def test_the_number_of_calls_gives_no_verdict_away(attempt):
    attempts = [attempt(id_, ONE, "copper") for id_ in "abcd"]
    attempts += [attempt(id_, BOTH, "smoked eels") for id_ in "abc"]
    attempts += [attempt("a", BOTH, "eels"), attempt("d", BOTH, "tin"), attempt("c", BOTH, "copper")]

    def taught(most):
        verdicts = Hindsight.of(attempts, most).verdicts
        return [
            (one.task.id, len(one.results), one.answer, one.steps[-1].action.reflection.verdict)
            for one in verdicts
        ]

    same_question = [("c", 2, "smoked eels", "right"), ("c", 2, "copper", "wrong")]
    assert taught(3) == same_question
    assert taught(10) == [*same_question, ("a", 2, "smoked eels", "right"), ("d", 2, "tin", "wrong")]


def test_with_no_failure_the_user_is_told_that_the_reviewer_only_agrees(attempt, capsys):
    hindsight = Hindsight.of([attempt("a", BOTH, "smoked eels")], 10)
    assert (len(hindsight.verdicts), hindsight.recoveries) == (1, ())
    assert "only to agree" in capsys.readouterr().err


def test_after_an_objection_the_team_learns_to_fetch_what_is_missing_or_to_stand_firm(attempt, tmp_path):
    attempts = [attempt(id_, BOTH, "smoked eels") for id_ in "abcd"]
    attempts += [attempt(id_, ["Moss Quartet", "Upper Fenn"], "copper") for id_ in "abcd"]
    assert Hindsight.of(attempts, 8).write(tmp_path) == {"right": 4, "wrong": 4, "recoveries": 2}
    hindsight = Hindsight.read(tmp_path)
    mended, firm = (as_text(lines_of(one)).partition("Verdict: wrong")[2] for one in hindsight.recoveries)
    assert mended.count("Action: search") == 1 and '"Kettle Bay"' in mended and "search" not in firm
    assert mended.endswith("Answer: smoked eels") and firm.endswith("Answer: smoked eels")

    policy = random_policy(max_tokens=2000)
    datasets = cut_by_role(TEAM, [], hindsight, policy, filtered=False)
    assert datasets["reflect"].counts == {"lessons": 8, "verdict_right": 4, "verdict_wrong": 4}
    sequences = [one for group in datasets["tool"].groups.values() for one in group]
    taught = "".join(policy.chat.text([one.ids[place] for place in one.trained]) for one in sequences)
    assert datasets["tool"].counts["lessons"] == 3 and "Kettle Bay" in taught
    assert "copper" not in taught and "Upper Fenn" not in taught
