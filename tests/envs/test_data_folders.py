"""No data file of a folder is passed over, and no question counts twice."""

import pytest

from reflectgym import InputError, Task
from reflectgym.envs import make_env
from reflectgym.envs.data.env import question_key
from tests.envs.suite_data import write_csv, write_lines
from tests.envs.test_custom import custom
from tests.helpers import hotpot_rows


def sums(path, numbers, form="What is {} and 1"):
    path.parent.mkdir(exist_ok=True)
    rows = [{"question": form.format(n), "answer": f"#### {n + 1}"} for n in numbers]
    if path.suffix == ".csv":
        return write_csv(path, "question answer", [row.values() for row in rows])
    return write_lines(path, rows)


def reported(env):
    return [task.question for task in env.with_split(env.report_split).tasks]


@pytest.mark.parametrize(
    "name", ["eval.csv", "testset.csv", "MyTestData.jsonl", "held-out.csv", "test/part.jsonl"]
)
def test_a_held_out_file_is_reported_on(tmp_path, name):
    sums(tmp_path / "train.csv", range(20))
    sums(tmp_path / name, [50, 51])
    assert reported(custom(tmp_path)) == ["What is 50 and 1", "What is 51 and 1"]


def test_eval_is_for_validation_beside_a_test_file_and_yields_to_other_words(tmp_path):
    for name, numbers in [("my_eval_train.csv", range(9)), ("eval.csv", [20]), ("test.csv", [30, 31])]:
        sums(tmp_path / name, numbers)
    sizes = {split: len(tasks) for split, tasks in custom(tmp_path).splits.items()}
    assert sizes == {"train": 9, "validation": 1, "test": 2}


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("custom", "quiz.csv"),
        ("custom", "test.ods"),
        ("custom", "test.txt"),
        ("custom", "test.jsonl.zst"),
        ("custom", "train_test.csv"),
        ("custom", "our_test_files/a.csv"),
        ("gsm8k", "test.csv"),
        ("gsm8k", "dev.jsonl"),
    ],
)
def test_a_file_that_may_hold_a_split_is_named_in_an_error(tmp_path, env, name):
    sums(tmp_path / "train.jsonl", range(20))
    sums(tmp_path / name, [50, 51])
    with pytest.raises(InputError, match=name):
        custom(tmp_path) if env == "custom" else make_env(env, data=tmp_path)


def test_beside_a_test_file_other_tasks_are_refused_and_other_data_is_named(tmp_path, capsys):
    sums(tmp_path / "train.csv", range(20))
    sums(tmp_path / "test.csv", [50])
    write_csv(tmp_path / "prices.csv", "part price", [("nut", 2)])
    pages = write_csv(tmp_path / "test_pages.csv", "text", [("Nuts are steel.",)])
    stock = write_csv(tmp_path / "stock.csv", "part count", [("nut", 7)])
    custom(tmp_path, corpus=pages, tools=f"table:{stock}")
    assert "not read as tasks: prices.csv." in capsys.readouterr().err
    sums(tmp_path / "more.csv", [60])
    with pytest.raises(InputError, match=r"more\.csv"):
        custom(tmp_path, corpus=pages)


def test_official_downloads_load_with_their_companions(tmp_path):
    gsm, hotpot = tmp_path / "gsm", tmp_path / "hotpot"
    for name, numbers in [("train", range(20)), ("test", [50, 51])]:
        sums(gsm / f"{name}.jsonl", numbers)
        sums(gsm / f"{name}_socratic.jsonl", numbers)
    write_lines(gsm / "example_model_solutions.jsonl", [{"question": "Why?", "ground_truth": "1"}])
    assert len(reported(make_env("gsm8k", data=gsm))) == 2
    hotpot.mkdir()
    for name in ("dev_distractor", "dev_fullwiki"):
        write_lines(hotpot / f"hotpot_{name}_v1.json", hotpot_rows()[:2])
    write_lines(hotpot / "hotpot_test_fullwiki_v1.json", [{"_id": "t", "question": "Who?", "answer": None}])
    assert len(make_env("hotpotqa", data=hotpot, split="dev", corpus="own").tasks) == 2


