import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from reflectgym.episode import ToolSpec
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.policies.endpoint.native_calls import NativeCalls
from tests.cli.commands import command, refusal
from tests.helpers import QUESTIONS, answer, call
from tests.models import save_random_model
from tests.scripted_models import chat_server

KEY = "sk-a-made-up-key"


@pytest.fixture
def evaluate(tmp_path, hotpot_data, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    common = ["env=hotpotqa", f"env.data={hotpot_data}", "profile=cpu", "policy=endpoint", "model=served"]
    return lambda url, *settings, out="out": command(
        "evaluate", tmp_path / out, *common, f"endpoint.url={url}", *settings
    )


def gold(request):
    text = json.dumps(request["messages"], ensure_ascii=False)
    return next(expected for question, expected, *_ in QUESTIONS if question in text)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_episodes_run_at_once_with_calls_as_text(evaluate):
    together = threading.Barrier(3, timeout=20)

    def respond(request):
        together.wait()
        return answer(gold(request)) if len(request["messages"]) > 1 else call("search", query="Tern Island")

    with chat_server(respond) as (url, requests):
        results = evaluate(url, "endpoint.retries=0", "endpoint.key_variable=OPENAI_API_KEY")
    assert (results["metrics"]["em"], results["protocol"]["model"]) == (1, "served")
    assert "Grey Sound" in requests[-1]["messages"][-1]["content"]
    assert (requests[0]["authorization"], "tools" in requests[0]) == (f"Bearer {KEY}", False)


def test_native_calls_go_both_ways(evaluate):
    def respond(request):
        if len(request["messages"]) > 1:
            return answer(gold(request))
        function = {"name": "retrieve", "arguments": '{"title": "Tern Island"}'}
        return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}] * 2}

    with chat_server(respond) as (url, requests):
        assert evaluate(url, "endpoint.native_calls=true", "eval.limit=1")["metrics"]["em"] == 1
    assert [tool["function"]["name"] for tool in requests[0]["tools"]] == ["search", "retrieve", "lookup"]
    _, made, *replies = requests[1]["messages"]
    assert [(r["role"], r["tool_call_id"]) for r in replies] == [
        ("tool", c["id"]) for c in made["tool_calls"]
    ]
    assert "lighthouse" in replies[-1]["content"]


def test_tool_names_are_made_fit_for_the_protocol_and_stay_distinct():
    request = NativeCalls([ToolSpec("a.b"), ToolSpec("a_b"), ToolSpec("c.d")]).request(["Hi"])
    assert [tool["function"]["name"] for tool in request["tools"]] == ["a_b_0", "a_b", "c_d"]


@pytest.mark.parametrize("failure", ["status", "slow", "no choices"])
def test_a_request_that_keeps_failing_leaves_no_score_and_no_key(evaluate, tmp_path, capsys, failure):
    tries, over = Counter(), threading.Event()

    def respond(request):
        tries[expected := gold(request)] += 1
        if expected == "Łódź" and failure == "slow":
            over.wait(60)
        if expected == "Łódź":
            return (500, {"error": f"bad key {KEY}"}) if failure == "status" else (200, {"choices": []})
        return (429, {}) if tries[expected] == 1 else answer(expected)

    with chat_server(respond) as (url, _), pytest.raises(SystemExit):
        evaluate(url, "endpoint.retries=1", "endpoint.timeout=1", "endpoint.key_variable=OPENAI_API_KEY")
    over.set()
    said = capsys.readouterr().err
    assert "1 of 3 episodes failed" in said and KEY not in said
    assert tries["Łódź"] >= (2 if failure == "no choices" else 4)
    assert not (tmp_path / "out" / "results.json").exists()
    assert not any(KEY in path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file())


def test_attempts_add_pass_at_k_and_leave_the_first_attempts_scores(evaluate, tmp_path, capsys):
    tries = Counter()

    def respond(request):
        tries[expected := gold(request)] += 1
        replies = {
            "Łódź": ["Łódź", "no"],
            "14 kilometres": ["no", "14 kilometres"],
            "smoked eels": ["no", "eels"],
        }
        return f"Answer: {replies[expected][tries[expected] - 1]}"

    with chat_server(respond) as (url, requests):
        metrics = evaluate(url, "policy=cot", "eval.attempts=2", "policy.temperature=0.7")["metrics"]
    assert [metrics[name] for name in ("f1", "pass@2", "f1_best_of_2")] == pytest.approx(
        [1 / 3, 2 / 3, 8 / 9]
    )
    assert len({request["seed"] for request in requests}) == 6
    assert read_episodes(tmp_path / "out" / "episodes_attempt_2.jsonl")[2].answer == "eels"
    assert "by the gold answer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["policy=endpoint"], "endpoint.url=http"),
        (["policy=endpoint", "model=m", "endpoint.url=http://127.0.0.1:{port}/v1"], "Is it running?"),
        (["policy=endpoint", "model=m", "endpoint.url=http://me:" + KEY + "@127.0.0.1/v1"], "no password"),
        (["policy=endpoint", f"endpoint.key_variable={KEY}"], "name of an environment variable"),
        (["policy=oracle", "endpoint.model=m"], "does nothing"),
        (["policy=cot", "eval.attempts=2"], "Greedy attempts are all alike"),
    ],
)
def test_bad_settings(capsys, settings, said):
    message = refusal(capsys, "evaluate", "profile=cpu", *(one.format(port=free_port()) for one in settings))
    assert said in message and KEY not in message


@pytest.mark.slow
def test_a_real_server_writes_what_the_local_model_writes(evaluate, tmp_path, hotpot_data):
    model, port = save_random_model(tmp_path / "model"), free_port()
    serve = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    settings = ["env.max_steps=1", "policy.max_action_tokens=6", f"model={model}"]
    with (tmp_path / "log").open("w") as log:
        options = ["--device", "cpu", "--dtype", "float32"]
        server = subprocess.Popen(
            [*serve, *options], env={**os.environ, "HF_HUB_OFFLINE": "1"}, stdout=log, stderr=log
        )
    try:
        while server.poll() is None and not _listens(port):
            time.sleep(0.2)
        assert server.poll() is None, (tmp_path / "log").read_text()
        results = evaluate(f"http://127.0.0.1:{port}/v1", *settings)
    finally:
        server.kill()
        server.wait()
    command(
        "evaluate", tmp_path / "local", "env=hotpotqa", f"env.data={hotpot_data}", "profile=cpu", *settings
    )
    served, local = (
        [episode.steps[0].action.text.strip() for episode in read_episodes(tmp_path / out / "episodes.jsonl")]
        for out in ("out", "local")
    )
    assert (results["n"], results["errors"], results["cut_actions"]) == (3, 0, 3)
    assert served == local and all(served)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
