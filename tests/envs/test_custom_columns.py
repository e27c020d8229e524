"""Every column of the user's tasks has an effect, in whatever form it was saved."""

import json

import numpy as np
import pytest

from reflectgym import InputError
from tests.envs.suite import oracle_failures, play
from tests.envs.suite_data import write_csv, write_json
from tests.envs.test_custom import custom, write_parquet

CITIES = ["Lima", "Quito", "La Paz"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def from_json(tmp_path, *rows, **settings):
    rows = [{"question": f"Question {n}?"} | row for n, row in enumerate(rows)]
    return custom(write_json(tmp_path / "t.json", rows), **settings)


def paid(env, *answers):
    return [answer for answer in answers if play(env, env.tasks[0].id, answer=answer).metrics["success"]]


@pytest.mark.parametrize("save", [repr, json.dumps, lambda items: str(np.array(items))])
def test_a_list_that_was_saved_as_text_holds_accepted_answers(tmp_path, save):
    golds = ["Lima", "Peru's capital"]
    rows = [("Where?", save(golds)), ("Which range?", "[1, 2]"), ("Which tag?", "[sic]")]
    env = custom(write_csv(tmp_path / "t.csv", "question answer", rows))
    assert [task.answers for task in env.tasks] == [tuple(golds), ("[1, 2]",), ("[sic]",)]
    assert paid(env, *golds, "Peru", save(golds)) == golds


@pytest.mark.parametrize(
    "row",
    [
        {"answer": ["Lima", "City of Kings"]},
        {"golden_answers": ["Lima", "City of Kings"]},
        {"answer": "Lima", "answer_aliases": ["City of Kings", "Lima"]},
        {"answer": "Lima", "aliases": "City of Kings"},
        {"answers": {"text": ["Lima", "City of Kings"], "answer_start": [0, 9]}},
        {"reward_model": {"ground_truth": {"target": ["Lima", "City of Kings"]}, "style": "rule"}},
    ],
)
def test_aliases_are_accepted(tmp_path, row):
    assert from_json(tmp_path, row).tasks[0].answers == ("Lima", "City of Kings")


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"prompt": "Why?", "answer": "x"}, "Why?"),
        ({"Problem": "Why?", "solution": "Since.", "answer": "x"}, "Why?"),
        ({"prompt": CHAT, "answer": "x"}, "(system) Be brief.\nWhy?"),
        ({"messages": [*CHAT, {"role": "assistant", "content": "x"}]}, "(system) Be brief.\nWhy?"),
        ({"messages": [CHAT[1], {"role": "assistant", "content": "It is x."}], "answer": "x"}, "Why?"),
    ],
)
def test_a_question_goes_by_other_names(tmp_path, row, question):
    table = write_csv(tmp_path / "t.csv", " ".join(row), [row.values()])
    for file in (table, write_parquet(tmp_path / "t.parquet", [row])):
        assert [(task.question, task.answers) for task in custom(file).tasks] == [(question, ("x",))]


