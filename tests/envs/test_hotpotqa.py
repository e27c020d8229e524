import gzip
import json
import os
import socket
import subprocess
import sys

import pyarrow.parquet
import pytest

from reflectgym import InputError
from reflectgym.envs import hotpotqa, make_env
from reflectgym.policies import OraclePolicy
from tests.helpers import call, hotpot_rows, play, write_hotpot


def hub_rows():
    return [
        {
            **{key: row[key] for key in ("question", "answer", "level", "type")},
            "id": row["_id"],
            "supporting_facts": {"title": [title for title, _ in row["supporting_facts"]], "sent_id": [0, 0]},
            "context": {"title": [t for t, _ in row["context"]], "sentences": [s for _, s in row["context"]]},
        }
        for row in hotpot_rows()
    ]


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def test_every_layout_and_format_gives_the_same_tasks(tmp_path):
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in hub_rows())
    (tmp_path / "a.json").write_text(json.dumps(hotpot_rows(), indent=2))
    (tmp_path / "b.JSON.GZ").write_bytes(gzip.compress(json.dumps(hotpot_rows()).encode()))
    (tmp_path / "c.jsonl").write_text(lines, encoding="utf-8-sig")
    (tmp_path / "d.json.gz").write_bytes(gzip.compress(lines.encode()))
    write_parquet(tmp_path / "e.parquet", hub_rows())
    first, *others = (make_env("hotpotqa", data=path).tasks for path in tmp_path.iterdir())
    assert len(first) == 8
    assert others == [first] * 4


def test_the_hub_gives_train_and_dev(tmp_path, monkeypatch):
    (tmp_path / "distractor").mkdir()
    for name, start in (
        ("validation-00000-of-00001", 0),
        ("train-00000-of-00002", 3),
        ("train-00001-of-00002", 6),
    ):
        write_parquet(tmp_path / "distractor" / f"{name}.parquet", hub_rows()[start : start + 3])
    monkeypatch.setattr(hotpotqa, "hub_snapshot", lambda *_: tmp_path)
    assert {split: len(tasks) for split, tasks in make_env("hotpotqa").splits.items()} == {
        "train": 4,
        "validation": 1,
        "dev": 3,
    }


