"""The interface between a policy and whatever samples its tokens."""

from dataclasses import fields

from reflectgym import Stop
from reflectgym.envs import make_env
from reflectgym.inference.engines import Engine
from reflectgym.inference.engines.builtin import BuiltinEngine
from reflectgym.inference.settings import InferenceSettings
from reflectgym.inference.tokens import Segment
from reflectgym.policies.settings import PolicySettings
from tests.helpers import answer
from tests.models import random_policy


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


def test_a_policys_settings_start_with_its_name_and_hold_those_of_inference():
    own, shared = ([one.name for one in fields(kind)] for kind in (PolicySettings, InferenceSettings))
    assert own[: 1 + len(shared)] == ["name", *shared]
