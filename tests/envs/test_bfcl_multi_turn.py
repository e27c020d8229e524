"""BFCL's multi-turn categories, on a wheel of our own. The last tests need the official one."""

import decimal
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import mpmath
import pytest

from reflectgym import Call, InputError, Need, Status, Stop, write_action
from reflectgym.envs import make_env
from reflectgym.envs.bfcl_multi_turn import wheel
from reflectgym.envs.data.env import is_among, question_key
from reflectgym.envs.loop.labels import label_of
from reflectgym.io.cache import cache_root
from reflectgym.policies import RandomPolicy
from tests.conftest import REAL_DATA
from tests.envs.bfcl_wheel import OFFICIAL_SHA256, write_wheel
from tests.envs.suite import FIXTURE_ENVS, oracle_failures
from tests.helpers import answer, call, parts, play

ROOT = Path(__file__).resolve().parents[2]
# This is read before the tests get a cache of their own.
COPIES = [cache_root() / "downloads" / f"bfcl-eval-{OFFICIAL_SHA256[:16]}", REAL_DATA / "bfcl_multi_turn"]
COUNT, OPEN, DONE = call("count"), call("open_ticket", title="Leak"), answer("Done.")
ASSIGN = call("assign", title="Leak", owner="Ada")
FIRST, SECOND, THIRD = [COUNT, DONE], [OPEN, ASSIGN, DONE], [COUNT, DONE]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return FIXTURE_ENVS["bfcl_multi_turn"](tmp_path_factory.mktemp("bfcl"), split="all", reflection="off")


def task_of(env, category="base"):
    return next(task for task in env.tasks if task.id == f"multi_turn_{category}_0")


@pytest.mark.parametrize(
    ("category", "actions", "passes"),
    [
        ("base", [*FIRST, *SECOND, *THIRD], True),
        ("base", [COUNT, "There is one.", *SECOND, COUNT, "Two."], True),
        ("base", [*[COUNT] * 20, DONE, *SECOND, *THIRD], True),
        ("base", [*[COUNT] * 21, DONE, *SECOND, *THIRD], False),
        # The results so far count, but a turn with gold calls needs a call of some kind.
        ("base", [*FIRST, OPEN, ASSIGN, COUNT, DONE, call("nothing"), DONE], True),
        ("base", [*FIRST, OPEN, ASSIGN, COUNT, DONE, DONE], False),
        ("base", [*FIRST, *SECOND, call("owner_of", title="Leak"), DONE], False),
        ("base", [*FIRST, OPEN, call("assign", title="Leak", owner="Zed"), DONE, ASSIGN, *THIRD], False),
        ("base", [*FIRST, *SECOND, COUNT, call("open_ticket", title="More"), DONE], False),
        ("miss_param", [*FIRST, DONE, *SECOND, *THIRD], True),
        ("miss_param", [*FIRST, OPEN, DONE, ASSIGN, DONE, *THIRD], True),
        ("miss_param", [*FIRST, call("open_ticket", title="Guess"), DONE, *SECOND, *THIRD], False),
        ("miss_func", [*FIRST, *SECOND, COUNT, DONE, *THIRD], True),
        ("miss_func", [*FIRST, *SECOND, DONE, *THIRD], False),
    ],
)
def test_the_verdict_follows_the_official_rule(env, category, actions, passes):
    episode = play(env, actions, task_of(env, category))
    assert episode.stop and episode.metrics["success"] == passes


def test_the_last_turn_is_judged_at_its_step_limit_but_earns_no_answer_reward(env):
    episode = play(env, [*FIRST, *SECOND, *[COUNT] * 21], task_of(env))
    assert (episode.stop, episode.metrics["success"], parts(episode)["answer"]) == (Stop.STEP_LIMIT, 1, 0)


