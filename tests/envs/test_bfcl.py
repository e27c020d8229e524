import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from tests.envs.suite import FIXTURE_ENVS, oracle_failures, play
from tests.envs.suite_data import write_bfcl

build = FIXTURE_ENVS["bfcl"]


def tide(port):
    return ("sea.tide", {"port": port})


def test_calls_match_in_any_order_with_no_feedback_and_no_reflection(tmp_path):
    episode = play(build(tmp_path, split="all"), "parallel_0", tide("port kip"), tide("Port Ada"))
    (step,) = episode.steps
    assert (episode.metrics["success"], episode.met, step.observation) == (1, {0, 1}, "Done.")
    assert "reflection" not in step.rewards
    assert episode.task.tags == {"category": "parallel"}


def test_several_guesses_do_not_hedge_cheaply(tmp_path):
    env = build(tmp_path, split="all")
    right, wrong = (play(env, "simple_python_0", tide(port)) for port in ("Port Ada", "Port Kip"))
    hedge = play(env, "simple_python_0", tide("Port Kip"), tide("Port Ada"))
    assert hedge.metrics["success"] == 0
    assert hedge.total_reward < (right.total_reward + wrong.total_reward) / 2


@pytest.mark.parametrize("calls", [1, 40])
def test_irrelevance_passes_only_with_no_call(tmp_path, calls):
    env = build(tmp_path, split="all")
    assert play(env, "irrelevance_0", answer="None fits.").metrics["success"] == 1
    assert play(env, "irrelevance_0", *[tide("Port Ada")] * calls).metrics["success"] == 0


@pytest.mark.parametrize("action", ["", 'So. <tool_call>{"name": "x"}', "So. <tool_call>{</tool_call>"])
def test_broken_output_passes_irrelevance_officially_and_earns_no_answer_reward(tmp_path, action):
    env = build(tmp_path, split="all")
    env.reset(options={"task_id": "irrelevance_0"})
    *_, info = env.step(action)
    assert (info["metrics"]["success"], info["metrics"]["declined"], info["rewards"]["answer"]) == (1, 0, 0)


def test_a_task_shows_all_its_own_functions_whatever_k_is(tmp_path):
    prompt = play(build(tmp_path, split="all", k=2), "multiple_0").prompt
    assert prompt.count("\n- ") == 13
    assert "find_tools" not in prompt


def test_pooled_functions_of_one_name_stay_apart(tmp_path):
    env = build(tmp_path, split="all", pool="all", k=3)
    assert oracle_failures(env) == []
    assert {"sea.tide", "sea.tide_2"} <= set(env.shared)
    assert "irrelevance" not in {task.tags["category"] for task in env.tasks}
    by_port, by_code = (play(env, task).prompt for task in ("simple_python_0", "multiple_0"))
    assert "(port, " in by_port and "(code: " not in by_port
    assert "(code: " in by_code and "(port, " not in by_code
    assert "find_tools" not in by_port


def test_a_task_keeps_its_side_of_the_test_line_when_files_are_missing(tmp_path):
    whole = {task.id for task in build(tmp_path, split="test").tasks}
    (tmp_path / "bfcl" / "BFCL_v4_irrelevance.json").unlink()
    rest = {task.id for task in make_env("bfcl", data=tmp_path / "bfcl", split="test").tasks}
    assert rest == {task for task in whole if not task.startswith("irrelevance")}


def test_one_file_is_played_whole_and_needs_its_answers(tmp_path):
    file = write_bfcl(tmp_path) / "BFCL_v4_simple_python.json"
    assert len(make_env("bfcl", data=file, split="test").tasks) == 12
    (tmp_path / "possible_answer" / file.name).unlink()
    with pytest.raises(InputError, match="no accepted answers"):
        make_env("bfcl", data=file)


def test_the_download_asks_for_the_files_that_are_read(tmp_path, monkeypatch):
    def download(urls):
        assert {str(file.relative_to(tmp_path)) for file in write_bfcl(tmp_path).rglob("*.json")} <= set(urls)
        return tmp_path

    monkeypatch.setattr("reflectgym.envs.bfcl.download_files", download)
    assert len(make_env("bfcl", split="all").tasks) == 18


def test_categories_narrow_a_split_and_move_no_task_out_of_it(tmp_path):
    data = write_bfcl(tmp_path)
    whole, narrow = make_env("bfcl", data=data), make_env("bfcl", data=data, categories=["irrelevance"])
    assert narrow.tasks == [task for task in whole.tasks if task.tags["category"] == "irrelevance"]
    with pytest.raises(InputError, match="live_simple, of which there is no task"):
        make_env("bfcl", data=data, categories=["live_simple"])
