import json

import pytest

from reflectgym import Call, InputError, Need, Task, ToolSpec
from reflectgym.evaluation.retrieval.data import Query, from_tasks
from reflectgym.evaluation.retrieval.layouts import load_retrieval_data
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.retrievers import RetrieverSettings

HEADER = "query-id\tcorpus-id\tscore\n"
CORPUS = [{"_id": "01", "title": "Weather", "text": "rain"}, {"_id": 2, "text": "song"}]
QUERIES = [{"_id": "q", "text": "Wet?", "metadata": {"subquestions": [{"text": "Rain?", "gold": ["01"]}]}}]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def beir(folder, qrels=HEADER + "q\t01\t1\n", corpus=CORPUS, queries=QUERIES):
    write_rows(folder / "corpus.jsonl", corpus)
    write_rows(folder / "queries.jsonl", queries)
    (folder / "qrels").mkdir()
    (folder / "qrels" / "test.tsv").write_bytes(qrels.encode())
    return load_retrieval_data(folder)


@pytest.mark.parametrize(
    "qrels",
    [
        HEADER + "q\t01\t2\n",
        "q\t01\t2",
        "\ufeffQuery-ID\tcorpus_id\tscore\r\n\r\nq \t01\t2.0\t\r\n\t\t\r\n",
        HEADER + '"q"\t"01"\t"2"\nq\t01\t2\nq\t2\t0\n',
    ],
)
def test_beir_as_people_save_it(tmp_path, qrels):
    data = beir(tmp_path, qrels)
    assert data.tools == {"01": "Weather rain", "2": "song"}
    assert data.queries == {"test": [Query("q", "Wet?", ("01",), (Query("q/0", "Rain?", ("01",)),), (2,))]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"qrels": HEADER + "q\t1\t1\n"}, "the tool '1', which is not in the pool"),
        ({"qrels": HEADER + "p\t01\t1\n"}, "the query 'p'"),
        ({"qrels": "q,01,1\n"}, "Line 1 .* with tabs"),
        ({"qrels": "corpus-id\tquery-id\tscore\n01\tq\t1\n"}, "in that order"),
        ({"qrels": HEADER + "q\t01\t1\nq\t01\t0\n"}, "Line 3 .* second score"),
        ({"qrels": HEADER}, "no rows"),
        ({"corpus": [*CORPUS, {"_id": "2", "text": "other"}]}, "two different texts"),
        ({"corpus": [{"id": "01", "text": "x"}]}, "Row 1 .* lacks the field '_id'"),
        ({"queries": [{"_id": "q", "text": None}]}, "wrong form"),
        ({"queries": [{"_id": "q", "text": " "}]}, "needs a text"),
    ],
)
def test_bad_beir_files_are_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        beir(tmp_path, **files)


def test_an_unknown_layout_names_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"BEIR.*StableToolBench.*Seal-Tools"):
        load_retrieval_data(tmp_path)


def test_seal_tools(tmp_path):
    write_rows(
        tmp_path / "tool.jsonl",
        [{"api_name": "getRain", "api_description": "Wet", "parameters": {"city": {}}}],
    )
    write_rows(tmp_path / "dev.jsonl", [{"id": "d", "query": "Rain?", "calling": [{"api": "getRain"}] * 2}])
    data = load_retrieval_data(tmp_path)
    assert (data.tools, data.queries) == (
        {"getRain": "get Rain. Wet. city"},
        {"dev": [Query("d", "Rain?", ("getRain",))]},
    )


def test_stabletoolbench_pools_every_api_list(tmp_path):
    for group, name in [("G1_tool", "now"), ("G2_category", "later")]:
        api = {"category_name": "Sky", "tool_name": "Rain", "api_name": name, "api_description": None}
        api |= {"required_parameters": [{"name": "city"}], "optional_parameters": []}
        row = {"api_list": [api], "query": name, "relevant APIs": [["Rain", name]], "query_id": 1}
        (tmp_path / f"{group}.json").write_text(json.dumps([row]))
    data = load_retrieval_data(tmp_path)
    assert data.tools == {"Rain :: now": "Sky Rain now. city", "Rain :: later": "Sky Rain later. city"}
    assert [query.id for query in data.split(data.test_split())] == ["G1_tool/1", "G2_category/1"]


def test_an_environments_tasks():
    tools, needs = [ToolSpec("a"), ToolSpec("b")], tuple(Need(Call(name, {})) for name in "aba")
    task = Task("t", "Do it", needs=needs, extra={"subquestions": ["x", "y", "z"]})
    (query,) = from_tasks(tools, {"train": [task, Task("none", "Hello", needs=())]}).split("train")
    assert query.gold == ("a", "b")
    assert [(part.text, *part.gold) for part in query.subquestions] == [("x", "a"), ("y", "b"), ("z", "a")]
    with pytest.raises(InputError, match="one sub-question for each"):
        from_tasks(tools, {"train": [Task("t", "Do it", needs=needs, extra={"subquestions": ["x"]})]})
    with pytest.raises(InputError, match="Two tools are named a"):
        from_tasks(tools * 2, {"train": [task]})


@pytest.mark.parametrize(
    ("name", "tools", "queries", "low", "high"),
    [
        ("toollens", 464, 1877, 0.28, 0.36),
        ("stabletoolbench", 2474, 763, 0.6, 0.72),
        ("seal_tools", 4076, 700, 0.78, 0.9),
    ],
)
def test_real_data_loads_whole_and_bm25_scores_as_known(real_data, name, tools, queries, low, high):
    results = evaluate_retrieval(load_retrieval_data(real_data / name), RetrieverSettings(), limit=300)
    assert (results["protocol"]["pool_size"], results["protocol"]["tasks_in_split"]) == (tools, queries)
    assert low < results["metrics"]["ndcg@5"] < high
