import math
from dataclasses import replace

import pytest

from reflectgym import Episode, Reflection, RewardError, Step, Task, parse_action
from reflectgym.episode import Due
from reflectgym.rewards import Rubric
from reflectgym.rewards.metrics import exact_match, hotpot_f1, same_value
from tests.helpers import answer, call, parts, play

FILM = call("retrieve", title="Glass Harbour")
DIRECTOR = call("retrieve", "useful", title="Inés Oyarzún")
PERFECT = {"format": 0.1, "tool_match": 0.15, "parameters": 0.15, "reflection": 0.1, "answer": 1}


def brief(episode):
    return 1 / len(episode.steps)


@pytest.mark.parametrize(
    ("given", "gold", "em", "f1"),
    [
        ("The  U.S.A.!", "usa", 1, 1),
        ("new new york", "New York City", 0, 2 / 3),
        ("yes it is", "yes", 0, 0),
        ("no", "no man", 0, 0),
        ("", "x", 0, 0),
        ("“x”", "x", 0, 0),
        ("theatre", "the atre", 0, 0),
    ],
)
def test_hotpot_scores_are_the_official_ones(given, gold, em, f1):
    assert (exact_match(given, gold), hotpot_f1(given, gold)) == (em, pytest.approx(f1))


def test_true_is_not_one_but_one_point_zero_is():
    assert same_value({"a": [1.0]}, {"a": [1]})
    assert not same_value({"a": [True]}, {"a": [1]})


def test_an_empty_episode_scores_nothing(hotpot):
    assert set(Rubric().scores(Episode(hotpot().tasks[0])).values()) == {0}


@pytest.mark.parametrize(
    ("actions", "lowered"),
    [
        ([FILM, DIRECTOR], {}),
        ([call("retrieve", title="Inés Oyarzún"), call("search", "useful", query="Glass Harbour")], {}),
        ([FILM.replace("I will look.", "<think> </think>"), DIRECTOR], {"format": 0.05}),
        ([FILM, DIRECTOR.replace("useful", "useless")], {"reflection": 0.05}),
        ([FILM, DIRECTOR.replace("continue", "finish")], {"reflection": 0.05}),
        ([FILM, call("retrieve", title="Inés Oyarzún")], {"format": 0.05, "reflection": 0.0125}),
        (
            [call("browse"), call("retrieve", "error", "switch_tool", title="Glass Harbour"), DIRECTOR],
            {"tool_match": 0.14},
        ),
        (
            [call("retrieve"), call("retrieve", "error", "fix_arguments", title="Glass Harbour"), DIRECTOR],
            {"parameters": 0.14},
        ),
        ([FILM], {"tool_match": 0.1, "parameters": 0.1, "answer": 0.8}),
    ],
    ids=range(9),
)
def test_each_module_measures_its_own_thing(hotpot, actions, lowered):
    assert parts(play(hotpot(), [*actions, answer("Łódź", "useful")])) == {**PERFECT, **lowered}


def test_retrying_a_bad_argument_is_an_unsuitable_move(hotpot):
    assert parts(play(hotpot(), [call("retrieve"), call("retrieve", "error", "retry")]))["reflection"] == 0.05


def test_empty_answers_lists_and_tag_spam_score_below_an_honest_attempt(hotpot):
    env = hotpot()

    def worth(last):
        return play(env, [FILM, DIRECTOR, *[last] * 4]).total_reward

    right, wrong = worth(answer("Łódź", "useful")), worth(answer("Paris", "useful"))
    assert worth(answer("", "useful")) < wrong
    assert worth(answer("Łódź", "useful") + "<answer>Paris</answer>") < wrong
    assert worth("<reflect><answer></tool_call>" * 9) < wrong
    for others in (["Paris"], ["Paris", "Oslo", "Rome"]):
        hedged = worth(answer(", ".join(["Łódź", *others]), "useful"))
        assert hedged < (right + wrong * len(others)) / (1 + len(others))


def test_repeating_a_call_or_a_reflection_never_raises_the_return(hotpot):
    env = hotpot()
    once = play(env, [FILM, answer("x", "useful")]).total_reward
    again = call("retrieve", "useful", title="Glass Harbour")
    reflection = '<reflect verdict="useful" next="finish">So.</reflect>'
    assert play(env, [FILM, again, answer("x", "useless")]).total_reward < once
    assert play(env, [FILM, reflection + answer("x", "useful")]).total_reward < once


def test_several_guesses_in_one_action_each_cost(hotpot):
    guesses = "".join(
        f'<tool_call>{{"name": "retrieve", "arguments": {{"title": "{n}"}}}}</tool_call>' for n in "abc"
    )
    assert parts(play(hotpot(), [FILM + guesses]))["parameters"] == pytest.approx(0.15 * (1 + 0.8**3) / 3)


def test_echoing_a_guess_through_a_tool_is_no_support(hotpot):
    echoed = play(hotpot(), [call("retrieve", title="Łódź"), answer("Łódź", "useless")])
    assert parts(echoed)["answer"] == parts(play(hotpot(), [answer("Łódź")]))["answer"] == 0.6


def test_a_missing_part_of_an_answer_costs(hotpot):
    env = hotpot()
    several, single = (replace(env.tasks[0], answers=(gold,)) for gold in ("tin and lead", "tin or lead"))
    assert parts(play(env, [answer("tin")], several))["answer"] == 0.15
    assert parts(play(env, [answer("tin")], single))["answer"] == 0.3


def test_binary_credit_is_all_or_nothing(hotpot):
    env = hotpot(rewards={"tool_match": {"binary": True}})
    assert parts(play(env, [FILM, answer("x", "useful")]))["tool_match"] == 0
    assert parts(play(env, [FILM, DIRECTOR, answer("x", "useful")]))["tool_match"] == 0.15


def test_a_module_of_the_users_own_plugs_in(hotpot):
    env = hotpot(rewards={"brief": {"function": f"{__file__}:brief", "weight": 0.02}})
    assert [step.rewards["brief"] for step in play(env, [FILM, answer("x")]).steps] == [0.02, -0.01]


@pytest.mark.parametrize("function", [lambda _: 1 / 0, lambda _: math.nan, lambda _: 1.5, lambda _: "1"])
def test_a_broken_module_is_reported_and_never_scores_zero(hotpot, function):
    with pytest.raises(RewardError, match="'mine', on task q0"):
        play(hotpot(rewards={"mine": {"function": function}}), [FILM])


def test_weights_that_let_a_wrong_answer_win_are_warned_of(hotpot, capsys):
    hotpot()
    assert not capsys.readouterr().err
    hotpot(rewards={"format": {"weight": 0.5}})
    assert "A wrong answer can outrank a right one" in capsys.readouterr().err


def test_an_answer_with_no_gold_is_neither_scored_nor_its_review_judged():
    answer = Step(parse_action("<think>t</think><answer>7</answer>"), grade={})
    episode = Episode(Task("t", "How many?"), steps=[answer])
    assert "answer" not in Rubric().scores(episode)
    for verdict in ("right", "wrong"):
        review = Step(replace(answer.action, reflection=Reflection(verdict)), due=Due.REVIEW)
        assert Rubric().scores(replace(episode, steps=[answer, review]))["reflection"] == 1
