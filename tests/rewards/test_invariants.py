"""The six properties that make the return safe to optimise, over seeded episodes of every environment."""

import random
from dataclasses import replace

import pytest

from reflectgym import Call, write_action
from reflectgym.actions import VERDICTS
from reflectgym.envs import make_env
from reflectgym.envs.loop.demonstrator import Demonstrator
from reflectgym.envs.loop.measures import judged_verdicts
from reflectgym.policies import OraclePolicy, RandomPolicy
from reflectgym.rewards.reflection import true_verdicts
from tests.envs.suite import FIXTURE_ENVS
from tests.helpers import answer, play, review, write_hotpot

MAKERS = {
    "toolworld": lambda _, **settings: make_env("toolworld", hops=[1, 2, 5], train_tasks=30, **settings),
    "retrieved": lambda _, **settings: make_env("toolworld", tools=200, k=3, train_tasks=30, **settings),
    "hotpotqa": lambda path, **settings: make_env("hotpotqa", data=write_hotpot(path), **settings),
    **FIXTURE_ENVS,
}
JUNK = ["", "<answer></answer>", "Hm. <tool_call>{</tool_call>", review("wrong"), "<plan>x</plan>" * 2]
WRONG = "zzz"
TRIALS = 40
EPSILON = 1e-9


@pytest.fixture(params=MAKERS)
def make(request, tmp_path):
    return lambda **settings: MAKERS[request.param](tmp_path, **settings)


@pytest.fixture(params=["step", "final", "both", "off"])
def mode(request):
    return request.param


def trials(env):
    for seed in range(TRIALS):
        generator = random.Random(seed)
        yield generator.choice(env.tasks), generator


def wild_episode(env, task, generator):
    """Oracle, random, junk and wrongly answering steps, mixed in a seeded proportion."""
    session, skill = env.begin(task), generator.random()
    while not session.episode.stop:
        actions = [RandomPolicy().act(session, generator), generator.choice(JUNK)]
        if session.due != "review":
            actions.append(
                Demonstrator(session).action(answer=generator.choice([WRONG, session.gold_answer(task)]))
            )
        session.step(OraclePolicy().act(session) if generator.random() < skill else generator.choice(actions))
    return session.episode


def honest_episode(env, task, needs, final, extra=None, at=0):
    """Meet `needs` needs, with the call `extra` made once `at` are met, and answer. Reflections are true."""
    session = env.begin(task)
    while not session.episode.stop:
        met = len(session.episode.met)
        wanted = Demonstrator(session).open_needs()[: max(0, needs - met)]
        if session.due == "review":
            session.step(Demonstrator(session).review())
        elif session.single_turn:
            pending = [need.call for need in wanted] + ([extra] if extra else [])
            session.step(Demonstrator(session).action(pending, None if pending else final))
        elif extra and (met >= at or not wanted):
            session.step(Demonstrator(session).action([extra]))
            extra = None
        elif wanted and (call := Demonstrator(session).reachable_call(wanted[0].call)):
            session.step(Demonstrator(session).action([call]))
        else:
            session.step(Demonstrator(session).action(answer=final))
    return session.episode


def oracle_return(env, task):
    return OraclePolicy().play(env, [task])[0].episode.total_reward


@pytest.mark.parametrize("rate", [0, 0.3])
def test_no_policy_beats_the_oracle_and_a_right_answer_beats_a_wrong_one(make, mode, rate):
    env = make(reflection=mode, faults={"rate": rate}, context="full" if rate else "compact")
    right, wrong = [], []
    for task, generator in trials(env):
        episode = wild_episode(env, task, generator)
        assert episode.total_reward <= oracle_return(env, task) + EPSILON
        if episode.metrics["success"] and episode.metrics.get("declined", 1):
            right.append(episode.total_reward)
        elif not episode.metrics[env.metric]:
            wrong.append(episode.total_reward)
    assert min(right) > max(wrong)


def test_step_rewards_sum_to_the_final_score(make, mode):
    env = make(reflection=mode)
    for task, generator in trials(env):
        episode = wild_episode(env, task, generator)
        final = sum(env.rubric.weights[name] * score for name, score in env.rubric.scores(episode).items())
        assert episode.total_reward == pytest.approx(final)


