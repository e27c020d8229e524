"""Open-domain questions: their layouts, their sets, and their scores."""

import json
import shutil

import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.envs.qa import env as qa
from reflectgym.envs.qa.rows import read_row
from reflectgym.envs.qa.sets import SEVEN, known_set
from reflectgym.policies import OraclePolicy
from reflectgym.tools.corpus.wikipedia import open_dump
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.envs.qa_data import flashrag_row, passages, write_parquet, write_qa
from tests.envs.suite import play
from tests.envs.suite_data import write_lines

QUESTION = "who built the ferry?"


@pytest.fixture
def data(tmp_path):
    return write_qa(tmp_path / "qa")


def on_file(data, file, **settings):
    return make_env("qa", **{"data": file, "corpus": data / "corpus.jsonl", "split": None, **settings})


def sets_of(tasks):
    return list(dict.fromkeys(task.tags["set"] for task in tasks))


def verl(truth, prompt=QUESTION, **extra):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    return {"prompt": turns, "reward_model": {"ground_truth": truth}, "extra_info": extra}


@pytest.mark.parametrize(
    "row",
    [
        {"question": QUESTION, "golden_answers": ["O'Hare", "1912", " ", "O'Hare"]},
        {"question": QUESTION, "answer": ["O'Hare", 1912]},
        {"question": QUESTION, "answer": "O'Hare", "answer_aliases": ["1912"]},
        {"question": QUESTION, "answer": {"value": "O'Hare", "aliases": ["1912"]}},
        verl(["O'Hare", "1912"]),
        verl({"target": ["O'Hare", "1912"]}),
        verl("O'Hare<|answer_split|>1912"),
        verl("O'Hare", answer=["O'Hare", "1912"]),
        verl('["O\'Hare", "1912"]', answer="A worked solution."),
        verl("[\"O'Hare\" '1912']"),
        verl('{"target": ["O\'Hare", "1912"]}'),
        verl(["O'Hare", "1912"], f"Put the answer in <answer> tags. Question: {QUESTION}\n"),
        verl(["O'Hare", "1912"], "Use <search> to find out.", question=QUESTION),
    ],
    ids=lambda row: json.dumps(row)[-60:],
)
def test_every_layout_gives_the_same_question(row):
    found = read_row(row)
    assert (found.question, found.answers, found.titles) == (QUESTION, ("O'Hare", "1912"), ())


