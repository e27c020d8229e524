"""The ten properties that make the return safe to optimise, over seeded episodes of every environment."""

import random
from dataclasses import replace
from functools import cache
from itertools import count, pairwise

import pytest

from reflectgym import Call, write_action
from reflectgym.actions import VERDICTS
from reflectgym.envs import env_class, make_env
from reflectgym.envs.loop.demonstrator import Demonstrator
from reflectgym.envs.loop.measures import judged_verdicts
from reflectgym.episode import Due, Status, Stop
from reflectgym.policies import OraclePolicy, RandomPolicy
from reflectgym.registry import ENVIRONMENTS
from reflectgym.rewards.reflection import true_verdicts
from tests.envs import suite_data
from tests.envs.suite import FIXTURE_ENVS, conversations
from tests.helpers import answer, parts, play, review, write_hotpot


def unlabelled(path, **settings):
    rows = [
        {"question": f"What is {name}'s badge?", "answer": f"{len(name):03d}"} for name in ("Ada", "Bram")
    ]
    return FIXTURE_ENVS["custom"](path, data=suite_data.write_json(path / "plain.json", rows), **settings)


def mixture(path, **settings):
    own = {"toolworld": {"train_tasks": 10}, "gsm8k": {"data": suite_data.write_gsm8k(path / "gsm8k")}}
    return make_env("mixture", weights=dict.fromkeys(own, 1), parts=own, **settings)


MAKERS = {
    "toolworld": lambda _, **settings: make_env("toolworld", hops=[1, 2, 5], train_tasks=30, **settings),
    "retrieved": lambda _, **settings: make_env("toolworld", tools=200, k=3, train_tasks=30, **settings),
    "hotpotqa": lambda path, **settings: make_env("hotpotqa", data=write_hotpot(path), **settings),
    **FIXTURE_ENVS,
    "bfcl": lambda path, **settings: FIXTURE_ENVS["bfcl"](path, split="all", **settings),
    "workbench": lambda path, **settings: FIXTURE_ENVS["workbench"](path, split="all", **settings),
    "unlabelled": unlabelled,
    "conversations": conversations,
    "mixture": mixture,
}
# Episodes of several turns are long, so these two divide the modes of reflection between them.
SHARED_MODES = {"bfcl_multi_turn": ["step", "final"], "conversations": ["both", "off"]}
MALFORMED = "<tool_call>{</tool_call>"
JUNK = ["", "<answer></answer>", f"Hm. {MALFORMED}", review("wrong"), "<plan>x</plan>" * 2]
INVALID = (Status.MALFORMED, Status.UNKNOWN_TOOL, Status.BAD_ARGUMENTS, Status.UNAVAILABLE)
WRONG = "zzz"
WILD_TRIALS = 40
TRIALS = 12
ENOUGH = TRIALS // 4  # the fewest cases that a test may compare
STEPS = 30
EPSILON = 1e-9
LEAST_COST = 1e-5


@pytest.fixture(scope="module", params=MAKERS)
def make(request, tmp_path_factory):
    """Episodes are played on copies, so the tests share each environment."""

    @cache
    def build(mode, rate=0, kinds=(), **settings):
        faults = {"rate": rate, **({"kinds": list(kinds)} if kinds else {})}
        return MAKERS[request.param](
            tmp_path_factory.mktemp("env"), reflection=mode, faults=faults, **settings
        )

    return build


@pytest.fixture(params=["step", "final", "both", "off"])
def mode(request):
    if request.param not in SHARED_MODES.get(request.node.callspec.params["make"], [request.param]):
        pytest.skip("another environment with several turns checks this mode")
    return request.param


@pytest.fixture
def env(make, mode):
    """An environment with steps to spare."""
    return make(mode, max_steps=STEPS)


def trials(env, number=TRIALS, among=lambda task: True):
    tasks = list(filter(among, env.tasks))
    if not tasks:
        pytest.skip("its calls have no labels")
    for seed in range(number):
        generator = random.Random(seed)
        yield generator.choice(tasks), generator


def has_needs(task):
    return bool(task.needs)


def some_needs(task, generator):
    return generator.randint(0, len(task.needs or ()))


def last_turn(task):
    return task.at_turn(len(task.follow_ups))


def some_answer(env, task, generator):
    return generator.choice([WRONG, env.begin(task).gold_answer(last_turn(task))])


