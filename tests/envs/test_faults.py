from collections import Counter

import pytest

from reflectgym import Status, Stop
from reflectgym.envs import make_env
from reflectgym.evaluation.scores import score_episodes
from reflectgym.policies import OraclePolicy
from tests.helpers import answer, call, parts, play

FILM = {"title": "Glass Harbour"}


def oracle_episodes(**faults):
    env = make_env("toolworld", split="test", hops=[1, 2, 3], faults={"rate": 0.3, **faults})
    return [rollout.episode for rollout in OraclePolicy().play(env, env.tasks)]


def first_faulted(hotpot, kind):
    """An environment where the first retrieve meets this fault and the second doesn't."""
    envs = (hotpot(faults={"rate": 0.5, "kinds": [kind], "seed": seed}) for seed in range(50))
    twice = [call("retrieve", **FILM)] * 2
    return next(env for env in envs if [r.fault for r in play(env, twice).results] == [kind, None])


def test_the_oracle_recovers_from_every_kind_of_fault_at_no_cost():
    episodes = oracle_episodes()
    kinds = Counter(result.fault for episode in episodes for result in episode.results)
    assert set(kinds) == {None, "timeout", "rate_limit", "empty", "irrelevant", "down"}
    assert 1 - kinds[None] / kinds.total() == pytest.approx(0.3, abs=0.04)
    metrics = score_episodes(episodes, [])["metrics"]
    assert [
        metrics[name] for name in ("success", "needs_met", "recovery_rate", "verdict_balanced_accuracy")
    ] == [1] * 4
    assert metrics["repeated_call_rate"] == 0
    assert {round(episode.total_reward, 9) for episode in episodes} == {1.5}


def test_a_seed_fixes_the_faults():
    assert oracle_episodes(seed=1) == oracle_episodes(seed=1) != oracle_episodes(seed=2)


def test_faults_follow_the_attempt_and_not_the_path(hotpot):
    env = first_faulted(hotpot, "timeout")
    results = play(env, [call("search", query="eels"), "?", *[call("retrieve", title="Other")] * 2]).results
    assert [result.fault for result in results[1:]] == ["timeout", None]


def test_a_faulted_step_is_free(hotpot):
    env = first_faulted(hotpot, "rate_limit")
    observations = [step.observation for step in play(env, [call("retrieve", **FILM)] * 2).steps]
    assert [text.split()[-1] for text in observations] == ["6", "5"]


def test_an_episode_ends_even_when_every_call_faults(hotpot):
    assert play(hotpot(faults={"rate": 1}), [call("retrieve", **FILM)] * 40).stop in (
        Stop.LOOP,
        Stop.STEP_LIMIT,
    )


def test_a_tool_stays_down_and_only_where_another_can_do_its_job(hotpot):
    env = hotpot(faults={"rate": 1, "kinds": ["down"]})
    results = play(env, [*[call("retrieve", **FILM)] * 2, call("search", query="Glass Harbour")]).results
    assert [result.status for result in results] == [Status.UNAVAILABLE, Status.UNAVAILABLE, Status.OK]
    assert [result.wasted for result in results] == [False, True, False]


@pytest.mark.parametrize("kind", ["empty", "irrelevant"])
def test_any_sensible_move_suits_a_fault_that_looks_like_a_result(hotpot, kind):
    env = first_faulted(hotpot, kind)
    moves = [
        call("retrieve", "useless", "retry", **FILM),
        call("retrieve", "useless", "fix_arguments", title="Glass"),
        call("search", "useless", "switch_tool", query="Glass"),
    ]
    assert [parts(play(env, [call("retrieve", **FILM), move]))["reflection"] for move in moves] == [0] * 3


def test_giving_up_after_a_fault_is_no_recovery(hotpot):
    env = first_faulted(hotpot, "timeout")
    assert play(env, [call("retrieve", **FILM), answer("Łódź", "error")]).metrics["recovery_rate"] == 0
    assert "recovery_rate" not in play(env, [answer("Łódź")]).metrics