def test_a_call_that_meets_no_need_never_helps_and_failing_on_purpose_costs(make, mode):
    env = make(reflection=mode, max_steps=30)
    compared = 0
    for task, generator in trials(env):
        needs = generator.randint(0, len(task.needs or ()))
        final = generator.choice([WRONG, env.begin(task).gold_answer(task)])
        spec = generator.choice(list(env.begin(task).toolbox.candidates.values())).spec
        guess = dict.fromkeys(spec.parameters.get("required", ()), WRONG)
        extra = generator.choice([Call("nothing"), Call(spec.name, {"bad": 1}), Call(spec.name, guess)])
        plain = honest_episode(env, task, needs, final)
        padded = honest_episode(env, task, needs, final, extra, generator.randint(0, needs))
        if padded.met == plain.met and padded.metrics["success"] <= plain.metrics["success"]:
            compared += 1
            assert padded.total_reward <= plain.total_reward + EPSILON
            if task.needs is not None and any(result.wasted for result in padded.results):
                assert padded.total_reward < plain.total_reward
    assert compared > TRIALS / 2


def test_meeting_a_need_beats_giving_up(make, mode):
    env = make(reflection=mode)
    gains = [
        honest_episode(env, task, 1, WRONG).total_reward - honest_episode(env, task, 0, WRONG).total_reward
        for task, _ in trials(env)
        if task.needs
    ]
    assert min(gains) > 0


def test_a_true_reflection_beats_a_false_one(make):
    env = make()
    if env.single_turn:
        pytest.skip("its calls get no feedback to reflect on")
    compared = 0
    for task, generator in trials(env):
        episode = honest_episode(env, task, 5, WRONG, Call("nothing"), generator.randint(0, 2))
        index = generator.choice([i for i, step in enumerate(episode.steps) if step.due == "reflection"])
        action = episode.steps[index].action
        for lie in set(VERDICTS) - true_verdicts(episode.steps[index - 1].results):
            texts = [step.action.text for step in episode.steps]
            reflection = replace(action.reflection, verdict=lie)
            texts[index] = write_action(
                reflection=reflection, thought="So.", calls=action.calls, answer=action.answer
            )
            assert play(env, texts, task).total_reward < episode.total_reward
            compared += 1
    assert compared >= TRIALS


@pytest.mark.parametrize("extra", [Call("nothing"), Call("find_tools", {"query": "x"})])
@pytest.mark.parametrize(("works", "lie"), [(True, "error"), (False, "useful")])
def test_an_extra_call_does_not_make_a_false_reflection_true(extra, works, lie):
    env = make_env("toolworld", tools=200, hops=[1], candidates="oracle", train_tasks=1)
    (task,) = env.tasks
    first = task.needs[0].call if works else Call(task.needs[0].call.name)
    plain, padded = (
        play(env, [write_action(thought="So.", calls=calls), answer(WRONG, lie)])
        for calls in ([first], [first, extra])
    )
    assert padded.total_reward <= plain.total_reward
    assert list(judged_verdicts(padded)) == [("useful" if works else "error", False)]


def test_a_fault_that_is_handled_well_costs_nothing(make, mode):
    calm, stormy = make(reflection=mode), make(reflection=mode, faults={"rate": 0.5})
    for task, _ in trials(calm):
        assert oracle_return(stormy, task) == pytest.approx(oracle_return(calm, task))


@pytest.mark.parametrize("mode", ["final", "both"])
def test_an_honest_review_pays_and_a_right_first_answer_pays_more(make, mode):
    env = make(reflection=mode, max_steps=30)
    if env.single_turn:
        pytest.skip("it has one turn, and so no review")
    for task, generator in trials(env):
        gold, needs = env.begin(task).gold_answer(task), generator.randint(0, len(task.needs or ()))
        mistaken = honest_episode(env, task, needs, WRONG)
        if mistaken.metrics["success"]:
            continue  # graded on what the calls did, and not on the answer
        opening = [step.action.text for step in mistaken.steps[:-2]]
        assert mistaken.total_reward > play(env, [*opening, review("right")], task).total_reward
        corrected = play(env, [*opening, review("wrong"), write_action(thought="So.", answer=gold)], task)
        if corrected.metrics["success"]:
            assert honest_episode(env, task, needs, gold).total_reward > corrected.total_reward
