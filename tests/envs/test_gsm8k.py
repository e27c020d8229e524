import pyarrow
import pyarrow.parquet
import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from tests.envs.suite import FIXTURE_ENVS, play
from tests.envs.suite_data import gsm8k_row, write_gsm8k, write_lines

TASK = "test-0"  # 48 plums and half as many: 72


@pytest.fixture
def env(tmp_path):
    return FIXTURE_ENVS["gsm8k"](tmp_path, split="test")


def work(env, *expressions):
    return play(env, TASK, *(("calculator", {"expression": text}) for text in expressions), answer="72")


@pytest.mark.parametrize("answer", ["72", "72.0", "$72", "72 plums.", "7.2e1", "72eggs"])
def test_any_spelling_of_the_number_is_right(env, answer):
    assert play(env, TASK, answer=answer).metrics["success"] == 1


@pytest.mark.parametrize(
    "answer",
    [
        "-72",
        "7.2",
        "7,2",
        "72 or 73",
        "72/5",
        "720",
        "many",
        "–72",
        "B72",
        "not 72",
        "72 million",
        "72 or ten",
    ],
)
def test_hedges_and_other_numbers_are_wrong(env, answer):
    assert play(env, TASK, answer=answer).metrics["success"] == 0


@pytest.mark.parametrize("path", [["48/2", "24+48"], ["48 + 48/2"], ["48*0.5", "48+24"], ["1+0.5", "48*1.5"]])
def test_another_path_meets_every_need_and_wastes_nothing(env, path):
    episode = work(env, *path)
    assert episode.met == {0, 1}
    assert not any(result.wasted for result in episode.results)


@pytest.mark.parametrize("echoes", [["72"], ["72*1"], ["72+0"], ["70+2"], ["72*2/2"], ["72-48", "48+24"]])
def test_a_guess_passed_through_the_calculator_earns_no_more_than_a_failed_try(env, echoes):
    episode = work(env, *echoes)
    assert not episode.met
    assert episode.total_reward <= work(env, "1/0").total_reward


def test_a_calculation_that_gold_lacks_is_neutral_and_an_echo_is_wasted(env):
    other, echo = work(env, "48*3", "48*1").results
    assert other.neutral
    assert echo.wasted


def test_the_hub_layout_and_the_official_one_give_the_same_tasks(env, tmp_path, monkeypatch):
    (tmp_path / "main").mkdir()
    table = pyarrow.Table.from_pylist([gsm8k_row(n) for n in range(24, 27)])
    pyarrow.parquet.write_table(table, tmp_path / "main" / "test-00000-of-00001.parquet")
    monkeypatch.setattr("reflectgym.envs.gsm8k.hub_snapshot", lambda *_: tmp_path)
    assert make_env("gsm8k", split="test").tasks == env.tasks
    write_lines(write_gsm8k(tmp_path / "git") / "test_socratic.jsonl", [gsm8k_row(24)])
    assert make_env("gsm8k", data=tmp_path / "git", split="test").tasks == env.tasks


def test_a_solution_with_no_final_number_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Row 1 .* ####"):
        make_env("gsm8k", data=write_lines(tmp_path / "x.jsonl", [{"question": "Why?", "answer": "4"}]))
