import json

import gymnasium as gym
import pytest

from reflectgym import InputError, ReflectGymError, ServiceError, write_action
from tests.integrations.cases import (
    ANSWER,
    GOLD,
    Notes,
    call,
    case,
    each_env,
    each_outage,
    run_example,
    snippet,
)

skyrl_gym = pytest.importorskip("skyrl_gym")

from omegaconf import DictConfig  # noqa: E402
from skyrl_gym.metrics import aggregate_for_environment  # noqa: E402

from reflectgym.integrations.skyrl import register, task_rows  # noqa: E402


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(skyrl_gym.envs.registration, "registry", registry := {})
    monkeypatch.setattr(skyrl_gym.metrics, "registry", registry)


def begin(row, max_turns=1000):
    """SkyRL's generator passes a row's other columns as `extras`, and adds its own limit."""
    extras = {"task_id": row["task_id"], "max_turns": max_turns}
    episode = skyrl_gym.make(row["env_class"], env_config=DictConfig({}), extras=extras)
    return episode, episode.init(row["prompt"])


def notes(**settings):
    register("notes", env := Notes(**settings))
    return task_rows("notes", env)


@each_env
def test_it_plays_as_gymnasium_does(name, tmp_path):
    env, episodes = case(name, tmp_path)
    register("ours", env)
    rows = {row["task_id"]: row for row in task_rows("ours", env)}
    # All begin before any goes on, as in a batch.
    for one, (episode, start) in zip(episodes, [begin(rows[one.task_id]) for one in episodes], strict=True):
        assert start == ([{"role": "user", "content": one.start[0]}], one.start[1])
        for action, (text, reward, terminated, truncated, info) in zip(
            one.actions, one.outcomes, strict=True
        ):
            step, done = episode.step(action), terminated or truncated
            assert step["observations"] == ([] if done else [{"role": "user", "content": text}])
            assert (step["reward"], step["done"]) == (reward, done)
            assert step["metadata"].pop("final_observation", None) == (text if done else None)
            assert step["metadata"] == {**info, "terminated": terminated, "truncated": truncated}
        assert episode.get_metrics() == info["metrics"]
        episode.close()


def test_an_episode_that_skyrl_cuts_short_counts_as_a_failure():
    (solved, _), (cut, _) = map(begin, notes()[:2])
    solved.step(write_action(thought="So.", answer=GOLD))
    cut.step(call("note", text="long"))
    assert aggregate_for_environment("notes", [solved.get_metrics(), cut.get_metrics()])["success"] == 0.5


@each_outage
def test_an_outage_raises_and_leaves_no_score(rewards, action):
    episode, _ = begin(notes(rewards=rewards)[0])
    with pytest.raises(ServiceError):
        episode.step(action)
    with pytest.raises(gym.error.ResetNeeded):
        episode.step(ANSWER)
    with pytest.raises(ReflectGymError, match="no metrics"):
        episode.get_metrics()


def test_rows_hold_no_answer_and_may_gain_a_system_message():
    row, *_ = rows = notes()
    assert GOLD not in json.dumps(rows)
    system = {"role": "system", "content": "Be brief."}
    _, (messages, _) = begin({**row, "prompt": [system, *row["prompt"]]})
    assert messages == [system, *begin(row)[1][0]]


def test_what_would_play_another_episode_is_refused():
    row, *_ = notes(max_steps=4)
    with pytest.raises(InputError, match="another question"):
        begin(task_rows("notes", Notes(split="validation"))[0])
    with pytest.raises(InputError, match="no task 9"):
        begin({**row, "task_id": "9"})
    with pytest.raises(InputError, match="needs a task_id"):
        begin({**row, "task_id": None})
    with pytest.raises(InputError, match="max_turns is 1, but an episode may take 4"):
        begin(row, max_turns=1)
    with pytest.raises(InputError, match="env_config does nothing"):
        skyrl_gym.make("notes", env_config=DictConfig({"max_steps": 2}), extras=row)


def test_the_example_runs(monkeypatch, capsys, tmp_path):
    run_example("skyrl_tasks.py", monkeypatch, tmp_path)
    assert capsys.readouterr().out.endswith("success 0.0\n")
    assert sorted(path.name for path in tmp_path.glob("*.parquet")) == ["train.parquet", "validation.parquet"]


def test_the_snippet_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(snippet("integrations.skyrl"), {})
    assert (tmp_path / "train.parquet").exists() and skyrl_gym.spec("toolworld")
