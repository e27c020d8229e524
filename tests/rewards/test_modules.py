import math
from dataclasses import replace

import pytest

from reflectgym import Call, Episode, Reflection, RewardError, Step, Task, parse_action
from reflectgym.envs.data.passages import page_need
from reflectgym.episode import CallResult, Due, Need, Status
from reflectgym.policies import OraclePolicy
from reflectgym.rewards import Rubric
from reflectgym.rewards.charges import charge
from reflectgym.rewards.metrics import exact_match, hotpot_f1, same_value
from tests.helpers import answer, call, parts, play, review

FILM = call("retrieve", title="Glass Harbour")
DIRECTOR = call("retrieve", "useful", title="Inés Oyarzún")
MISS = call("retrieve", title="Grey Sound")
WEIGHTS = {"format": 0.1, "tool_match": 0.15, "parameters": 0.15, "reflection": 0.1, "answer": 1}
ONE, TWO, THREE = 2 / 15, 0.2, 0.24  # the charges for so many mistakes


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


def test_charges_grow_with_each_mistake_and_stay_bounded():
    assert [charge(mistakes) for mistakes in (0, 1, 2, 3, 98)] == pytest.approx([0, ONE, TWO, THREE, 0.392])


@pytest.mark.parametrize(
    ("actions", "lowered"),
    [
        ([FILM, DIRECTOR], {}),
        ([call("retrieve", title="Inés Oyarzún"), call("search", "useful", query="Glass Harbour")], {}),
        ([FILM.replace("I will look.", "<think> </think>"), DIRECTOR], {"format": 1 - ONE}),
        ([FILM, DIRECTOR.replace("useful", "useless")], {"reflection": 0.5 - ONE}),
        ([FILM, DIRECTOR.replace("continue", "finish")], {"reflection": 1 - ONE}),
        ([FILM, call("retrieve", title="Inés Oyarzún")], {"format": 1 - ONE, "reflection": 0.5 - THREE}),
        (
            [call("browse"), call("retrieve", "error", "switch_tool", title="Glass Harbour"), DIRECTOR],
            {"tool_match": 1 - ONE},
        ),
        (
            [call("retrieve"), call("retrieve", "error", "fix_arguments", title="Glass Harbour"), DIRECTOR],
            {"parameters": 1 - ONE},
        ),
        ([FILM], {"tool_match": 0.5, "parameters": 0.5, "reflection": 0.5, "answer": 0.9}),
        ([MISS, call("retrieve", "useless", title="Glass Harbour"), DIRECTOR], {}),
        (
            [MISS, call("retrieve", "useful", title="Glass Harbour"), DIRECTOR],
            {"reflection": 1 - ONE},
        ),
    ],
    ids=range(11),
)
def test_each_module_measures_its_own_thing(hotpot, actions, lowered):
    expected = {name: weight * lowered.get(name, 1) for name, weight in WEIGHTS.items()}
    assert parts(play(hotpot(), [*actions, answer("Łódź", "useful")])) == pytest.approx(expected)


def test_credit_and_charges_land_on_the_steps_that_earned_them(hotpot):
    script = [
        # A first try earns half of one of the two needs, and finding the page earns the rest.
        (MISS, {"tool_match": 0.0375}),
        (call("retrieve", "useless", title="Glass Harbour"), {"tool_match": 0.0375, "parameters": 0.075}),
        # The page is judged truly, and fetched again under a `next` that says otherwise.
        (
            call("retrieve", "useful", title="Glass Harbour"),
            {"reflection": 0.1 * (0.5 - ONE), "parameters": -0.15 * ONE},
        ),
        (call("browse", "useless", "switch_tool"), {"tool_match": -0.15 * ONE}),
        (call("retrieve", "error", "switch_tool", title="Kettle Bay"), {}),
        (call("retrieve", "useless", title="Inés Oyarzún"), {"tool_match": 0.075, "parameters": 0.075}),
        # The second page is judged truly, and then no need is open for the call.
        (call("retrieve", "useful", title="Upper Fenn"), {"reflection": 0.05, "tool_match": -0.01}),
        (answer("Łódź", "useful"), {"format": 0.1, "answer": 1, "reflection": -0.1 * (TWO - ONE)}),
    ]
    episode = play(hotpot(max_steps=8), [action for action, _ in script])
    for step, (_, expected) in zip(episode.steps, script, strict=True):
        assert step.rewards == pytest.approx(dict.fromkeys(WEIGHTS, 0) | expected)


def test_a_first_try_earns_only_with_a_tool_that_fits(hotpot):
    assert parts(play(hotpot(), [MISS]))["tool_match"] == 0.0375
    assert parts(play(hotpot(), [call("lookup", keyword="born")]))["tool_match"] == 0


@pytest.mark.parametrize(("mode", "credits"), [("final", [0, 0, 0, 0.1]), ("both", [0, *[0.1 / 3] * 3])])
def test_a_true_review_earns_as_much_as_a_need_that_is_judged_truly(hotpot, mode, credits):
    episode = play(hotpot(reflection=mode), [FILM, DIRECTOR, answer("Łódź", "useful"), review("right")])
    assert [step.rewards["reflection"] for step in episode.steps] == pytest.approx(credits)


