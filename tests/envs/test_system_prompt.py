"""`env.system_prompt` replaces the built-in instructions, and is part of the protocol."""

import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.policy import AgentPolicy, plain_transcript
from reflectgym.policies.agents.team import UNTRAINED, Team
from reflectgym.policies.settings import BASELINES, PolicySettings
from tests.helpers import answer
from tests.scripted_models import ScriptedModel

PROMPT = "Use the tools.\nThen write <answer>it</answer>."


@pytest.fixture
def mixture(hotpot_data):
    def make(hotpot_settings=None, **settings):
        parts = {
            "toolworld": {"train_tasks": 5},
            "hotpotqa": {"data": hotpot_data, **(hotpot_settings or {})},
        }
        return make_env("mixture", weights=dict.fromkeys(parts, 1), parts=parts, **settings)

    return make


@pytest.mark.parametrize("context", ["compact", "full"])
def test_it_replaces_the_instructions_and_nothing_else(hotpot, context):
    plain, own = hotpot(context=context), hotpot(context=context, system_prompt=PROMPT)
    assert plain.prompt_instructions().startswith("Output format:")
    assert plain.prompt_instructions().splitlines()[-1].startswith("Stop condition:")
    assert own.prompt_instructions() == PROMPT
    assert own.reset(seed=0)[0] == PROMPT + plain.reset(seed=0)[0].removeprefix(plain.prompt_instructions())


def test_the_protocol_holds_it_only_where_it_is_set(hotpot):
    plain = hotpot().protocol([])
    assert "system_prompt" not in plain
    assert hotpot(system_prompt=PROMPT).protocol([]) == {**plain, "system_prompt": PROMPT}


def test_it_reaches_every_part_of_a_mixture(mixture):
    env = mixture(system_prompt=PROMPT)
    assert env.prompt_instructions() == PROMPT
    assert all(env.begin(task).episode.prompt.startswith(f"{PROMPT}\nTools:") for task in env.tasks)
    assert [part["system_prompt"] for part in env.protocol(env.tasks)["parts"].values()] == [PROMPT] * 2
    with pytest.raises(InputError, match="different instructions"):
        mixture().prompt_instructions()


def test_a_blank_prompt_is_refused(hotpot, mixture):
    for make in (hotpot, mixture):
        with pytest.raises(InputError, match="system_prompt is blank"):
            make(system_prompt="")


def test_policies_that_write_their_own_prompts_refuse_it(hotpot, mixture):
    policies = [baseline(PolicySettings(name), ScriptedModel()) for name in BASELINES]
    policies.append(Team({}, ("search",), (), UNTRAINED).policy(ScriptedModel()))
    whole = hotpot(reflection="off", system_prompt=PROMPT)
    for env in (whole, mixture({"system_prompt": PROMPT}, reflection="off")):
        for policy in policies:
            with pytest.raises(InputError, match="writes its own prompts"):
                policy.play(env, env.tasks[:1])


def test_a_served_model_reads_it(hotpot):
    env, model = hotpot(system_prompt=PROMPT), ScriptedModel(answer("Łódź"))
    AgentPolicy("endpoint", plain_transcript, model).play(env, env.tasks[:1])
    assert model.asks[0].turns[0].startswith(PROMPT)
