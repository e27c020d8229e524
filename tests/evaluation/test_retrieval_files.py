"""No file of retrieval data is passed over, and a trained query is known in any spelling."""

import json

import pytest

from reflectgym import InputError
from reflectgym.evaluation.retrieval.data import HELD_OUT, Query, RetrievalData
from reflectgym.evaluation.retrieval.layouts import load_retrieval_data
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.io.cache import fingerprint
from reflectgym.retrievers import RetrieverSettings
from tests.evaluation.test_retrieval_data import beir, write_rows

TRAINED, OTHER = Query("a", "Will it rain?", ("sky",)), Query("b", "Is it windy?", ("sky",))
DATA = RetrievalData(
    {"sky": "rain and wind"}, {"train": [TRAINED, OTHER], "test": [Query("c", "will it rain", ("sky",))]}
)


@pytest.mark.parametrize("key", [TRAINED.key, fingerprint(["will it rain?"])], ids=["today", "format 1"])
def test_a_trained_query_is_refused_in_any_spelling(key):
    for split in ("train", "test"):
        with pytest.raises(InputError, match="trained on 1 of"):
            evaluate_retrieval(DATA, RetrieverSettings(), split, refused={key})
    train = RetrievalData(DATA.tools, {"train": DATA.split("train")})
    assert train.with_held_out({key}).split(HELD_OUT) == [OTHER]


def test_judgements_in_another_format_are_named(tmp_path):
    beir(tmp_path)
    (tmp_path / "qrels" / "dev.csv").write_text("q,01,1\n")
    with pytest.raises(InputError, match=r"dev\.csv"):
        load_retrieval_data(tmp_path)


def test_a_split_with_an_unknown_name_is_named(tmp_path):
    write_rows(tmp_path / "tool.jsonl", [{"api_name": "rain", "api_description": "Wet", "parameters": {}}])
    for name in ("dev.jsonl", "test.jsonl"):
        write_rows(tmp_path / name, [{"id": name, "query": "Rain?", "calling": [{"api": "rain"}]}])
    with pytest.raises(InputError, match=r"test\.jsonl"):
        load_retrieval_data(tmp_path)


def test_a_copy_of_a_group_does_not_count_twice(tmp_path):
    api = {"category_name": "Sky", "tool_name": "Rain", "api_name": "now", "api_description": ""}
    api |= {"required_parameters": [], "optional_parameters": []}
    row = {"api_list": [api], "query": "Wet?", "relevant APIs": [["Rain", "now"]], "query_id": 1}
    for name in ("G1_tool.json", "G1_tool - Copy.json"):
        (tmp_path / name).write_text(json.dumps([row]))
    with pytest.raises(InputError, match=r"G1_tool - Copy\.json, G1_tool\.json"):
        load_retrieval_data(tmp_path)
