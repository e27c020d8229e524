"""The environments that read data, each on a small fixture, and ways to play them."""

import pytest

from reflectgym import Call, write_action
from reflectgym.envs import make_env
from reflectgym.policies.scripted import OraclePolicy
from tests.envs import suite_data
from tests.envs.bfcl_wheel import write_wheel
from tests.envs.qa_data import write_qa


def _on_fixture(name):
    def build(tmp_path, **settings):
        return make_env(name, data=getattr(suite_data, f"write_{name}")(tmp_path / name), **settings)

    return build


def _qa(tmp_path, **settings):
    """With one hit, each supporting page takes a search."""
    sets = ["nq", "2wikimultihopqa", "musique"]
    return make_env("qa", data=write_qa(tmp_path / "qa"), train_sets=sets, hits=1, **settings)


def _custom(tmp_path, **settings):
    data, tools = suite_data.write_custom(tmp_path / "custom")
    return make_env("custom", **{"data": data, "tools": tools, **settings})


def _bfcl_multi_turn(tmp_path, **settings):
    return make_env("bfcl_multi_turn", data=write_wheel(tmp_path / "bfcl_multi_turn"), **settings)


def conversations(tmp_path, **settings):
    """`env=custom`, with a user who writes three times."""
    return _custom(tmp_path, **{"data": suite_data.write_conversations(tmp_path), **settings})


FIXTURE_ENVS = {name: _on_fixture(name) for name in ("musique", "gsm8k", "scienceqa", "bfcl", "workbench")}
FIXTURE_ENVS["custom"] = _custom
FIXTURE_ENVS["qa"] = _qa
FIXTURE_ENVS["bfcl_multi_turn"] = _bfcl_multi_turn


def oracle_failures(env, tasks=None):
    """The tasks on which the oracle fails, misses a need, wastes a call or falls short of the full return."""
    failed = []
    for rollout in OraclePolicy().play(env, env.tasks if tasks is None else tasks):
        episode = rollout.episode
        scored = set(env.rubric.scores(episode))
        if episode.reflection == "step" and not episode.task.needs:
            scored.discard("reflection")  # there is no evidence to judge, and so no credit to earn
        full = sum(env.rubric.weights[name] for name in scored)
        if (
            episode.error
            or not episode.metrics["success"]
            or len(episode.met) < len(episode.task.needs or ())
            or any(result.wasted for result in episode.results)
            or episode.total_reward != pytest.approx(full)
        ):
            failed.append(episode.task.id)
    return failed


def play(env, task_id, *calls, answer=None):
    """Make the calls, each a (name, arguments), in one step. Then answer, if there is an answer."""
    session = env.begin(next(task for task in env.tasks if task.id == task_id))
    if calls:
        session.step(write_action(thought="Let me see.", calls=[Call(*call) for call in calls]))
    if answer is not None:
        session.step(write_action(thought="That is it.", answer=answer))
    return session.episode