@pytest.mark.parametrize(
    ("first", "second", "score"),
    [
        ("Paris", "Łódź town", 0.9),
        ("Łódź town", "Łódź town", 0.9),
        ("Paris", "Łódź", 0.6),
        ("Łódź", "Łódź", 2 / 3),
    ],
)
def test_a_second_answer_keeps_nine_tenths_unless_a_wrong_one_stands(hotpot, first, second, score):
    env = hotpot(reflection="both")
    task = replace(env.tasks[0], answers=("Łódź town",))
    episode = play(env, [FILM, DIRECTOR, answer(first, "useful"), review("wrong"), answer(second)], task)
    assert parts(episode)["answer"] == pytest.approx(score)


def test_retrying_a_bad_argument_is_an_unsuitable_move(hotpot):
    episode = play(hotpot(), [call("retrieve"), call("retrieve", "error", "retry")])
    assert parts(episode)["reflection"] == pytest.approx(-0.1 * ONE)


@pytest.mark.parametrize(("times_needed", "score"), [(2, 0.5), (1, 1 - ONE)])
def test_a_fault_does_not_hide_whether_a_call_was_needed_again(times_needed, score):
    add = Call("add")
    again = parse_action(call("add", "useful", "retry"))
    steps = [
        Step(parse_action(call("add")), results=(CallResult(add, Status.OK, "1", met=(0,)),)),
        Step(again, Due.REFLECTION, (CallResult(add, Status.TIMEOUT, "", fault="timeout"),)),
    ]
    episode = Episode(Task("t", "Add.", ("2",), (Need(add),) * times_needed), steps=steps)
    assert Rubric().scores(episode)["reflection"] == pytest.approx(score)


@pytest.mark.parametrize(("needs", "score"), [((), 1 - ONE), (None, -ONE)])
def test_with_no_needs_an_answer_earns_the_credit_and_with_no_labels_only_charges_apply(hotpot, needs, score):
    env = hotpot()
    task = replace(env.tasks[0], needs=needs)
    scores = env.rubric.scores(play(env, [call("browse"), answer("Łódź", "error")], task))
    assert (scores["tool_match"], scores["reflection"], scores["answer"]) == pytest.approx((score, 0, 1))
    assert scores.get("parameters") == (None if needs is None else 1)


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


def test_an_action_may_hold_one_free_guess_for_each_open_need(hotpot):
    guesses = "".join(
        f'<tool_call>{{"name": "retrieve", "arguments": {{"title": "{n}"}}}}</tool_call>' for n in "abc"
    )
    earned = parts(play(hotpot(), [FILM + guesses]))
    assert (earned["tool_match"], earned["parameters"]) == pytest.approx((0.15 * (0.5 - TWO), 0.075))


def test_echoing_a_guess_through_a_tool_is_no_support(hotpot):
    echoed = play(hotpot(), [call("retrieve", title="Łódź"), answer("Łódź", "useless")])
    assert parts(echoed)["answer"] == parts(play(hotpot(), [answer("Łódź")]))["answer"] == 0.8


def test_a_missing_part_of_an_answer_costs(hotpot):
    env = hotpot()
    several, single = (replace(env.tasks[0], answers=(gold,)) for gold in ("tin and lead", "tin or lead"))
    assert parts(play(env, [answer("tin")], several))["answer"] == 0.2
    assert parts(play(env, [answer("tin")], single))["answer"] == 0.4


def test_binary_credit_is_all_or_nothing(hotpot):
    env = hotpot(rewards={"tool_match": {"binary": True}})
    assert parts(play(env, [FILM, answer("x", "useful")]))["tool_match"] == 0
    assert parts(play(env, [FILM, DIRECTOR, answer("x", "useful")]))["tool_match"] == 0.15


def test_a_module_of_the_users_own_plugs_in(hotpot):
    env = hotpot(rewards={"brief": {"function": f"{__file__}:brief", "weight": 0.02}})
    assert [step.rewards["brief"] for step in play(env, [FILM, answer("x")]).steps] == [0.02, -0.01]


def test_a_module_of_the_users_own_may_charge(hotpot):
    assert parts(play(hotpot(rewards={"mine": {"function": lambda _: -1}}), [FILM]))["mine"] == -0.1


@pytest.mark.parametrize(
    "function", [lambda _: 1 / 0, lambda _: math.nan, lambda _: 1.5, lambda _: -1.5, lambda _: "1"]
)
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
    episode = Episode(Task("t", "How many?"), steps=[answer], reflection="final")
    assert "answer" not in Rubric().scores(episode)
    for verdict in ("right", "wrong"):
        review = Step(replace(answer.action, reflection=Reflection(verdict)), due=Due.REVIEW)
        assert Rubric().scores(replace(episode, steps=[answer, review]))["reflection"] == 1


def test_throwing_a_first_answer_away_earns_no_credit_for_its_review(hotpot):
    env = hotpot(reflection="final")
    thrown, mended = (play(env, [answer("x"), review("wrong"), answer(last)]) for last in ("Paris", "Łódź"))
    assert (parts(thrown)["reflection"], parts(mended)["reflection"]) == (0, 0.1)


def test_the_oracle_tries_once_where_no_need_can_be_met(hotpot):
    env = hotpot()
    task = replace(env.tasks[0], needs=(page_need("Atlantis", "Atlantis"),))
    tried = play(env, [call("search", query="Mu"), answer("Łódź", "useless")], task)
    assert OraclePolicy().play(env, [task])[0].episode.total_reward == pytest.approx(tried.total_reward)
    assert parts(tried)["tool_match"] == 0.075