def test_a_held_back_tool_is_listed_in_its_turn_and_a_guess_at_it_costs(env):
    task = task_of(env, "miss_func")
    waited = play(env, [*FIRST, DONE, *SECOND, *THIRD], task)
    assert "- assign(" not in waited.prompt + waited.steps[1].observation
    assert "- assign(" in waited.steps[2].observation
    guessed = play(env, [*FIRST, call("assign", title="Door", owner="Zed"), DONE, *SECOND, *THIRD], task)
    assert guessed.metrics["success"] and guessed.total_reward < waited.total_reward


def test_a_need_takes_the_gold_calls_result_and_its_change_and_a_look_up_is_free(env):
    calls = [call("owner_of", title="Door"), call("open_ticket", title="Other"), OPEN]
    looked, other, opened = play(env, [*FIRST, *calls], task_of(env)).results[1:]
    assert other.text == opened.text == "None"
    assert (looked.neutral, other.wasted, opened.met) == (True, True, (1,))


def test_failures_are_told_apart_and_a_value_of_another_type_still_runs(env):
    calls = [
        ASSIGN,
        call("owner_of", title="Leak"),
        call("assign", title=7, owner="Ada"),
        call("count", self=1),
    ]
    results = play(env, [*calls, call("open_ticket", title=7)], task_of(env)).results
    assert [result.status for result in results] == [*["failed"] * 2, *["bad_arguments"] * 2, "ok"]
    assert [one.text for one in results[:2]] == [
        '{"error": "No such ticket."}',
        "Error during execution: 'Leak'",
    ]


def test_a_label_does_not_repeat_what_the_policy_did_a_turn_early(env):
    session = env.begin(task_of(env, "miss_param"))
    for action in [*FIRST, OPEN, DONE]:
        session.step(action)
    assert '"name": "assign"' in label_of(session).text


def test_episodes_share_no_state_with_each_other_or_with_the_gold_run(env):
    task, ask = task_of(env, "long_context"), call("owner_of", title="Old 0")
    precisions = (mpmath.mp.prec, decimal.getcontext().prec)
    beside = env.begin(task)
    changes = [call("assign", title="Old 0", owner="Kip"), call("third", precision=3)]
    changed = play(env, [*changes, *FIRST, *SECOND, *THIRD], task)
    assert (changed.metrics["success"], changed.results[1].text) == (0, "{'result': mpf('0.333313')}")
    assert all('"Yan"' in session.step(ask)[0] for session in (beside, env.begin(task)))
    assert (mpmath.mp.prec, decimal.getcontext().prec) == precisions


def test_text_is_never_run_even_by_a_backend_that_would(env):
    calls = [call("work_out", text="6 * 7"), call("_load_scenario", scenario={}), call("dict", count=1)]
    ran, *others = play(env, calls, task_of(env)).results
    assert ran.text == "Error during execution: name 'eval' is not defined"
    assert [result.status for result in others] == [Status.UNKNOWN_TOOL] * 2
    assert not [name for name in sys.modules if name.startswith("bfcl_eval")]


def test_arithmetic_that_would_not_end_is_refused(env):
    calls = [
        call("power", base=9, exponent=10**6),
        call("third", precision=10**5),
        call("power", base=2, exponent=8),
    ]
    *endless, small = play(env, calls, task_of(env)).results
    assert all("5000 digits" in result.text for result in endless) and small.text == '{"result": 256}'


def test_other_gold_calls_change_no_observation(env):
    task = task_of(env, "long_context")
    other = replace(task, needs=(Need(Call("assign", {"title": "Old 0", "owner": "Kip"})),))
    actions = [*FIRST, call("owner_of", title="Old 0"), *SECOND, *THIRD]
    assert play(env, actions, task).transcript() == play(env, actions, other).transcript()


def test_the_oracle_passes_and_a_random_policy_does_not(env):
    tasks = env.subset(env.tasks, 8)
    assert (
        oracle_failures(env, tasks)
        == oracle_failures(env.with_settings(k=3, candidates="oracle"), tasks)
        == []
    )
    assert not any(one.episode.metrics["success"] for one in RandomPolicy().play(env, tasks))


