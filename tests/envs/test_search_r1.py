"""`preset=search_r1`: its turns, its cuts, its reward, and how it uses a retrieval server."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reflectgym import Call, InputError, Status, Stop, write_action
from reflectgym.envs import make_env
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.inputs import code_named
from reflectgym.experiment.layers import load_config
from reflectgym.policies.rollout import recording_errors
from reflectgym.tools.corpus.server import _Client
from tests.envs.qa_data import write_qa
from tests.envs.test_wikipedia import server  # noqa: F401
from tests.helpers import answer, play
from tests.models import byte_tokenizer, random_policy


@pytest.fixture
def data(tmp_path):
    return write_qa(tmp_path / "qa")


@pytest.fixture
def config(data):
    basis = {"env.name": "qa", "preset": "search_r1", "profile": "cpu", "model": "tiny"}
    basis |= {"env.data": str(data), "env.corpus": str(data / "corpus.jsonl")}
    return lambda saved=None, **given: load_config(basis | given, saved)


def search(*queries):
    return write_action(thought="Hm.", calls=[Call("search", {"query": query}) for query in queries])


def keep_the_server_busy(monkeypatch, until):
    """No request is sent before so many queries have come, as if an earlier one took that long."""
    arrived, hits = threading.Barrier(until, timeout=60), _Client.hits
    monkeypatch.setattr(_Client, "hits", lambda *arguments: (arrived.wait(), hits(*arguments))[1])


def test_training_is_pure_rl_on_nq_and_hotpotqa(config):
    found = config(model="Qwen/Qwen2.5-3B-Instruct")
    assert (found.warmup.episodes, found.correction.episodes, found.env.reflection) == (0, 0, "off")
    assert (found.policy.max_action_tokens, found.policy.max_tokens, found.eval.limit) == (500, 4096, None)
    assert (found.env.result_tokens, found.env.tokenizer) == (500, "Qwen/Qwen2.5-3B-Instruct")
    tasks = build_env(config(), "train").tasks
    assert {task.tags["set"] for task in tasks} == {"nq", "hotpotqa"}
    assert all(task.question.count("?") == 1 for task in tasks)


def test_an_episode_has_four_searches_of_one_query_and_a_turn_to_answer(config):
    env = build_env(config(), "test")
    turns = [search("Ada", "Bram"), search("Cleo"), search("Dov"), search("Edda")]
    episode = play(env, [*turns, answer("Kipwater")])
    assert [result.status == Status.OK for result in episode.results] == [True, False, True, True, True]
    assert "Bram" not in episode.steps[0].observation and episode.total_reward == 1
    late = play(env, [*turns, search("Finn")])
    assert late.stop == Stop.STEP_LIMIT and "not run" in late.results[-1].text


def test_repeating_a_search_does_not_cost_the_turn_to_answer(config):
    assert play(build_env(config(), "test"), [*[search("Ada")] * 4, answer("Kipwater")]).total_reward == 1


def test_a_run_under_the_preset_needs_no_trust(config):
    assert list(code_named(config().portable())) == []


def test_the_return_is_the_exact_match_alone(config):
    env = build_env(config(), "test")
    task = next(task for task in env.tasks if task.needs)
    episodes = [
        play(env, ["junk", "<answer>the Kipwater</answer>"], task),
        play(env, [search("Kip Marsh Kipford"), answer("Kipwater river")], task),
    ]
    assert [(one.total_reward, one.metrics["needs_met"]) for one in episodes] == [(1, 0), (0, 1)]


def test_a_result_is_cut_in_tokens_and_what_was_cut_off_is_not_found(data, tmp_path, hotpot):
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    whole = play(hotpot(), [search("Glass Harbour Inés Oyarzún")]).results[0]
    first, second = whole.text.split("\n")
    for shown, met in ((first, 1), (f"{first}\n{second[:30]}".rstrip(), 2), (whole.text, 2)):
        env = hotpot(result_tokens=len(shown.encode()), tokenizer=tmp_path / "bytes")
        (result,) = play(env, [search("Glass Harbour Inés Oyarzún")]).results
        assert (result.text, len(result.met)) == (shown, met)
    for tokenizer in (None, data):
        with pytest.raises(InputError, match=r"env\.tokenizer="):
            hotpot(result_tokens=5, tokenizer=tokenizer)


def test_a_policy_with_no_tokenizer_is_never_said_to_have_been_cut(config, capsys):
    served = {"policy.name": "endpoint", "endpoint.url": "http://localhost:8000/v1", "endpoint.model": "m"}
    assert config(**served).env.result_tokens is None
    assert "Set env.tokenizer=" in capsys.readouterr().err
    assert config(**served, **{"env.tokenizer": "mine"}).env.result_tokens == 500
    saved = {"env": {"tokenizer": "old"}}
    assert config(saved, model="new").env.tokenizer == "new"
    assert config({**saved, "given": ["env.tokenizer"]}, model="new").env.tokenizer == "old"


def test_a_protocol_that_uses_none_of_this_is_as_it_was(hotpot):
    assert {"strict_turns", "result_tokens", "tokenizer"}.isdisjoint(hotpot().protocol([]))


def test_all_the_queries_that_wait_for_a_server_go_in_one_request(data, server, monkeypatch):  # noqa: F811
    env = make_env("qa", data=data, search_url=server[0], max_steps=2, strict_turns=True)
    policy, numbers, count = random_policy(batch_size=80), itertools.count(), 80
    words = ("eels", "copper")
    monkeypatch.setattr(policy.chat, "text", lambda _: search(f"{words[(n := next(numbers)) % 2]} {n}"))
    server[1]["requests"].clear()
    keep_the_server_busy(monkeypatch, until=count)
    rollouts = policy.play(env, env.tasks[:1] * count)
    assert [len(request["queries"]) for _, request in server[1]["requests"]] == [count]
    for episode in (one.episode for one in rollouts):
        title = "[Kettle Bay]" if "eels" in episode.steps[0].action.text else "[Upper Fenn]"
        assert episode.results[0].text.startswith(title)


def test_threads_and_processes_never_overlap_their_requests(data, server):  # noqa: F811
    script = (
        "import sys; from reflectgym.tools.corpus.server import ServedCorpus\n"
        "corpus = ServedCorpus(sys.argv[1], 30); print(flush=True)\n"
        "for n in range(10): corpus.search(f'other {n}', 3)"
    )
    env = make_env("qa", data=data, search_url=server[0], tool_timeout=5)
    server[1]["seconds"] = 0.03
    with subprocess.Popen([sys.executable, "-c", script, server[0]], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(24) as workers:
            steps = list(workers.map(lambda n: env.begin(env.tasks[0]).step(search(f"eels {n}x")), range(24)))
    assert other.returncode == 0 and all("Result: [Kettle Bay]" in step[0] for step in steps)
    assert server[1]["most_at_once"] == 1
    assert sum("eels" in request["queries"][0] for _, request in server[1]["requests"]) < 24


def test_a_query_that_breaks_the_server_fails_only_its_own_episode(data, server, monkeypatch):  # noqa: F811
    env = make_env("qa", data=data, search_url=server[0])
    server[1]["poison"] = "bad"
    sessions = {query: env.begin(env.tasks[0]) for query in ("eels", "bad", "copper", "film")}
    keep_the_server_busy(monkeypatch, until=4)

    def step(query):
        with recording_errors(sessions[query]):
            sessions[query].step(search(query))

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(step, sessions))
    assert max(len(request["queries"]) for _, request in server[1]["requests"]) == 4
    assert [query for query, session in sessions.items() if session.episode.error] == ["bad"]