@pytest.mark.parametrize("env", ["custom", "gsm8k"])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("test_old.jsonl", [70]),
        ("test - Copy.jsonl", [70]),
        ("test (1).jsonl", [70]),
        ("test_mine.jsonl", [50]),
    ],
)
def test_versions_of_a_file_are_named_in_an_error(tmp_path, env, name, numbers):
    sums(tmp_path / "test.jsonl", [50, 51])
    sums(tmp_path / name, numbers)
    with pytest.raises(InputError, match="versions") as error:
        custom(tmp_path, split="test") if env == "custom" else make_env(env, data=tmp_path, split="test")
    assert name in str(error.value)
    assert "test.jsonl" in str(error.value)


@pytest.mark.parametrize(
    "names", [("test-00000-of-00002", "test-00001-of-00002"), ("test_easy", "test_hard")]
)
def test_the_parts_of_a_split_are_joined(tmp_path, names):
    for number, name in enumerate(names):
        sums(tmp_path / f"{name}.jsonl", [number])
    assert len(custom(tmp_path, split="test").tasks) == 2


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("who wrote emma", 'Who wrote "Emma"?'),
        ("What's the U.S. capital?", "what 's the US capital"),
        ("Who’s Émile?", "who's E\u0301mile"),
        ("A well-known ﬁlm (1990), or not", "a well known film 1990 or not!"),
        ("What is 2 + 3?", "what is ２＋３"),
        ("Is it 15.", "Is\u00a0it\u200b 15 ?"),
        ("¿Dónde está?", "dónde está"),
        ("首都是哪里？", "首都 是哪里。"),
        ("Name the **oldest** city - briefly", "Name the oldest city: briefly."),
    ],
)
def test_two_spellings_are_one_question(one, other):
    assert question_key(Task("", one)) == question_key(Task("", other))


def test_different_questions_stay_apart():
    parts = [
        *(
            "2+3",
            "2-3",
            "2*3",
            "2/3",
            "23",
            "2 3",
            "2.3",
            "2,3",
            "2:3",
            "2³",
            ".23",
            "-23",
            "23%",
            "$23",
            "23!",
        ),
        *(
            "C",
            "C++",
            "C#",
            "(2+3)*4",
            "2+3*4",
            "f(x)",
            "f'(x)",
            "x-y",
            "xy",
            "x!=y",
            "x=y",
            "x<y",
            "5'",
            '5"',
        ),
        *("[0, 1)", "[0, 1]", "ano", "año", "काम", "कम", "ls -la", "ls la"),
    ]
    assert len({question_key(Task("", f"What is {part}?")) for part in parts}) == len(parts)


def test_a_test_question_in_another_spelling_is_not_trained_on(tmp_path):
    sums(tmp_path / "train.csv", range(20), "what is {} and 1?")
    sums(tmp_path / "test.csv", range(10))
    splits = custom(tmp_path).splits
    assert {task.id for task in splits["train"] + splits["validation"]} == {
        f"train-{n}" for n in range(11, 21)
    }


def test_the_carved_split_is_the_released_one_and_takes_other_spellings_with_it(tmp_path):
    env = custom(sums(tmp_path / "all.csv", range(30)), hold_out=True)
    assert [task.id for task in env.splits["validation"]] == ["all-9", "all-16", "all-26"]
    rows = [(f"What is {n} and 1{end}", n) for n in range(30) for end in ("", "?")]
    splits = custom(write_csv(tmp_path / "twice.csv", "question answer", rows), hold_out=True).splits
    assert {task.answers for task in splits["train"]}.isdisjoint(
        task.answers for task in splits["validation"]
    )


