from concurrent.futures import ThreadPoolExecutor

import pytest

from reflectgym import InputError
from reflectgym.retrievers import Hit, Retriever, RetrieverSettings, build_retriever
from reflectgym.retrievers.fused import FusedRetriever
from reflectgym.retrievers.subquestions import split_request
from tests.retrievers.tiny import NEW_TOOLS, TOOLS


@pytest.fixture(params=[("bm25", False), ("dense", False), ("fused", False), ("fused", True)], ids=str)
def settings(request, tiny_encoder):
    name, subquestions = request.param
    return RetrieverSettings(name, tiny_encoder, subquestions)


def ids(retriever, query, k=20):
    return [hit.id for hit in retriever.search(query, k)]


def test_a_tools_own_text_finds_it_first(settings):
    retriever = build_retriever(settings, TOOLS)
    assert [ids(retriever, text, 1) for text in TOOLS.values()] == [[name] for name in TOOLS]
    assert retriever.describe()["name"] == settings.name


def test_ties_go_by_id_whatever_the_pools_order(settings):
    twins = {f"twin{n:03}": "play song" for n in reversed(range(130))}
    assert ids(build_retriever(settings, twins), "song", 3) == ["twin000", "twin001", "twin002"]


def test_odd_queries_and_empty_pools(settings):
    retriever = build_retriever(settings, TOOLS)
    assert ids(retriever, "") == ids(retriever, " \n") == ids(retriever, "song", 0) == []
    assert ids(retriever, "天気 🙂 \ud83d " + "play song " * 500)[0] in TOOLS
    empty = build_retriever(settings, {})
    assert ids(empty, "song") == []
    empty.add(TOOLS)
    assert ids(empty, "play song", 1) == ["music"]


def test_a_changed_pool_ranks_as_a_new_one(settings):
    changed = build_retriever(settings, TOOLS)
    changed.add(NEW_TOOLS)
    changed.remove(name for name in ["mail", "timer"])
    pool = {name: text for name, text in (TOOLS | NEW_TOOLS).items() if name not in ("mail", "timer")}
    query = "Send french message. Set alarm song."
    assert ids(changed, query) == ids(build_retriever(settings, pool), query)
    assert "translate" in ids(changed, query)


def test_a_refused_change_changes_nothing(settings):
    retriever = build_retriever(settings, TOOLS)
    before = retriever.search("set alarm song", 20)
    with pytest.raises(InputError, match="already holds 'music'"):
        retriever.add({**NEW_TOOLS, "music": "other"})
    with pytest.raises(InputError, match="no 'nope'"):
        retriever.remove(["music", "nope"])
    assert retriever.search("set alarm song", 20) == before


def test_threads_get_the_same_hits(settings):
    retriever, queries = build_retriever(settings, TOOLS), list(TOOLS.values()) * 4
    with ThreadPoolExecutor(4) as threads:
        hits = list(threads.map(lambda query: retriever.search(query, 3), queries))
    assert hits == [retriever.search(query, 3) for query in queries]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "dence"}, "Did you mean dense"),
        ({"dense_weight": 2}, "from 0 to 1"),
        ({"index": "x"}, "exact"),
    ],
)
def test_bad_settings_are_named(given, message):
    with pytest.raises(InputError, match=message):
        RetrieverSettings(**given)


def test_a_users_own_retriever_plugs_in(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from reflectgym.retrievers import Hit, Retriever\n"
        "class Last(Retriever):\n"
        "    def __init__(self, settings, documents): self.id = max(documents)\n"
        "    def search(self, query, k): return [Hit(self.id, 1.0)]\n"
        "def wrong(settings, documents): return documents\n"
        "def short(documents): return documents\n"
    )
    assert ids(build_retriever(RetrieverSettings(f"{tmp_path}/mine.py:Last"), TOOLS), "x") == ["weather"]
    for name, message in [("wrong", "must return"), ("short", "must be callable")]:
        with pytest.raises(InputError, match=message):
            build_retriever(RetrieverSettings(f"{tmp_path}/mine.py:{name}"), TOOLS)


class Fixed(Retriever):
    def __init__(self, **scores):
        self.hits = [Hit(*item) for item in scores.items()]

    def search(self, query, k):
        return self.hits[:k]


def test_bm25_decides_a_fused_ranking_only_where_dense_is_unsure():
    lexical = Fixed(b=30.0, a=3.0)
    assert ids(FusedRetriever(Fixed(a=0.5, b=0.45), lexical, 0.75), "q") == ["b", "a"]
    assert ids(FusedRetriever(Fixed(a=1.5, b=0.45), lexical, 0.75), "q") == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Find a flight. What does it cost? thanks", ["Find a flight.", "What does it cost?", "thanks"]),
        ("Book it and then mail Jo; play jazz", ["Book it", "mail Jo;", "play jazz"]),
        ("Ask Dr. Li and J. Doe for 3.5 kg at a.com, e.g. Monday", None),
        ("", []),
    ],
)
def test_requests_split_at_sentences_and_steps(text, parts):
    assert split_request(text) == ([text] if parts is None else parts)


def test_subquestions_keep_one_intent_from_crowding_out_another():
    pool = {f"rain{n}": f"rain wind forecast {n}" for n in range(3)} | {
        "music": "song songs",
        "x": "x",
        "y": "y",
    }
    pool |= {f"filler{n}": "other words here" for n in range(10)}
    query = "Rain forecast. Wind forecast. A song."
    assert "music" not in ids(build_retriever(RetrieverSettings(), pool), query, 3)
    assert "music" in ids(build_retriever(RetrieverSettings(subquestions=True), pool), query, 3)
