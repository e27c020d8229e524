import json

import pytest

from reflectgym import Call, Task, ToolSpec
from reflectgym.envs import ToolEnv, make_env
from reflectgym.tools.tool import Tool
from tests.envs.suite import FIXTURE_ENVS, play
from tests.envs.suite_data import (
    gsm8k_row,
    musique_row,
    write_gsm8k,
    write_lines,
    write_musique,
    write_scienceqa,
)
from tests.helpers import hotpot_rows


def quiz(gold):
    class Quiz(ToolEnv):
        def load_tasks(self, split):
            return [Task("only", "What is it?", (gold,))]

    return Quiz()


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("2.5", ["2.5", "2.5.", "**2.5**"], ["25", "2,5", "-2.5"]),
        ("-7", ["-7", "−7"], ["7"]),
        ("A", ["a", "The answer is A"], ["the", "an", "?"]),
        ("C#", ["c#", "`C#`"], ["C", "C++"]),
        ("D'Arcy-Smith", ["D’Arcy‑Smith", "“d'arcy-smith”"], ["not D'Arcy-Smith"]),
        ("Volga", ["the Volga"], ["Volga or Don"]),
        ("4200", ["4,200"], ["4.200", "42,00"]),
        ("32", ["32"], ["3²", "3/2"]),
    ],
)
def test_the_default_grade_forgives_spelling_and_nothing_that_changes_the_answer(gold, right, wrong):
    env = quiz(gold)
    assert [a for a in [*right, *wrong] if play(env, "only", answer=a).metrics["success"]] == right


def test_typography_is_forgiven_in_the_users_own_questions(tmp_path):
    data = write_lines(tmp_path / "mine.jsonl", [{"id": "q", "question": "Who?", "answer": "N'Dour"}])
    assert play(FIXTURE_ENVS["custom"](tmp_path, data=data), "q", answer="N’Dour").metrics["success"] == 1


def test_the_protocol_names_the_grader_wherever_it_is_used(tmp_path):
    for env in (quiz("x"), FIXTURE_ENVS["gsm8k"](tmp_path), FIXTURE_ENVS["scienceqa"](tmp_path)):
        assert "grader" in env.protocol(env.tasks)["described"]
    for env in (make_env("toolworld", train_tasks=2), FIXTURE_ENVS["musique"](tmp_path)):
        assert "grader" not in env.protocol(env.tasks)


def test_an_option_is_picked_however_it_is_written_and_never_by_a_hedge(tmp_path):
    env = FIXTURE_ENVS["scienceqa"](tmp_path, split="test")
    task = env.tasks[0]
    assert (task.answers, task.extra["choices"]) == (("A",), ["an iron nail", "a cork"])
    right = ["**A**", "Option A", "The answer is A.", "an iron nail (A)", r"\boxed{A}", "**A.** An iron nail"]
    right += ["Answer: (a)", "A - an iron nail", "The correct option is **an iron nail**."]
    wrong = ["A or B", "**A** or **B**", "not A", "The answer is not A", "a cork (A)", "an iron nail (B)"]
    wrong += ["A cork", "A is wrong", "Option A, option B", "A?", "The answer is B"]
    assert [a for a in [*right, *wrong] if play(env, task.id, answer=a).metrics["success"]] == right


def test_gsm8k_takes_a_further_tool(tmp_path):
    almanac = Tool(ToolSpec("almanac", "Give a fact."), lambda: "A week has seven days.")
    env = FIXTURE_ENVS["gsm8k"](tmp_path, split="test").with_tools(["calculator", "almanac"], [almanac])
    episode = play(env, "test-0", ("almanac", {}), ("calculator", {"expression": "48+48/2"}), answer="72")
    assert [(result.neutral, result.met) for result in episode.results] == [(True, ()), (False, (0, 1))]
    assert "almanac" in env.begin(env.tasks[0]).thought(Call("almanac"))