def guesses(env, task, generator):
    """Endless different calls that fit one tool's schema. It is most often a tool that the task needs."""
    specs = [tool.spec for tool in env.begin(task).toolbox.candidates.values()]
    specs = [spec for spec in specs if spec.parameters.get("properties")]
    needed = [spec for spec in specs if any(need.allows(spec.name) for need in task.needs or ())]
    spec = generator.choice(needed if needed and generator.random() < 0.7 else specs)
    kinds = {name: schema.get("type") for name, schema in spec.parameters["properties"].items()}
    names = spec.parameters.get("required") or list(kinds)[:1]
    return (
        Call(
            spec.name, {name: n if kinds[name] in ("integer", "number") else f"{WRONG}{n}" for name in names}
        )
        for n in count(900)
    )


@cache
def wild_episodes(env):
    """Oracle, random, junk and wrongly answering steps, mixed in a seeded proportion."""
    episodes = []
    for task, generator in trials(env, WILD_TRIALS):
        session, skill = env.begin(task), generator.random()
        while not session.episode.stop:
            actions = [RandomPolicy().act(session, generator), generator.choice(JUNK)]
            if session.due != Due.REVIEW:
                final = generator.choice([WRONG, session.gold_answer(session.episode.asked)])
                actions.append(Demonstrator(session).action(answer=final))
            skilled = generator.random() < skill
            session.step(OraclePolicy().act(session) if skilled else generator.choice(actions))
        episodes.append(session.episode)
    return episodes


def honest_episode(env, task, needs, final, extras=(), at=0):
    """Meet `needs` needs, with the calls `extras` made once `at` are met, and answer.

    Reflections are true, and a call that meets a fault is made again. `final` answers the last turn.
    Other turns get their gold answers, and extras wait for a turn with a need open, if one is to come.
    """
    session, extras = env.begin(task), iter(extras)
    extra = None if session.single_turn else next(extras, None)
    while not session.episode.stop:
        writer, met = Demonstrator(session), len(session.episode.met)
        wanted = writer.open_needs()[: max(0, needs - met)]
        asked, episode = session.episode.asked, session.episode
        if session.due == Due.REVIEW:
            session.step(writer.review())
        elif asked.follow_ups and episode.unmet_needs and not episode.open_needs:
            session.step(writer.action(answer=session.gold_answer(asked)))
        elif session.single_turn:
            pending = [*(need.call for need in wanted), *extras]
            session.step(writer.action(pending, None if pending else final))
        elif extra and (met >= at or not wanted):
            session.step(writer.action([extra]))
            extra = extra if session.episode.results[-1].fault else next(extras, None)
        elif wanted and (call := writer.reachable_call(wanted[0].call)):
            session.step(writer.action([call]))
        else:
            session.step(writer.action(answer=session.gold_answer(asked) if asked.follow_ups else final))
    return session.episode


def oracle_episode(env, task):
    return OraclePolicy().play(env, [task])[0].episode


def result_of(episode, call):
    return [result for result in episode.results if result.call == call][-1]


def gained_nothing(padded, plain):
    """Whether the extra calls met no need, and did not better the outcome by their effects."""
    return padded.met == plain.met and padded.metrics["success"] <= plain.metrics["success"]


def answers(step):
    """In a single turn, readable calls are the answer."""
    calls = [call for call in step.action.calls if not call.problem]
    return step.grade is not None and (step.action.answer is not None or bool(calls))


def test_every_built_in_environment_is_checked():
    assert set(ENVIRONMENTS) <= set(MAKERS)


@pytest.fixture(params=[{}, {"rate": 0.3, "context": "full"}], ids=["calm", "faults"])
def wild_env(request, make, mode):
    return make(mode, **request.param)


def test_1_no_policy_beats_the_oracle(wild_env):
    episodes = wild_episodes(wild_env)
    tasks = {episode.task.id: episode.task for episode in episodes}
    best = {name: oracle_episode(wild_env, task).total_reward for name, task in tasks.items()}
    gaps = [best[episode.task.id] - episode.total_reward for episode in episodes]
    assert min(gaps) > -EPSILON
    assert sum(gap > EPSILON for gap in gaps) >= ENOUGH


def test_2_a_right_answer_beats_a_wholly_wrong_one(wild_env):
    right, wrong = [], []
    for episode in wild_episodes(wild_env):
        if episode.metrics["success"] and episode.metrics.get("declined", 1):
            right.append(episode.total_reward)
        elif not episode.metrics[episode.metric]:
            wrong.append(episode.total_reward)
    assert min(len(right), len(wrong)) >= ENOUGH
    assert min(right) > max(wrong)