def test_an_unreachable_hub_names_both_settings(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [
            sys.executable,
            "-c",
            "from reflectgym.cli.main import main; main(['play', 'env=hotpotqa'])",
        ]
        done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "env.data=" in done.stderr
    assert "REFLECTGYM_DATA" in done.stderr


def test_the_data_variable_is_used(hotpot_data, monkeypatch):
    monkeypatch.setenv("REFLECTGYM_DATA", str(hotpot_data.parent))
    assert [task.id for task in make_env("hotpotqa", split="dev").tasks] == ["q0", "q1", "q2"]


def test_splits_share_no_question(tmp_path):
    write_hotpot(tmp_path)
    leaked = {**hotpot_rows()[0], "_id": "copy"}
    (tmp_path / "more_train.json").write_text(json.dumps([leaked]))
    splits = make_env("hotpotqa", data=tmp_path).splits
    assert sorted(task.id for tasks in splits.values() for task in tasks) == [f"q{n}" for n in range(8)]


def test_the_pooled_corpus_is_the_same_for_every_split(hotpot):
    envs = [hotpot(split=split) for split in ("train", "validation", "dev")]
    assert len({env.describe_data()["corpus_fingerprint"] for env in envs}) == 1
    from_train = [call("retrieve", title="Tobias Quill")]
    assert "1961" in play(hotpot(), from_train).results[0].text
    assert "No such page" in play(hotpot(corpus="own"), from_train).results[0].text


@pytest.mark.parametrize("corpus", ["pooled", "own"])
def test_the_tools_find_pages_and_meet_each_need_once(hotpot, corpus):
    actions = [
        call("retrieve", title="Glass Harbor"),
        call("search", query="1987 film"),
        call("retrieve", title="glass harbour"),
        call("retrieve", title="Inés Oyarzún"),
        call("lookup", keyword="PAINTS"),
    ]
    results = play(hotpot(corpus=corpus, hits=1), actions).results
    assert results[0].text.startswith("No such page. Near titles: Glass Harbour")
    assert [result.met for result in results] == [(), (0,), (), (1,), ()]
    assert results[4].text == "[Inés Oyarzún] She also paints."


def test_a_lookup_that_uncovers_more_of_a_supporting_page_costs_nothing(tmp_path):
    (row, *_) = hotpot_rows()
    row["context"][1][1] = [
        *row["context"][1][1],
        *[" It is a long film."] * 9,
        " Zebras were hired as extras.",
    ]
    (tmp_path / "one.json").write_text(json.dumps([row]))
    env = make_env("hotpotqa", data=tmp_path / "one.json", result_chars=100)
    results = play(
        env, [call("retrieve", title="Glass Harbour"), *[call("lookup", keyword="zebras")] * 2]
    ).results
    assert "Zebras" not in results[0].text
    assert [result.wasted for result in results] == [False, False, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ('[{"question": "a"', "not valid JSON at line 1"),
        ("[1]", "Row 1 .* not an object"),
        ('[{"question": "a", "answer": "b"}]', "Row 1 .* has no 'context'. Expected HotpotQA"),
        (json.dumps([hotpot_rows()[0], {**hotpot_rows()[1], "answer": None}]), "Row 2 .*answer is None"),
        (json.dumps([{**hotpot_rows()[0], "context": "text"}]), "Row 1 .* can't be read"),
        (json.dumps(hotpot_rows()[:1] * 2), "The id q0 stands twice"),
    ],
    ids=range(7),
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "dev.json").write_text(content)
    with pytest.raises(InputError, match=message):
        make_env("hotpotqa", data=tmp_path / "dev.json")


@pytest.mark.parametrize("corpus", ["pooled", "own"])
def test_on_real_dev_the_oracle_meets_every_need_with_no_wasted_call(real_data, corpus):
    env = make_env("hotpotqa", data=real_data / "hotpotqa", split="dev", corpus=corpus)
    episodes = [rollout.episode for rollout in OraclePolicy().play(env, env.tasks)]
    assert len(episodes) == 591
    assert {
        (e.metrics["needs_met"], e.metrics["wasted_call_rate"], round(e.total_reward, 9)) for e in episodes
    } == {(1, 0, 1.5)}


def test_real_hub_rows_equal_the_official_ones(real_data):
    hub = make_env("hotpotqa", data=real_data / "hotpotqa_other_layouts/hub_rows.jsonl.gz", corpus="own")
    official = make_env(
        "hotpotqa", data=real_data / "hotpotqa/hotpot_dev_distractor_v1.json.gz", corpus="own"
    )
    assert hub.tasks == official.tasks[:100]


def test_missing_gold_paragraphs_are_reported(real_data, capsys):
    make_env(
        "hotpotqa", data=real_data / "hotpotqa_other_layouts/hotpot_dev_fullwiki_v1.json.gz", corpus="own"
    )
    assert "For 38 of 60 questions" in capsys.readouterr().err


@pytest.mark.parametrize("corpus", ["own", "pooled"])
def test_an_irrelevant_result_is_never_a_supporting_paragraph(hotpot, corpus):
    env = hotpot(corpus=corpus, faults={"rate": 1, "kinds": ["irrelevant"]})
    session = env.begin(env.tasks[0])
    shown = "".join(session.step(call("search", query="x"))[0] for _ in range(15))
    assert [result.fault for result in session.episode.results] == ["irrelevant"] * 15
    assert "Oyarzún" not in shown


def test_a_lookup_that_misses_offers_near_words_of_the_open_pages_only(hotpot):
    opening = call("retrieve", title="Glass Harbour")
    texts = [
        play(hotpot(), [opening, call("lookup", keyword=word)]).results[1].text
        for word in ("director", "paints")
    ]
    assert texts == ["No results. Near words: directed", "No results."]