def test_a_repeated_held_out_question_counts_once(tmp_path, capsys):
    rows = [("Who is it?", "Ada"), ("who is it", "ADA"), ("Where?", "Oslo"), ("Where?", "Rome")]
    env = custom(write_csv(tmp_path / "t.csv", "question answer", rows))
    assert [task.id for task in env.tasks] == ["t-1", "t-3", "t-4"]
    said = capsys.readouterr().err
    assert "t-2 repeats t-1" in said
    assert "t-4 and t-3" in said


@pytest.mark.parametrize("name", ["data/test/a.jsonl", "splits/v1/test.jsonl", "a/b/c/d/eval.csv"])
def test_held_out_tasks_further_down_are_named(tmp_path, capsys, name):
    sums(tmp_path / "train.jsonl", range(20))
    (tmp_path / name).parent.mkdir(parents=True)
    sums(tmp_path / name, [50, 51])
    with pytest.raises(InputError, match=name):
        custom(tmp_path)
    sums(tmp_path / "dev.jsonl", [60])
    custom(tmp_path)
    assert name in capsys.readouterr().err


def test_hidden_folders_runs_and_virtual_environments_are_not_searched(tmp_path, capsys):
    sums(tmp_path / "train.jsonl", range(20))
    for name in (".git/x/test.jsonl", "runs/test/episodes.jsonl", "venv/lib/test.jsonl"):
        write_lines(tmp_path / name, [{"question": "Why?", "answer": "1"}])
    (tmp_path / "runs/test/config.yaml").touch()
    (tmp_path / "venv/pyvenv.cfg").touch()
    (tmp_path / "runs/up").symlink_to(tmp_path)
    assert set(custom(tmp_path).splits) == {"train", "validation"}
    assert "not read" not in capsys.readouterr().err


def test_a_folder_that_is_too_large_to_search_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("reflectgym.envs.data.splits.MOST_IN_A_FOLDER", 2)
    sums(tmp_path / "train.jsonl", range(20))
    for number in range(5):
        write_lines(tmp_path / f"images/all/{number}.png", [])
    custom(tmp_path)
    assert "images/all" in capsys.readouterr().err


@pytest.mark.parametrize("splits", [["train"], ["train", "test"]])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.json", '{"name": "x"}'),
        ("metadata.json", '{"name": "x", "tags": ["a", "b"]}'),
        ("prices.csv", "part,price\nnut,2\n"),
        ("config.json", '{"prompt": "You are brief.", "seed": 1}'),
        ("config.json", '{"prompt": "You are brief.", "stop": ["a"]}'),
        ("logs/old/eval_results.json", '{"accuracy": 1}'),
    ],
)
def test_a_file_with_no_tasks_is_named_and_the_folder_is_read(tmp_path, capsys, splits, name, text):
    for number, split in enumerate(splits):
        sums(tmp_path / f"{split}.jsonl", range(20 * number, 20 * number + 20))
    write_lines(tmp_path / name, []).write_text(text)
    assert sum(map(len, custom(tmp_path).splits.values())) == 20 * len(splits)
    assert f"not read as tasks: {name}." in capsys.readouterr().err


def test_a_word_of_a_phrase_marks_a_version_only_with_a_shared_question(tmp_path):
    sums(tmp_path / "test_york.jsonl", range(10))
    sums(tmp_path / "test_new_york.jsonl", range(10, 20))
    assert len(custom(tmp_path, split="test").tasks) == 20
    sums(tmp_path / "test_new_york.jsonl", range(9, 20))
    with pytest.raises(InputError, match="versions"):
        custom(tmp_path, split="test")


@pytest.mark.parametrize("name", ["old_test", "test_new_final", "test_final_v2", "Copy of test"])
def test_a_version_may_be_marked_anywhere_in_a_name(tmp_path, name):
    sums(tmp_path / "test.jsonl", [1])
    sums(tmp_path / f"{name}.jsonl", [2])
    with pytest.raises(InputError, match="versions"):
        custom(tmp_path, split="test")