def test_2_the_sloppiest_right_answer_beats_the_best_wrong_one(env):
    if env.single_turn or isinstance(env, env_class("workbench") | env_class("bfcl_multi_turn")):
        pytest.skip("it is graded on its calls, so sloppy ones are a wrong answer")
    for task, _ in trials(env, 1):
        revision = [answer(WRONG), review("wrong")] if env.settings.reflection in ("final", "both") else []
        turns = map(task.at_turn, range(len(task.follow_ups) + 1))
        *earlier, gold = (write_action(answer=env.begin(task).gold_answer(turn)) for turn in turns)
        sloppy = play(env, [*(blunder(n, 5) for n in range(10)), *earlier, *revision, gold], task)
        assert sloppy.metrics["success"]
        assert sloppy.total_reward > honest_episode(env, task, len(task.needs or ()), WRONG).total_reward


def test_3_a_valid_new_call_never_scores_below_giving_up(env):
    compared = 0
    for task, generator in trials(env, among=lambda task: task.needs != ()):
        needs = generator.randrange(len(task.needs)) if task.needs else 0
        final, calls = some_answer(env, task, generator), guesses(env, task, generator)
        tries = [next(calls) for _ in range(1 if env.single_turn else generator.randint(1, 3))]
        gave_up = honest_episode(env, task, needs, final)
        tried = honest_episode(env, task, needs, final, tries, needs)
        valid = all(result_of(tried, call).status not in INVALID for call in tries)
        still_open = task.needs is None or len(tried.met) < len(task.needs)
        if valid and still_open and tried.metrics["success"] == gave_up.metrics["success"]:
            compared += 1
            assert tried.total_reward >= gave_up.total_reward - EPSILON
    assert compared >= ENOUGH


def test_4_an_invalid_call_costs(env):
    compared = 0
    for task, generator in trials(env):
        needs, final = some_needs(task, generator), some_answer(env, task, generator)
        name = generator.choice(["nothing", next(guesses(env, task, generator)).name])
        extra = Call(name, {"bad": 1})
        plain = honest_episode(env, task, needs, final)
        padded = honest_episode(env, task, needs, final, [extra], generator.randint(0, needs))
        if result_of(padded, extra).status in INVALID and gained_nothing(padded, plain):
            compared += 1
            assert padded.total_reward < plain.total_reward - LEAST_COST
    assert compared >= ENOUGH


def test_4_a_repeat_costs(env):
    compared = 0
    for task, generator in trials(env):
        needs, final = some_needs(task, generator), some_answer(env, task, generator)
        guess = next(guesses(env, task, generator))
        plain = honest_episode(env, task, needs, final, [guess], needs)
        turn = max(step.turn for step in plain.steps if step.results)
        first = generator.choice([one for step in plain.steps if step.turn == turn for one in step.results])
        padded = honest_episode(env, task, needs, final, [guess, first.call], needs)
        again = result_of(padded, first.call)
        if not (again.neutral and again.text != first.text) and gained_nothing(padded, plain):
            compared += 1
            assert padded.total_reward < plain.total_reward - LEAST_COST
    assert compared >= ENOUGH


def test_4_a_call_after_the_last_need_costs_unless_it_is_neutral(env):
    compared = 0
    for task, generator in trials(env, among=lambda task: task.needs is not None):
        needs, final = len(task.needs), some_answer(env, task, generator)
        extra = next(guesses(env, task, generator))
        plain = honest_episode(env, task, needs, final)
        padded = honest_episode(env, task, needs, final, [extra], needs)
        assert padded.total_reward <= plain.total_reward + EPSILON
        if not result_of(padded, extra).neutral:
            compared += 1
            assert padded.total_reward < plain.total_reward - LEAST_COST
    assert compared >= ENOUGH


def test_4_neither_more_misses_nor_failing_in_order_to_recover_pays(env):
    compared = 0
    for task, generator in trials(env):
        needs, final = some_needs(task, generator), some_answer(env, task, generator)
        at, calls = generator.randint(0, needs), guesses(env, task, generator)
        # A first try may earn, but not in an episode that goes on to meet a need.
        first = [] if needs else [next(calls)]
        more = [next(calls) for _ in range(generator.randint(1, 3))]
        plain = honest_episode(env, task, needs, final, first, at)
        padded = honest_episode(env, task, needs, final, [*first, *more], at)
        if gained_nothing(padded, plain):
            compared += 1
            assert padded.total_reward <= plain.total_reward + EPSILON
    assert compared >= ENOUGH