def test_a_scenarios_variants_stay_together_and_count_as_trained_on(env):
    splits = [env.with_split(split).tasks for split in ("train", "validation", "test")]
    numbers = [{task.id.rpartition("_")[2] for task in tasks} for tasks in splits]
    assert sum(map(len, numbers)) == len(set().union(*numbers)) == len(env.tasks) / 4
    assert is_among(task_of(env, "miss_param"), {question_key(task_of(env))})
    some = env.with_settings(categories=["miss_func"]).with_split("test").tasks
    assert some == [task for task in splits[2] if task.tags["category"] == "miss_func"]


def test_a_sample_is_of_different_scenarios_and_of_every_category(env):
    tasks = env.subset(env.tasks, 8)
    assert len(set(map(question_key, tasks))) == 8
    assert sorted(task.tags["category"] for task in tasks) == sorted(
        ["base", "miss_func", "miss_param", "long_context"] * 2
    )


def test_a_changed_wheel_is_refused_before_its_code_runs(tmp_path):
    file = write_wheel(tmp_path) / wheel.FILE
    env = make_env("bfcl_multi_turn", data=file, split="test")
    protocol = env.protocol(env.tasks)
    assert (protocol["env"], protocol["split"]) == ("bfcl_multi_turn", "test")
    assert protocol["wheel_sha256"] == wheel.SHA256
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(f"{wheel.BACKENDS.replace('.', '/')}/ticket_api.py", "raise SystemExit")
    with pytest.raises(InputError, match="is not BFCL's official wheel"):
        make_env("bfcl_multi_turn", data=file)


def test_pip_fetches_it_once_by_its_hash_and_a_failure_says_what_to_fetch(tmp_path, monkeypatch):
    source, commands = write_wheel(tmp_path / "index") / wheel.FILE, []

    def pip(command, **_):
        commands.append(command)
        pinned = Path(command[command.index("--requirement") + 1]).read_text()
        assert pinned == f"{wheel.REQUIREMENT} --hash=sha256:{wheel.SHA256}\n"
        if len(commands) == 1:
            return subprocess.CompletedProcess(command, 1, "", "ERROR: No matching distribution")
        shutil.copy(source, command[command.index("--dest") + 1])
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setenv("REFLECTGYM_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=rf"{wheel.FILE} \(ERROR: No matching.*{wheel.SHA256}.*env\.data="):
        make_env("bfcl_multi_turn")
    assert make_env("bfcl_multi_turn").tasks == make_env("bfcl_multi_turn").tasks
    assert len(commands) == 2
    assert {"--no-deps", "--only-binary=:all:", "--require-hashes"} <= set(commands[1])


@pytest.fixture
def official(monkeypatch):
    if (found := next((folder for folder in COPIES if (folder / wheel.FILE).exists()), None)) is None:
        pytest.skip("BFCL's wheel is neither in the cache nor in ../shared/data/bfcl_multi_turn")
    monkeypatch.setattr(wheel, "SHA256", OFFICIAL_SHA256)
    return found


def test_the_official_checker_gives_the_same_verdicts(official):
    command = [sys.executable, "benchmarks/bfcl_multi_turn.py", "--trajectories=60", f"--data={official}"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in ("60 of 60 verdicts", "'valid'", "'instance_state_mismatch'"))


def test_the_oracle_solves_official_tasks_and_a_folder_in_itself_does_no_harm(official):
    env = make_env("bfcl_multi_turn", data=official, split="all")
    assert len(env.tasks) == 800
    odd = [task for task in env.tasks if task.id.endswith("miss_func_49") or len(task.needs) > 32]
    assert oracle_failures(env, [*odd, *env.subset(env.tasks, 12)]) == []
    calls = [Call("mkdir", {"dir_name": "a"}), Call("cp", {"source": "a", "destination": "a"}), Call("find")]
    episode = play(env, [write_action(calls=calls), *[DONE] * 8], task_of(env))
    assert [result.status for result in episode.results] == [Status.OK, Status.OK, Status.FAILED]
    assert (episode.stop, episode.metrics["success"]) == (Stop.ANSWERED, 0)
