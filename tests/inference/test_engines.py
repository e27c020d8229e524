"""The interface between a policy and whatever samples its tokens."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import pytest

from reflectgym import Stop
from reflectgym.envs import make_env
from reflectgym.envs.loop import catalog
from reflectgym.inference.engines import Engine, programs
from reflectgym.inference.engines.builtin import BuiltinEngine
from reflectgym.inference.settings import InferenceSettings, VllmSettings
from reflectgym.inference.tokens import Segment
from reflectgym.policies.local import load_policy
from reflectgym.policies.rollout import RolloutStore
from reflectgym.policies.settings import PolicySettings
from tests import vllm_stand_in
from tests.helpers import answer
from tests.models import assert_sampled_from, random_policy, save_random_model


class Repeating(Engine):
    def __init__(self, ids):
        self.ids = ids

    def run(self, programs, seeds, on_done):
        for index, program in enumerate(programs):
            for segment in program:
                segment.sampled, segment.logprobs = list(self.ids), [0.0] * len(self.ids)
            on_done(index)


def test_a_policy_plays_with_any_engine_and_the_original_keeps_its_own():
    env, policy = make_env("toolworld", tools=5, train_tasks=2), random_policy()
    ids = policy.chat.reply(answer("42"))
    rollouts = policy.with_engine(Repeating(ids)).play(env, env.tasks)
    assert [[segment.sampled for segment in one.segments] for one in rollouts] == [[ids], [ids]]
    assert {one.episode.stop for one in rollouts} == {Stop.ANSWERED}
    assert isinstance(policy.engine, BuiltinEngine)


def test_the_built_in_engine_needs_only_token_ids():
    segments, ended = [Segment([5, 6, 7]), Segment([8] * 9)], []
    engine = BuiltinEngine(random_policy().model, InferenceSettings(max_action_tokens=4), set(), 11)
    engine.run([(one for one in [segment]) for segment in segments], [0, 1], ended.append)
    assert [(len(one.sampled), len(one.logprobs), one.cut) for one in segments] == [
        (4, 4, True),
        (2, 2, True),
    ]
    assert ended == [1, 0]


def test_a_recurrent_model_keeps_its_state_through_an_observation():
    env = make_env("toolworld", tools=5, train_tasks=1, max_steps=2)
    policy = random_policy("jamba", temperature=1)
    (rollout,) = policy.play(env, env.tasks)
    assert len(rollout.segments) == 2
    assert_sampled_from(policy, [rollout], 1)


def test_a_policys_settings_start_with_its_name_and_hold_those_of_inference():
    own, shared = ([one.name for one in fields(kind)] for kind in (PolicySettings, InferenceSettings))
    assert own[: 1 + len(shared)] == ["name", *shared]


@pytest.mark.parametrize("engine", ["builtin", "transformers", "vllm", "vllm server"])
def test_other_episodes_finish_while_one_waits_for_a_tool(tmp_path, monkeypatch, engine):
    env, folder = make_env("toolworld", tools=5, train_tasks=4, max_steps=3), save_random_model(tmp_path)
    vllm_stand_in.install(monkeypatch, folder)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    settings = PolicySettings(max_action_tokens=3, batch_size=2, device="cpu")
    policy, others_done, step = load_policy(str(folder), settings), threading.Event(), type(env).step
    expected = [one.sequence() for one in policy.play(env, env.tasks)]

    def slow(self, action):
        if self.episode.task is env.tasks[0]:
            assert others_done.wait(60)
        return step(self, action)

    class Watched(RolloutStore):
        def add(self, *finished):
            super().add(*finished)
            if len(self.done) == 3:
                others_done.set()

    monkeypatch.setattr(type(env), "step", slow)
    policy.settings = replace(settings, engine=engine.split()[0])
    policy.vllm = VllmSettings("http://127.0.0.1:8000" if "server" in engine else None)
    rollouts = policy.play(env, env.tasks, 0, Watched())
    assert [rollout.episode.error for rollout in rollouts] == [None] * 4
    assert [one.sequence() for one in rollouts] == expected


def test_the_built_in_engine_waits_for_quick_tools_until_it_has_met_a_slow_one(monkeypatch):
    monkeypatch.setattr(programs, "LONGEST_WAIT_SECONDS", 60)
    patience, released = programs.Patience(), threading.Event()
    with ThreadPoolExecutor(3) as threads:
        patience.wait_for([quick := threads.submit(sum, range(10**6))])
        assert quick.done()
        patience.wait_for([threads.submit(released.wait)])
        monkeypatch.setattr(programs, "wait", None)  # it would fail if it waited again
        patience.wait_for([threads.submit(time.sleep, 0.01)])
        released.set()


def test_episodes_begin_in_order_and_share_one_index_of_tools(monkeypatch):
    env, built, build = (
        make_env("toolworld", tools=30, train_tasks=4, max_steps=1),
        [],
        catalog.build_retriever,
    )
    monkeypatch.setattr(
        catalog, "build_retriever", lambda *given: built.append(time.sleep(0.05)) or build(*given)
    )
    random_policy().play(env, env.tasks)
    assert len(built) == 1


def test_episodes_that_wait_to_begin_do_so_side_by_side():
    together, ended = threading.Barrier(4, timeout=60), []

    def program(index):
        if index:
            together.wait()
        yield Segment([5])

    engine = BuiltinEngine(random_policy().model, InferenceSettings(max_action_tokens=1), set(), 11)
    engine.run(list(map(program, range(5))), range(5), ended.append)
    assert sorted(ended) == [0, 1, 2, 3, 4]
