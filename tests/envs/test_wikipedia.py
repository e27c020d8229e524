"""The published protocol: a dump of Wikipedia, or a server of one."""

import copy
import gzip
import json
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reflectgym import InputError
from reflectgym.envs import hotpotqa, make_env
from reflectgym.experiment.layers import load_config
from reflectgym.policies import OraclePolicy
from reflectgym.tools.corpus import wikipedia
from reflectgym.tools.corpus.reader import Corpus
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.cli.commands import command, refusal
from tests.envs.qa_data import passages
from tests.helpers import PAGES, call, play, write_hotpot

DOCUMENTS = [
    {"id": f"{title} {index}", "contents": f'"{title}"\n{sentence.strip()}'}
    for title, sentences in {**PAGES, 'The ""Gull""': ["A boat \ud83d."]}.items()
    for index, sentence in enumerate(sentences)
]
DOCUMENTS[-1:-1] = passages()
LINES = "".join(json.dumps(document) + "\n" for document in DOCUMENTS)


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "wiki.jsonl").write_text(LINES)
    return tmp_path / "wiki.jsonl"


@pytest.fixture
def server():
    """(its address, its state). It ranks by shared words."""
    state, open_requests = {"status": 200, "requests": [], "most_at_once": 0}, []

    def hits(query, count):
        words = query.lower().split()
        best = sorted(
            DOCUMENTS, key=lambda d: -sum(d["contents"].lower().count(w) for w in words if w.isalpha())
        )
        return [{"document": document, "score": 1} for document in best[:count]]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state["requests"].append((self.path, request))
            open_requests.append(self)
            state["most_at_once"] = max(state["most_at_once"], len(open_requests))
            time.sleep(state.get("seconds", 0))
            found = [hits(query, request["topk"]) for query in request["queries"]]
            open_requests.remove(self)
            self.send_response(500 if state.get("poison") in request["queries"] else state["status"])
            self.end_headers()
            self.wfile.write(json.dumps(state.get("reply", {"result": found})).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{served.server_port}", state
        served.shutdown()


def test_every_form_of_the_dump_gives_the_same_corpus(dump, tmp_path):
    (tmp_path / "plain.jsonl.GZ").write_bytes(gzip.compress(LINES.encode()))
    (tmp_path / "windows.jsonl").write_text(LINES.replace("}\n", "}\r\n\r\n"), encoding="utf-8-sig")
    with tarfile.open(tmp_path / "wiki-18.jsonl.gz", "w:gz") as archive:
        archive.add(dump, "data/wiki_dump.jsonl")
    first, *others = (list(wikipedia.open_dump(path)) for path in tmp_path.iterdir())
    assert others == [first] * 3
    assert (len(first), first[0].title, first[-1].title) == (len(DOCUMENTS), "Glass Harbour", 'The "Gull"')


def test_a_dump_is_read_once_and_again_when_it_changes(dump, hotpot, monkeypatch):
    before = hotpot(corpus=dump).describe_data()
    with monkeypatch.context() as patch:
        patch.delattr(wikipedia, "_passages")
        assert hotpot(corpus=dump).describe_data() == before
    dump.write_text(LINES.replace("1954", "19540"))
    assert hotpot(corpus=dump).describe_data()["corpus_fingerprint"] != before["corpus_fingerprint"]


def test_hotpotqa_is_parsed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    tasks = make_env("hotpotqa", data=write_hotpot(tmp_path), split="dev").tasks
    with monkeypatch.context() as patch:
        patch.delattr(hotpotqa, "read_rows")
        assert copy.deepcopy(make_env("hotpotqa", data=tmp_path, split="dev").tasks) == tasks
    file = tmp_path / "hotpot_dev_distractor_v1.json"
    file.write_text(file.read_text().replace('"answer": "14', '"answer": "15'))
    assert make_env("hotpotqa", data=tmp_path, split="dev").tasks[1].answers == ("15 kilometres",)


def test_a_stored_corpus_ranks_as_one_in_memory(hotpot):
    env = hotpot()
    plain = Corpus(env.pooled.ordered, env.retriever)
    assert plain.describe() == env.pooled.describe()
    for query in ("kettle bay", "Who was born in 1961?", "island film", "is"):
        assert plain.search(query, 4) == env.pooled.search(query, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no passages"),
        (LINES + '{"id": "1", "body": "x"}', f"Line {len(DOCUMENTS) + 1} .* has no 'contents'"),
        ('{"contents": "One line"}', "no title line"),
        ('{"id": "1", "contents": null}', "no title line"),
        ("id\ttext\ttitle\n", "Line 1 .* Expected JSON Lines"),
    ],
    ids=range(5),
)
def test_a_bad_dump_names_the_cause(dump, hotpot, content, message):
    dump.write_text(content)
    with pytest.raises(InputError, match=message):
        hotpot(corpus=dump)


@pytest.mark.parametrize("source", ["corpus", "search_url"])
def test_the_preset_plays_the_published_protocol(tmp_path, hotpot_data, dump, server, source):
    where = f"env.{source}={dump if source == 'corpus' else server[0]}"
    settings = ["env=hotpotqa", f"env.data={hotpot_data}", "preset=search_r1", where, "policy=oracle"]
    results = command("evaluate", tmp_path / "run", *settings)
    protocol = results["protocol"]
    assert [protocol[key] for key in ("hits", "max_steps", "metric", "search_only")] == [3, 5, "em", True]
    assert (results["metrics"]["em"], results["metrics"]["needs_met"]) == (1, 1)
    assert "retrieve(" not in (tmp_path / "run/episodes.jsonl").read_text()


def test_demonstrations_use_only_the_tools_on_offer(hotpot, dump):
    shown = demonstrations(hotpot(corpus=dump, search_only=True), 3, seed=0, mistakes=0, noise=0)
    assert {result.call.name for one in shown for result in one.episode.results} == {"search"}


def test_the_preset_needs_wikipedia_and_wins_over_a_saved_run(capsys):
    assert "Set env.corpus=" in refusal(capsys, "evaluate", "env=hotpotqa", "preset=search_r1")
    assert "is for env=hotpotqa" in refusal(capsys, "evaluate", "preset=search_r1")
    saved = {
        "env": {"name": "hotpotqa", "hits": 2, "k": 7},
        "eval": {"limit": 100},
        "preset": None,
    }
    config = load_config({"preset": "search_r1", "env.corpus": "wiki.jsonl", "profile": "cpu"}, saved)
    assert (config.env.hits, config.env.k, config.eval.limit) == (3, 7, None)


def test_a_servers_ranking_is_shown_as_it_comes(hotpot, server):
    (result,) = play(hotpot(search_url=server[0], hits=1), [call("search", query="smoked eels")]).results
    assert result.text == "[Kettle Bay] Kettle Bay is a town known for smoked eels."
    assert server[1]["requests"][-1] == (
        "/retrieve",
        {"queries": ["smoked eels"], "topk": 1, "return_scores": True},
    )


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 404}, {"reply": {"hits": []}}])
def test_a_failing_server_is_an_error_and_never_a_low_score(hotpot, server, fault):
    env = hotpot(search_url=server[0])
    server[1].update(fault)
    assert all("ServiceError" in rollout.episode.error for rollout in OraclePolicy().play(env, env.tasks))
    with pytest.raises(InputError, match=r"Check env\.search_url"):
        hotpot(search_url=server[0])
