"""The Gymnasium contract, where text spaces and vector environments are known to go wrong."""

import json
import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.policies import OraclePolicy, RandomPolicy
from tests.helpers import answer, call


@pytest.mark.parametrize("reflection", ["step", "final", "both", "off"])
@pytest.mark.parametrize("context", ["compact", "full"])
def test_check_env_passes(hotpot_data, reflection, context):
    shared = {"reflection": reflection, "context": context, "faults": {"rate": 0.3}}
    check_env(gym.make("reflectgym/ToolWorld-v0", train_tasks=20, **shared).unwrapped)
    check_env(gym.make("reflectgym/HotpotQA-v0", data=hotpot_data, **shared).unwrapped)


def test_the_spaces_hold_every_string(hotpot):
    space = hotpot().action_space
    assert all(text in space for text in ("", "林 Łódź 🙂\x00", "x" * 100_000, space.sample()))
    assert 3 not in space


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_sync_and_async_vectors_give_the_episodes_of_plain_environments(hotpot_data, hotpot):
    scripts = [
        [
            call("retrieve", title="Inés Oyarzún"),
            call("search", "useful", query="林"),
            answer("Łódź", "useless"),
        ],
        ["", call("lookup", keyword=["mixed", {"types": 1}]), call("🙂")],
    ]
    plain = []
    for script in scripts:
        env = hotpot()
        plain.append([(env.reset(options={"task_id": "q0"})[0], None), *(env.step(a)[:2] for a in script)])
    assert "Łódź" in plain[0][1][0]

    for mode in ("sync", "async"):
        vector = gym.make_vec("reflectgym/HotpotQA-v0", 2, mode, data=hotpot_data, split="dev")
        seen = [[(text, None) for text in vector.reset(seed=0, options={"task_id": "q0"})[0]]]
        for actions in zip(*scripts, strict=True):
            texts, rewards, terminated, _, info = vector.step(actions)
            seen.append(list(zip(texts, rewards, strict=True)))
            assert np.allclose(sum(info["rewards"][name] for name in hotpot().rubric.weights), rewards)
        vector.close()
        assert [list(episode) for episode in zip(*seen, strict=True)] == plain
        assert list(terminated) == [True, False]
        assert info["metrics"]["needs_met"][0] == 0.5


def test_info_holds_floats_and_is_never_shared(hotpot):
    env = hotpot()
    env.reset(seed=0)
    first, last = env.step("")[4], env.step(answer("no"))[4]
    assert first["rewards"] is not last["rewards"]
    assert {
        type(v) for part in (first["rewards"], last["rewards"], last["metrics"]) for v in part.values()
    } == {float}
    assert json.dumps(last, allow_nan=False)


def test_private_copies_play_uneven_episodes_without_touching_each_other(hotpot):
    env = hotpot()
    first, second = env.begin(env.tasks[0]), env.begin(env.tasks[1])
    first.step(call("retrieve", title="Glass Harbour"))
    assert "No page is open" in second.step(call("lookup", keyword="Tern"))[0]
    assert second.step(answer("x"))[2]
    assert "Tern Island" in first.step(call("lookup", keyword="Tern"))[0]


def test_a_finished_episode_needs_a_reset(hotpot):
    env = hotpot()
    env.reset(seed=0)
    env.step(answer("x"))
    with pytest.raises(gym.error.ResetNeeded):
        env.step(answer("x"))


def test_no_global_random_generator_is_touched():
    before = random.getstate(), np.random.get_state()[1].tolist()
    env = make_env("toolworld", tools=40, train_tasks=20, faults={"rate": 0.5})
    env.reset()
    for policy in (OraclePolicy(), RandomPolicy()):
        policy.play(env, env.tasks)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_stepping_with_bm25_imports_no_torch(hotpot_data):
    program = (
        "import sys, gymnasium as gym, reflectgym\n"
        "for env in gym.make('reflectgym/HotpotQA-v0', data=sys.argv[1]), "
        "gym.make('reflectgym/ToolWorld-v0', tools=3000):\n"
        f"    env.reset(); env.step({call('search', query='film')!r})\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, hotpot_data]).returncode == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reflexion": "off"}, "Did you mean reflection"),
        ({"reflection": "stepp"}, "Did you mean step"),
        ({"faults": {"rat": 1}}, "Did you mean rate"),
        ({"max_steps": "many"}, "env.max_steps"),
        ({"rewards": {"anser": {"weight": 1}}}, "Did you mean answer"),
        ({"split": "dev"}, "train, validation"),
    ],
)
def test_a_bad_setting_names_the_remedy(settings, message):
    with pytest.raises(InputError, match=message):
        gym.make("reflectgym/ToolWorld-v0", **settings)