@pytest.mark.parametrize(("gold", "answer"), [("2/3", r"\frac{4}{6}"), ("3/8", "0.375")])
def test_gsm8k_takes_a_fraction_as_gold(tmp_path, gold, answer):
    data = write_lines(tmp_path / "x.jsonl", [{"question": "What share?", "answer": f"#### {gold}"}])
    env = make_env("gsm8k", data=data)
    assert play(env, env.tasks[0].id, answer=answer).metrics["success"] == 1


@pytest.mark.parametrize(("unit", "paid"), [("cents", 1), ("dollars", 0)])
def test_a_number_is_graded_with_its_question(tmp_path, unit, paid):
    row = {"question": f"How many {unit}?", "answer": "#### 5"}
    gsm8k = make_env("gsm8k", data=write_lines(tmp_path / "x.jsonl", [row]))
    data = write_lines(tmp_path / "mine.jsonl", [row | {"answer": "5"}])
    for env in (gsm8k, make_env("custom", data=data, tools="calculator", match="number")):
        assert play(env, env.tasks[0].id, answer="5 cents").metrics["success"] == paid


@pytest.mark.parametrize(
    ("gold", "answer", "paid"),
    [
        ("2.5 km", "25 km", False),
        ("-40", "40", False),
        ("3 million", "7 million", False),
        ("A", "the", False),
        ("Tromsø", "not Tromsø", False),
        ("Tromsø", "Tromsø or Bergen", False),
        ("2,500 km", "2500 km", True),
        ("F-16", "F16", True),
        ("3 May 1901", "1901", True),
        ("Now or Never", "now or never", True),
    ],
)
def test_the_reward_refuses_a_wrong_answer_that_the_official_metric_credits(tmp_path, gold, answer, paid):
    row = musique_row("Ada") | {"answer": gold, "answer_aliases": []}
    env = make_env("musique", data=write_lines(tmp_path / "x.jsonl", [row]))
    episode = play(env, row["id"], answer=answer)
    assert episode.metrics["f1"] > 0
    assert (env.rubric.scores(episode)["answer"] > 0) == paid


@pytest.mark.parametrize(
    ("sentences", "text"),
    [
        (["It is in Fife.", "It has a pier.", '"Pier" is its name.'],
         'It is in Fife. It has a pier. "Pier" is its name.'),
        (["Acme Inc.", "was sold.", "1990 was its end."], "Acme Inc. was sold. 1990 was its end."),
        (["It is in Fife.", " It has a pier.", "It is old."], "It is in Fife. It has a pier. It is old."),
        (["It is a format.", " Its files end in .", "TAR."], "It is a format. Its files end in .TAR."),
        (['"Who Goes There?', '" is a play.'], '"Who Goes There?" is a play.'),
    ],
)  # fmt: skip
def test_sentences_are_joined_with_the_spaces_that_they_lack(tmp_path, sentences, text):
    row = hotpot_rows()[0]
    row["context"] = [*row["context"], ["Joined", sentences]]
    (tmp_path / "x.json").write_text(json.dumps([row]))
    (task,) = make_env("hotpotqa", data=tmp_path / "x.json").tasks
    assert [passage.text for passage in task.extra["passages"] if passage.title == "Joined"] == [text]


def write_hotpot_dev(folder):
    write_lines(folder / "hotpot_dev_distractor_v1.json", hotpot_rows())
    return folder


@pytest.mark.parametrize(
    ("name", "write", "variant", "rows"),
    [
        ("gsm8k", write_gsm8k, "test_socratic.jsonl", [gsm8k_row(24)]),
        ("musique", write_musique, "musique_full_v1.0_dev.jsonl", [musique_row("Zed")]),
        ("hotpotqa", write_hotpot_dev, "hotpot_dev_fullwiki_v1.json", hotpot_rows()),
        ("scienceqa", write_scienceqa, "test.jsonl", [{"question": "Why?"}]),
    ],
)
def test_a_file_that_is_passed_over_is_named(tmp_path, capsys, name, write, variant, rows):
    write_lines(write(tmp_path) / variant, rows)
    make_env(name, data=tmp_path, split=None)
    assert variant in capsys.readouterr().err
