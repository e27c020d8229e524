"""What holds for every environment that reads data."""

import subprocess
import sys
from dataclasses import asdict, replace

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from reflectgym import InputError, Status
from reflectgym.envs import make_env
from reflectgym.envs.data.env import question_key
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.layers import load_config
from reflectgym.policies.scripted import OraclePolicy
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.envs.suite import FIXTURE_ENVS, oracle_failures

each_env = pytest.mark.parametrize("name", FIXTURE_ENVS)


@each_env
def test_it_passes_check_env(name, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path)
    made = gym.make(f"reflectgym/{type(env).__name__}-v0", **asdict(env.settings))
    check_env(made.unwrapped)
    assert made.reset(seed=0)[0] == env.reset(seed=0)[0]


@each_env
@pytest.mark.parametrize(
    "settings", [{}, {"reflection": "both", "context": "full"}, {"faults": {"rate": 0.3}}], ids=str
)
def test_the_oracle_earns_the_full_return(name, settings, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path, **settings)
    for split in ("train", "validation", env.report_split):
        assert oracle_failures(env.with_split(split)) == []


@each_env
def test_splits_share_no_question(name, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path)
    splits = [env.with_split(split).tasks for split in ("train", "validation", env.report_split)]
    # The variants of one of BFCL's scenarios have one key.
    keys = [
        key for tasks in splits for key in (set if env.has_follow_ups else list)(map(question_key, tasks))
    ]
    assert len(set(keys)) == len(keys)


@each_env
def test_demonstrations_use_the_tools_and_succeed(name, tmp_path):
    shown = demonstrations(FIXTURE_ENVS[name](tmp_path), 100, seed=0, mistakes=0.5, noise=0)
    assert len(shown) >= 4
    assert all(one.episode.metrics["success"] for one in shown)
    assert any(result.met for one in shown for result in one.episode.results)


@each_env
def test_no_observation_depends_on_the_labels(name, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path)
    for rollout in OraclePolicy().play(env, env.tasks):
        episode = rollout.episode
        session = env.begin(replace(episode.task, answers=("0",), needs=()))
        assert session.episode.prompt == episode.prompt
        for step in episode.steps:
            assert session.step(step.action.text)[0] == step.observation


@each_env
def test_settings_come_back_whole_from_a_config(name, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path)
    config = load_config({"profile": "cpu"}, {"env": {"name": name, **asdict(env.settings)}}, "evaluate")
    again = build_env(config, "train")
    assert again.protocol(again.tasks) == env.protocol(env.tasks)


@each_env
def test_a_folder_without_the_data_is_refused(name, tmp_path):
    with pytest.raises(InputError, match="has no"):
        make_env(name, data=tmp_path)


def test_playing_imports_no_torch(tmp_path):
    script = (
        "import sys, pathlib\n"
        "from tests.envs.suite import FIXTURE_ENVS, oracle_failures\n"
        "for build in FIXTURE_ENVS.values(): oracle_failures(build(pathlib.Path(sys.argv[1])))\n"
        "print('torch' in sys.modules)"
    )
    root = __file__.rpartition("tests")[0]
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, capture_output=True, text=True)
    assert done.stdout.strip() == "False", done.stderr


FAULTY_LABELS = {"bfcl": ["live_multiple_862-181-3", "live_simple_106-63-0", "live_simple_112-68-0"]}
REAL_SPLITS = {
    "musique": ["train", "validation", "dev"],
    "gsm8k": ["validation", "test"],
    "scienceqa": ["train", "validation", "test", "autoact"],
    "bfcl": ["all"],
    "workbench": ["all"],
}


@pytest.mark.parametrize("name", REAL_SPLITS)
def test_the_oracle_solves_the_real_tasks(name, real_data):
    env = make_env(name, data=real_data / name)
    failed = [task for split in REAL_SPLITS[name] for task in oracle_failures(env.with_split(split))]
    assert sorted(failed) == FAULTY_LABELS.get(name, [])
    shown = demonstrations(env, 30, seed=0, mistakes=0, noise=0)
    assert len(shown) == 30
    assert all(result.status == Status.OK for one in shown for result in one.episode.results)