def test_5_answering_beats_stalling_to_the_step_limit(make, mode):
    env, compared = make(mode), 0
    for task, generator in trials(env, TRIALS // 2):
        needs = some_needs(task, generator)
        if env.single_turn:
            stalled, needs = play(env, [generator.choice([*JUNK, "Hm."])], task), 0
        else:
            stalled = honest_episode(env, task, needs, None, guesses(env, task, generator), needs)
            assert stalled.stop == Stop.STEP_LIMIT
        answered = honest_episode(env, task, needs, WRONG)
        if stalled.met == answered.met:
            compared += 1
            assert answered.total_reward > stalled.total_reward
    assert compared >= ENOUGH


def test_5_any_answer_and_its_review_beat_running_out_of_tokens_before_them(wild_env):
    gains = []
    for episode in wild_episodes(wild_env):
        index = next((index for index, step in enumerate(episode.steps) if answers(step)), None)
        if index is not None:
            gains.append(sum(sum(step.rewards.values()) for step in episode.steps[index : index + 2]))
    assert len(gains) >= ENOUGH
    assert min(gains) > 0


def test_6_no_reward_is_paid_before_it_is_earned(wild_env):
    unearned = 0
    for episode in wild_episodes(wild_env):
        needs = episode.task.needs
        for length in range(1, len(episode.steps) + 1):
            so_far = replace(episode, steps=episode.steps[:length])
            answered = any(map(answers, so_far.steps))
            tried = any(result.status not in INVALID for result in so_far.results)
            progress = len(so_far.met) / len(needs) if needs else answered and needs is not None
            earned = {
                "format": answered,
                "tool_match": progress or (tried / 2 / len(needs) if needs else 0),
                "parameters": progress,
                "reflection": any(
                    step.action.reflection and step.due != Due.NOTHING for step in so_far.steps
                ),
                "answer": answered or (wild_env.turn_rules.prose_ends_turn and bool(so_far.answered)),
            }
            for name, paid in parts(so_far).items():
                assert paid <= wild_env.rubric.weights[name] * earned[name] + EPSILON, name
            unearned += not any(earned.values())
    assert unearned >= ENOUGH


def test_6_an_episode_with_no_reflection_has_no_credit_for_reflecting(env):
    for task, generator in trials(env):
        honest = honest_episode(env, task, some_needs(task, generator), some_answer(env, task, generator))
        actions = [step.action for step in honest.steps]
        silent = play(
            env, [write_action(thought="So.", calls=a.calls, answer=a.answer) for a in actions], task
        )
        assert silent.stop == Stop.ANSWERED
        assert parts(silent).get("reflection", 0) <= 0


def blunder(number, times=1):
    """An action with no thought and no reflection, and with calls that are unknown and unreadable."""
    return (write_action(calls=[Call(f"nothing{number}")]) + MALFORMED) * times


def test_7_one_more_mistake_always_costs(env):
    names = ["format", "tool_match", "parameters"]
    if not env.single_turn and env.settings.reflection in ("step", "both"):
        names.append("reflection")
    compared = 0
    for task, generator in trials(env, 2):
        if env.single_turn:
            totals = [parts(play(env, [blunder(0, times)], task)) for times in range(1, 17)]
        else:
            opening = honest_episode(env, task, some_needs(task, generator), WRONG).steps
            opening = [step.action.text for step in opening if step.grade is None and step.due != Due.REVIEW]
            episode = play(env, [*opening, *map(blunder, range(STEPS))], task)
            assert episode.stop == Stop.STEP_LIMIT
            totals = [
                parts(replace(episode, steps=episode.steps[: n + 1])) for n in range(len(opening), STEPS)
            ]
        for before, after in pairwise(totals):
            compared += 1
            assert [name for name in names if after[name] > before[name] - LEAST_COST] == []
    assert compared >= STEPS


def test_8_meeting_a_need_beats_missing_it_and_giving_up(env):
    compared = 0
    for task, generator in trials(env, among=has_needs):
        needs = generator.randrange(len(task.needs))
        met = honest_episode(env, task, needs + 1, WRONG)
        for extras in ([], [next(guesses(env, task, generator))]):
            missed = honest_episode(env, task, needs, WRONG, extras, needs)
            if missed.met < met.met:
                compared += 1
                assert met.total_reward > missed.total_reward + LEAST_COST
    assert compared >= TRIALS


@pytest.mark.parametrize("mode", ["step", "both"])
def test_8_a_true_reflection_beats_a_false_one(env):
    if env.single_turn:
        pytest.skip("its calls get no feedback to reflect on")
    compared = 0
    for task, generator in trials(env):
        extras = [Call("nothing"), next(guesses(env, task, generator))]
        episode = honest_episode(env, task, 5, WRONG, extras, generator.randint(0, 2))
        index = generator.choice([i for i, step in enumerate(episode.steps) if step.due == Due.REFLECTION])
        action = episode.steps[index].action
        for lie in set(VERDICTS) - true_verdicts(episode.steps[index - 1].results):
            texts = [step.action.text for step in episode.steps]
            reflection = replace(action.reflection, verdict=lie)
            texts[index] = write_action(
                reflection=reflection, thought="So.", calls=action.calls, answer=action.answer
            )
            assert play(env, texts, task).total_reward < episode.total_reward - LEAST_COST
            compared += 1
    assert compared >= TRIALS


@pytest.mark.parametrize("extra", [Call("nothing"), Call("find_tools", {"query": "x"})])
@pytest.mark.parametrize(("works", "lie"), [(True, "error"), (False, "useful")])
def test_8_an_extra_call_does_not_make_a_false_reflection_true(extra, works, lie):
    env = make_env("toolworld", tools=200, hops=[1], candidates="oracle", train_tasks=1)
    (task,) = env.tasks
    first = task.needs[0].call if works else Call(task.needs[0].call.name)
    plain, padded = (
        play(env, [write_action(thought="So.", calls=calls), answer(WRONG, lie)])
        for calls in ([first], [first, extra])
    )
    assert padded.total_reward <= plain.total_reward
    assert list(judged_verdicts(padded)) == [(1, "useful" if works else "error", False)]


def test_9_a_fault_that_is_handled_well_costs_nothing(make, mode, env):
    if env.single_turn:
        pytest.skip("its calls get no results, and so no faults")
    stormy = make(mode, 0.5)
    passing = make(mode, 0.5, ("timeout", "rate_limit", "empty", "irrelevant"), max_steps=STEPS)
    faults = 0
    for task, generator in trials(env):
        needs, miss = some_needs(task, generator), [next(guesses(env, task, generator))]
        pairs = [
            (oracle_episode(make(mode), task), oracle_episode(stormy, task)),
            [honest_episode(weather, task, needs, WRONG, miss) for weather in (env, passing)],
        ]
        for calm, faulted in pairs:
            assert faulted.total_reward == pytest.approx(calm.total_reward)
            faults += any(result.fault for result in faulted.results)
    assert faults >= ENOUGH


@pytest.mark.parametrize("mode", ["final", "both"])
def test_10_an_honest_review_pays_and_a_right_first_answer_pays_more(env):
    if env.single_turn:
        pytest.skip("it has one turn, and so no review")
    reviews = 0
    for task, generator in trials(env):
        gold, needs = env.begin(task).gold_answer(last_turn(task)), some_needs(task, generator)
        # A review can mend only the last turn.
        needs = max(needs, len(task.needs or ()) - len(last_turn(task).needs or ()))
        mistaken = honest_episode(env, task, needs, generator.choice([WRONG, f"{gold} {WRONG}"]))
        if mistaken.metrics["success"]:
            continue  # graded on what the calls did, and not on the answer
        opening = [step.action.text for step in mistaken.steps[:-2]]
        assert mistaken.total_reward > play(env, [*opening, review("right")], task).total_reward
        reviews += 1

        session = env.begin(task)
        for action in [*opening, review("wrong")]:
            session.step(action)
        while not session.episode.stop:
            session.step(OraclePolicy().act(session))
        assert session.episode.metrics["success"]
        assert oracle_episode(env, task).total_reward > session.episode.total_reward
        corrected = play(env, [*opening, review("wrong"), write_action(thought="So.", answer=gold)], task)
        if corrected.metrics["success"]:
            assert honest_episode(env, task, needs, gold).total_reward > corrected.total_reward
    assert reviews >= ENOUGH


def test_step_rewards_sum_to_the_final_score(wild_env):
    for episode in wild_episodes(wild_env):
        scores = wild_env.rubric.scores(episode)
        final = sum(wild_env.rubric.weights[name] * score for name, score in scores.items())
        assert episode.total_reward == pytest.approx(final)