@pytest.mark.parametrize(
    "columns",
    [
        [{"choices": CITIES, "answer": "Quito"}],
        [{"options": repr(CITIES), "answer": "b"}],
        [{"choices": "Lima|Quito|La Paz", "answer": "B. Quito"}],
        [{"choices": ["A) Lima", "B) Quito", "C) La Paz"], "answer": "(B)"}],
        [{"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answerKey": "2"}],
        [{"A": "Lima", "B": "Quito", "C": "La Paz", "answer": "B"}],
        [{"option_1": "Lima", "option_2": "Quito", "option_3": "La Paz", "answer": "Quito"}],
        [{"choices": CITIES, "answer": 1}, {"choices": CITIES, "answer": 0}],
        [{"choices": CITIES, "answer": 2}, {"choices": CITIES, "answer": 3}],
    ],
)
def test_choices_and_context_reach_the_prompt(tmp_path, columns):
    env = from_json(tmp_path, *(row | {"context": "It lies on the equator."} for row in columns))
    prompt, _ = env.reset(options={"task_id": "t-1"})
    assert "Context: It lies on the equator.\nOptions: (A) Lima (B) Quito (C) La Paz" in prompt
    right = ["B", "quito", "**B**", "Quito (B)"]
    assert paid(env, *right, "1", "2", "A", "Lima", "A or B") == right


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": CITIES, "answer": 1}, "'Quito' as an index from 0, or 'Lima' as an index from 1"),
        ({"choices": [3, 0, 9], "answer": 0}, "'0' as its text, or '3' as an index from 0"),
        ({"choices": ["B", "A"], "answer": "A"}, "may name"),
        ({"choices": CITIES, "answer": "Oslo"}, "none of its choices"),
        ({"choices": CITIES, "answer": ["A", "C"]}, "several choices"),
        ({"choices": "Lima, Quito", "answer": "Lima"}, "Give from 2"),
        ({"answer": "Lima", "answers": CITIES}, "both answer and answers"),
        ({"answer": "Lima", "aliases": "Lima; Rimac"}, "one answer or several"),
        ({"answer": "['Lima' ... 'Quito']"}, "starts as a list"),
        ({"target": "Lima", "ground_truth": "Quito"}, "Rename the right one"),
    ],
)
def test_an_ambiguous_gold_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        from_json(tmp_path, row)


def test_operands_are_no_choices(tmp_path):
    (task,) = from_json(tmp_path, {"a": 2, "b": 3, "answer": 5}).tasks
    assert (task.question, task.extra) == ("Question 0?", {"a": 2, "b": 3})


def test_one_stem_over_different_choices_makes_different_tasks(tmp_path):
    rows = [{"question": "Which?", "choices": [f"x{n}", "y"], "answer": "A", "calls": []} for n in range(10)]
    env = from_json(tmp_path, *rows, hold_out=True)
    assert (len(env.tasks), len(env.splits["validation"])) == (9, 1)
    assert oracle_failures(env) == []


def test_other_columns_reach_rewards_breakdowns_and_the_fingerprint(tmp_path):
    rows = [{"answer": "x", "Topic": "ab"[n % 2], "weight": n / 2, "identity": "same"} for n in range(4)]
    env = from_json(tmp_path, *rows)
    assert [task.extra["weight"] for task in env.tasks] == [0, 0.5, 1, 1.5]
    assert env.tasks[1].tags == {"topic": "b", "identity_": "same"}
    for change in ({"weight": 9}, {"calls": []}):
        other = from_json(tmp_path, rows[0] | change, *rows[1:])
        assert other.identity(other.tasks) != env.identity(env.tasks)


def test_typography_and_fractions_are_graded(tmp_path):
    assert paid(from_json(tmp_path, {"answer": "D'Arcy"}), "D’Arcy", "Darcy") == ["D’Arcy"]
    eighths = from_json(tmp_path, {"answer": "5/8"}, match="number")
    assert paid(eighths, "0.625", r"\frac{5}{8}", "5", "58") == ["0.625", r"\frac{5}{8}"]


def test_a_float_nan_is_an_empty_cell_and_the_text_is_text(tmp_path):
    empty = dict.fromkeys(("context", "choices", "aliases", "calls", "topic"), float("nan"))
    rows = [{"answer": "NA"} | empty, {"answer": "NaN", "context": "NaN"}, {"answer": ["a", float("nan")]}]
    tasks = from_json(tmp_path, *rows).tasks
    assert [task.question for task in tasks] == ["Question 0?", "Question 1?\nContext: NaN", "Question 2?"]
    assert [task.answers for task in tasks] == [("NA",), ("NaN",), ("a",)]
    assert (tasks[0].needs, tasks[0].extra["topic"]) == (None, None)


def test_a_tuple_of_texts_holds_accepted_answers(tmp_path):
    texts = ["(1, 2)", "('a')", "('a', 'b') or ('c', 'd')"]
    cells = ["('Paris', 'City of Paris')", "('Rome',)", *texts]
    env = custom(write_csv(tmp_path / "t.csv", "question answer", enumerate(cells)))
    assert [task.answers for task in env.tasks] == [("Paris", "City of Paris"), ("Rome",), *zip(texts)]