def test_text_that_only_looks_like_a_layout_stays_whole():
    found = read_row(verl("[sic] a | b", "Who wrote The Last Question: A Story?"))
    assert (found.question, found.answers) == ("Who wrote The Last Question: A Story?", ("[sic] a | b",))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": QUESTION}], "Row 1 .* has no 'golden_answers'"),
        ([{"question": QUESTION, "answer": [" "]}], "Row 1 .* has no answer"),
        ([{"question": QUESTION, "answer": 3.10}], "put it in quotes"),
        ([{"question": QUESTION, "golden_answers": [0], "choices": ["a"]}], "multiple-choice"),
        ([verl("a", f"Use <search>. {QUESTION}")], "add a question column"),
        ([verl("a", split="train"), verl("b", split="test")], "both train and held-out"),
        ([{"id": 1, "question": q, "answer": "a"} for q in "xy"], "qa/1 stands twice"),
    ],
    ids=range(7),
)
def test_a_file_that_would_be_misread_is_refused(data, tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        on_file(data, write_lines(tmp_path / "mine.jsonl", rows))


def test_a_set_is_known_by_its_spellings_and_by_no_more():
    names = ["searchR1_nq", "flashrag_nq_test", "owner/Bamboogle", "2Wiki", "hotpot_qa", "NQ-open.dev"]
    assert list(map(known_set, names)) == ["nq", "nq", "bamboogle", "2wikimultihopqa", "hotpotqa", "nq_open"]
    assert list(map(known_set, ["nq_hotpotqa_train", "musique_2hop", "test"])) == [None] * 3


def test_search_r1s_merged_files_give_the_tasks_of_flashrags_folders(data, tmp_path):
    for split, files in {"train": ["*/train.jsonl"], "test": ["*/test.jsonl", "*/dev.jsonl"]}.items():
        found = [(f, json.loads(line)) for p in files for f in data.glob(p) for line in f.open()]
        rows = [
            {
                **row,
                **verl({"target": row["golden_answers"]}, "<think>", index=0),
                "data_source": f.parent.name,
            }
            for f, row in found
        ]
        write_parquet(tmp_path / "merged" / f"{split}.parquet", rows)
    for split in ("train", "validation", "test"):
        merged, apart = (on_file(data, folder, split=split) for folder in (tmp_path / "merged", data))
        assert merged.tasks == apart.tasks
    assert sets_of(merged.tasks) == list(SEVEN)
    needs = {task.tags["set"]: task.needs and [need.evidence for need in task.needs] for task in merged.tasks}
    assert [needs[name] for name in ("nq", "hotpotqa", "musique")] == [None, *[["Lio Marsh", "Lioford"]] * 2]


def test_a_set_is_scored_on_test_or_else_on_dev(data, capsys):
    write_lines(data / "nq/dev.jsonl", [flashrag_row("nq", "dev", 9)])
    write_lines(data / "mine/val.jsonl", [flashrag_row("mine", "dev", 9)])
    env = on_file(data, data, test_sets=["mine", "HotpotQA", "nq"])
    assert [task.id for task in env.tasks] == [
        *("nq/test_10", "nq/test_11", "hotpotqa/dev_10", "hotpotqa/dev_11", "mine/dev_9")
    ]
    assert "dev.jsonl" in capsys.readouterr().err


def test_a_set_that_is_named_must_be_there(data):
    shutil.rmtree(data / "popqa")
    with pytest.raises(InputError, match=r"env.test_sets names popqa.* has: nq, triviaqa, hotpotqa"):
        on_file(data, data, test_sets=["nq", "popqa"])
    with pytest.raises(InputError, match=r"env\.train_sets names bamboogle"):
        on_file(data, data, train_sets=["bamboogle"], split="train")


def test_a_file_that_would_be_passed_over_is_refused(data):
    write_lines(data / "more.jsonl", [flashrag_row("nq", "test", 1)])
    with pytest.raises(InputError, match=r"more\.jsonl .* would be passed over"):
        on_file(data, data)


def test_no_test_question_of_any_set_is_trained_on(data):
    leak = {"id": "x", "question": "PopQA asks which river runs by Kipford?", "golden_answers": ["Kip"]}
    blank = {"id": "y", "question": "what is it", "golden_answers": []}
    write_lines(data / "nq/train.jsonl", [leak, blank, *(flashrag_row("nq", "train", n) for n in range(4))])
    env = on_file(data, data, train_sets=["nq", "hotpotqa"], split="train")
    ids = [task.id for task in (*env.tasks, *env.with_split("validation").tasks)]
    assert sorted(ids) == [f"{name}/train_{n}" for name in ("hotpotqa", "nq") for n in range(4)]


def test_the_hub_is_asked_only_for_what_is_played(data, monkeypatch):
    asked = []
    monkeypatch.setattr(qa, "hub_snapshot", lambda *request: asked.append(request) or data)
    with pytest.raises(InputError, match=r"Set env\.corpus="):
        make_env("qa")
    env = on_file(data, None)
    assert [files for _, files, _ in asked] == [
        [f"{name}/{split}.jsonl" for name, (_, split) in SEVEN.items()]
    ]
    assert sets_of(env.with_split("train").tasks) == ["nq", "hotpotqa"]
    env.with_split("validation")
    assert asked[1:] == [(qa.REPOSITORY, ["nq/train.jsonl", "hotpotqa/train.jsonl"], qa.REVISION)]


def test_a_limit_holds_for_each_set(data):
    env = on_file(data, data)
    assert [task.tags["set"] for task in env.subset(env.tasks, 1)] == list(SEVEN)


@pytest.mark.parametrize(
    ("source", "golds", "answer", "em", "f1"),
    [
        ("nq", ["Bob Hale", "The Hale Brothers"], "hale brothers!", 1, 1),
        ("nq", ["Ada", "Bob Hale", "Hale and two more"], "Hale", 0, 2 / 3),
        ("nq", ["no"], "no way", 0, 2 / 3),
        ("hotpotqa", ["no"], "no way", 0, 0),
        ("nq", ["---"], "---", 1, 1),
    ],
)
def test_the_best_alias_counts(data, tmp_path, source, golds, answer, em, f1):
    env = on_file(data, write_lines(tmp_path / "q.jsonl", [{**verl(golds), "data_source": source}]))
    metrics = play(env, f"{source}/file_0", answer=answer).metrics
    assert (metrics["em"], metrics["f1"]) == (em, pytest.approx(f1))


def test_rewards_for_supporting_facts_apply_only_where_a_set_has_them(data):
    env, search = on_file(data, data), ("search", {"query": "Kip Marsh Kipford"})
    plain, labelled = (
        play(env, task, search, answer="Kipwater") for task in ("nq/test_10", "hotpotqa/dev_10")
    )
    assert {"tool_match", "parameters"}.isdisjoint(
        env.rubric.scores(plain)
    ) and "needs_met" not in plain.metrics
    assert env.rubric.scores(plain)["answer"] == 1
    assert env.rubric.scores(labelled)["tool_match"] == labelled.metrics["needs_met"] == 1


def test_a_question_with_no_supporting_facts_is_taught_only_by_what_was_read(data):
    lost = {"question": "who rules the moon", "golden_answers": ["Zed"]}
    write_lines(data / "nq/train.jsonl", [*(flashrag_row("nq", "train", n) for n in range(4)), lost])
    env = on_file(data, data, train_sets=["nq"], split="train")
    tasks = [*env.tasks, *env.with_split("validation").tasks]
    shown = demonstrations(env.with_tasks(tasks), 9, seed=0, mistakes=0, noise=0)
    assert sorted(one.episode.answer for one in shown) == ["Adawater", "Bramwater", "Cleowater", "Dovwater"]
    assert all(one.episode.answer in one.episode.results[-1].text for one in shown)
    assert all(task.needs is None for task in tasks)


def test_every_layout_of_a_corpus_gives_the_same_passages(data, tmp_path):
    rows = [dict(zip(("title", "text"), row["contents"].split("\n"), strict=True)) for row in passages()]
    (tmp_path / "psgs.tsv").write_text(
        "\n".join(["text\ttitle", *(f"{r['text']}\t{r['title']}" for r in rows)])
    )
    rows = [{**row, "title": row["title"].strip('"')} for row in rows]
    (tmp_path / "array.json").write_text(json.dumps(rows, indent=1))
    files = [write_lines(tmp_path / "beir.jsonl", rows), write_parquet(tmp_path / "rows.parquet", rows)]
    for file in (*files, tmp_path / "psgs.tsv", tmp_path / "array.json"):
        assert list(open_dump(file)) == list(open_dump(data / "corpus.jsonl"))
    (untitled,) = open_dump(write_lines(tmp_path / "bare.jsonl", [{"id": 0, "contents": "One line."}]))
    assert (untitled.title, untitled.text) == ("passage 0", "One line.")


def test_the_real_files_load_whole_and_the_oracle_solves_them(real_data):
    env = make_env("qa", data=real_data / "qa", split=None)
    names = [task.tags["set"] for task in env.tasks]
    assert {name: names.count(name) for name in names[:150]} == {"nq": 17, "bamboogle": 125, "nq_open": 3610}
    assert env.describe_data()["corpus_passages"] == 1000
    assert all(one.episode.metrics["em"] for one in OraclePolicy().play(env, env.tasks))
