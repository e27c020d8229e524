from collections import Counter

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from reflectgym import InputError
from reflectgym.envs import make_env
from tests.envs.suite import oracle_failures
from tests.envs.suite_data import write_gsm8k, write_musique


@pytest.fixture
def settings(tmp_path):
    parts = {
        "toolworld": {"train_tasks": 300},
        "musique": {"data": str(write_musique(tmp_path / "musique"))},
        "gsm8k": {"data": str(write_gsm8k(tmp_path / "gsm8k"))},
    }
    return {"weights": {"toolworld": 3, "musique": 1, "gsm8k": 2}, "parts": parts}


def test_it_passes_check_env_and_the_oracle_solves_every_part(settings):
    env = gym.make("reflectgym/Mixture-v0", **settings).unwrapped
    check_env(env)
    assert oracle_failures(env) == []


def test_train_tasks_follow_the_weights(settings):
    tasks = make_env("mixture", **settings).tasks
    assert Counter(task.tags["env"] for task in tasks) == {"toolworld": 300, "musique": 100, "gsm8k": 200}


def test_each_part_is_scored_on_the_tasks_it_has_alone(settings):
    env = make_env("mixture", split="test", **settings)
    chosen = env.subset(env.tasks, 2)
    for name, own in settings["parts"].items():
        alone = make_env(name, split=None, **own)
        expected = [task.question for task in alone.subset(alone.tasks, 2)]
        assert [task.question for task in chosen if task.tags["env"] == name] == expected


def test_tags_of_one_name_stay_apart(settings):
    tags = {tag for task in make_env("mixture", split="test", **settings).tasks for tag in task.tags}
    assert tags == {"env", "toolworld hops", "musique hops"}


def test_a_common_setting_reaches_every_part_unless_it_has_its_own(settings):
    settings["parts"]["gsm8k"]["max_steps"] = 9
    env = make_env("mixture", max_steps=6, **settings)
    limits = {name: part["max_steps"] for name, part in env.protocol(env.tasks)["parts"].items()}
    assert limits == {"toolworld": 6, "musique": 6, "gsm8k": 9}


def test_a_setting_for_no_part_is_refused(settings):
    with pytest.raises(InputError, match="Did you mean gsm8k"):
        make_env("mixture", **{**settings, "parts": {"gsm8": {}}})
