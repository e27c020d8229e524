"""The server, with OpenEnv's own client or a bare socket, on loopback."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager

import gymnasium as gym
import pytest
import requests

from reflectgym import InputError
from reflectgym.actions import MAX_ACTION_CHARS, MAX_THOUGHT_CHARS
from reflectgym.integrations.openenv.settings import ServeSettings
from tests.integrations.cases import (
    ANSWER,
    GOLD,
    ROOT,
    Notes,
    call,
    case,
    each_env,
    each_outage,
    played,
    run_example,
    snippet,
)

pytest.importorskip("openenv")

from openenv import GenericEnvClient
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from reflectgym.integrations.openenv.server import READ_FACTOR, address_of, build_server, listen

LONGEST = "😀" * MAX_THOUGHT_CHARS + "</think>" + "😀" * MAX_ACTION_CHARS
PATIENCE = 60  # only so that a broken server fails a test, and doesn't hang it


@contextmanager
def serving(env, **limits):
    settings = ServeSettings(port=0, **limits)
    with listen(settings) as listener:
        server, url = build_server(env, settings), address_of(listener)
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def client_of(url):
    return GenericEnvClient(base_url=url).sync()


def socket_to(url, **options):
    return connect(f"{url.replace('http', 'ws')}/ws", proxy=None, **options)


def send(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))


def reply(socket):
    return json.loads(socket.recv(PATIENCE))["data"]


def wait_for_sessions(url, count):
    deadline = time.monotonic() + PATIENCE
    while (found := requests.get(f"{url}/sessions").json()["active_sessions"]) != count:
        assert time.monotonic() < deadline, found
        time.sleep(0.02)


def as_gymnasium(result):
    """Whole, so that a comparison shows that nothing else is sent."""
    info = dict(result.metadata)
    (text,) = result.observation.values()
    if result.reward is None:
        return text, info
    terminated, truncated = info.pop("terminated"), info.pop("truncated")
    assert result.done == (terminated or truncated)
    return text, result.reward, terminated, truncated, info


def assert_repeats(client, episodes):
    for one in episodes:
        assert as_gymnasium(client.reset(task_id=one.task_id)) == one.start
        assert as_gymnasium(client.reset(seed=one.seed)) == one.start
        assert [as_gymnasium(client.step({"text": action})) for action in one.actions] == one.outcomes


@each_env
def test_it_plays_as_gymnasium_does(name, tmp_path):
    env, episodes = case(name, tmp_path)
    with serving(env) as url, client_of(url) as client:
        assert_repeats(client, episodes)


def at_once(url, scripts):
    """Each script is a seed and its actions. Every session has begun before any takes a step."""

    async def play(client, actions):
        return [as_gymnasium(await client.step({"text": action})) for action in actions]

    async def main():
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(GenericEnvClient(base_url=url)) for _ in scripts]
            await asyncio.gather(*(c.reset(seed=s) for c, (s, _) in zip(clients, scripts, strict=True)))
            wait_for_sessions(url, len(scripts))
            return await asyncio.gather(*map(play, clients, [actions for _, actions in scripts]))

    outcomes = asyncio.run(main())
    wait_for_sessions(url, 0)
    return outcomes


@pytest.mark.parametrize("name", ["toolworld", "workbench", "mixture"])
def test_64_sessions_at_once_each_play_as_gymnasium_does(name, tmp_path):
    env, episodes = case(name, tmp_path, count=64)
    with serving(env) as url:
        assert at_once(url, [(one.seed, one.actions) for one in episodes]) == [e.outcomes for e in episodes]


def test_64_sessions_on_one_task_keep_their_own_state():
    with serving(Notes()) as url:
        outcomes = at_once(url, [(0, [call("note", text=f"{x}{n}") for x in "abc"]) for n in range(64)])
    assert [own[-1][0].splitlines()[0] for own in outcomes] == [f"Result: a{n} b{n} c{n}" for n in range(64)]


def test_one_sessions_seed_does_not_steer_anothers_tasks():
    made = gym.make("reflectgym/ToolWorld-v0", train_tasks=200)
    with serving(made.unwrapped) as url, client_of(url) as first, client_of(url) as second:
        first.reset(seed=1), second.reset(seed=2), second.reset()
        made.reset(seed=1)
        assert as_gymnasium(first.reset()) == made.reset()


def test_a_client_over_the_limit_is_refused_until_a_session_is_free():
    with serving(Notes(), max_sessions=2) as url, client_of(url) as first:
        first.reset()
        with client_of(url) as second:
            second.reset()
            with pytest.raises(RuntimeError, match=r"at capacity: 2/2"), client_of(url) as third:
                third.reset()
        wait_for_sessions(url, 1)
        with client_of(url) as third:
            assert not third.reset().done
        assert first.step({"text": ANSWER}).done


class Gate:
    """A reward that holds a step until it is let through."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()

    def __call__(self, episode):
        self.reached.set()
        assert self.open.wait(PATIENCE)


VANISHING = """
import json, sys
from websockets.sync.client import connect
with connect(sys.argv[1], proxy=None) as socket:
    for kind, data in (("reset", {}), ("step", {"text": "Hm."})):
        socket.send(json.dumps({"type": kind, "data": data}))
        socket.recv()
    print("stepped", flush=True)
    input()
"""


@pytest.mark.parametrize("during_a_step", [False, True])
def test_a_client_that_is_killed_frees_its_session_and_its_tools(during_a_step):
    gate, closed = Gate(), []

    class Watched(Notes):
        def close(self):
            closed.append(hasattr(self, "episode") and len(self.episode.steps))
            super().close()

    with serving(Watched(rewards={"gate": {"function": gate}}), max_sessions=1) as url:
        words = [sys.executable, "-c", VANISHING, f"{url.replace('http', 'ws')}/ws"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert gate.reached.wait(PATIENCE)
            if not during_a_step:
                gate.open.set()
                assert process.stdout.readline() == "stepped\n"
            process.kill()
        gate.open.set()
        wait_for_sessions(url, 0)
        with client_of(url) as client:
            client.reset()
            assert client.step({"text": ANSWER}).done
            assert closed[-1] == 1


def test_silence_ends_a_session_but_a_slow_step_does_not():
    gate = Gate()
    with serving(Notes(rewards={"gate": {"function": gate}}), idle_seconds=2) as url, socket_to(url) as slow:
        send(slow, "reset"), send(slow, "step", text=ANSWER)
        assert gate.reached.wait(PATIENCE)
        with client_of(url) as client, socket_to(url) as silent:
            client.reset()
            assert "2 seconds of silence" in reply(silent)["message"]
            with pytest.raises(ConnectionClosed):
                reply(silent)
            wait_for_sessions(url, 1)
            with pytest.raises(RuntimeError, match=r"serve\.idle_seconds"):
                client.step({"text": ANSWER})
        gate.open.set()
        assert [reply(slow)["done"], reply(slow)["done"]] == [False, True]


def test_a_message_over_the_limit_is_refused_and_is_no_step():
    with serving(Notes(), max_message_bytes=1000) as url, client_of(url) as client:
        client.reset()
        with pytest.raises(RuntimeError, match=r"the limit is 1,000 \(serve\.max_message_bytes\)"):
            client.step({"text": "x" * 1000})
        assert client.state()["step_count"] == 0
        assert client.step({"text": call("note", text="fits")}).observation["text"].startswith("Result: fits")
        with pytest.raises(ConnectionClosed, match="too big"):
            client.step({"text": "x" * 1000 * READ_FACTOR})
        wait_for_sessions(url, 0)
        assert requests.post(f"{url}/notes/tasks", json={"split": "x" * 1000}).status_code == 413


@pytest.mark.parametrize("action", [LONGEST, "x" * (MAX_ACTION_CHARS + 1), "", "\0\ud800"], ids=len)
def test_any_text_is_an_action(action):
    (env := Notes()).reset(seed=0)
    with serving(env) as url, client_of(url) as client:
        client.reset(seed=0)
        assert as_gymnasium(client.step({"text": action})) == env.step(action)


@each_outage
def test_an_outage_is_an_error_that_ends_the_episode(rewards, action, capsys):
    with serving(Notes(rewards=rewards)) as url, client_of(url) as client:
        client.reset()
        with pytest.raises(RuntimeError, match=r"ServiceError: .* has no score") as raised:
            client.step({"text": action})
        with pytest.raises(RuntimeError, match="no episode under way"):
            client.step({"text": ANSWER})
        client.reset()
        assert client.step({"text": call("note", text="on")}).observation["text"].startswith("Result: on\n")
    reference = re.search(r"under (\w+)", str(raised.value))[1]
    assert GOLD not in str(raised.value)
    assert re.search(f"{reference}.*ConnectionError", capsys.readouterr().err)


def test_no_reply_holds_the_gold_answer():
    def broken(episode):
        return int(episode.task.answers[0]) if episode.answer else None

    with serving(Notes(rewards={"broken": {"function": broken}})) as url, socket_to(url) as socket:
        send(socket, "reset"), send(socket, "step", text=call("note", text="x"))
        socket.send('{"type": "state"}')
        send(socket, "step", text=ANSWER)
        replies = [socket.recv(PATIENCE) for _ in range(4)]
        assert "RewardError" in replies[-1]
        pages = [requests.get(f"{url}/{path}") for path in ("metadata", "schema", "notes/splits")]
        pages += [requests.post(f"{url}/notes/tasks", json={"split": "train"})]
    assert all(page.ok for page in pages)
    assert GOLD not in "".join(replies + [page.text for page in pages])


def test_tasks_are_listed_and_chosen_in_the_served_split_alone():
    with serving(Notes()) as url, client_of(url) as client:

        def ask(path, split="train", **more):
            return requests.post(f"{url}/notes/{path}", json={"split": split, **more})

        assert ask("num_tasks").json() == {"num_tasks": 3}
        assert ask("task_range", start=1).json() == {"tasks": [{"task_id": "1"}, {"task_id": "2"}]}
        by_id = client.reset(**ask("task", index=2).json()["task"])
        assert by_id == client.reset(split="train", index=2) and by_id.metadata == {"task_id": "2"}
        assert (ask("task", index=3).status_code, ask("tasks", "test").status_code) == (400, 404)
        for arguments, message in [
            ({"split": "test"}, "only the train split"),
            ({"task_id": "9"}, "no task 9"),
            ({"index": -1}, "from 0 to 2"),
            ({"index": 0, "task_id": "1"}, "either"),
            ({"seed": -1}, "seed=-1"),
            ({"task": "1"}, "and not task"),
        ]:
            client.reset()
            with pytest.raises(RuntimeError, match=message):
                client.reset(**arguments)
            with pytest.raises(RuntimeError, match="no episode under way"):
                client.step({"text": ANSWER})


def test_a_bad_message_is_answered_and_the_episode_goes_on():
    with serving(Notes()) as url, socket_to(url) as socket:
        send(socket, "reset"), socket.send("{"), send(socket, "step", words="Hm."), send(socket, "jump")
        codes = [reply(socket).get("code") for _ in range(4)]
        assert codes == [None, "INVALID_JSON", "VALIDATION_ERROR", "UNKNOWN_TYPE"]
        send(socket, "step", text=ANSWER)
        assert reply(socket)["done"]


def test_only_the_socket_opens_a_session_and_not_for_a_web_page():
    with serving(Notes()) as url:
        assert {requests.post(f"{url}/{path}", json={}).status_code for path in ("mcp", "step")} == {404}
        with pytest.raises(InvalidStatus, match="403"), socket_to(url, origin="https://page.example"):
            pass
        with socket_to(url, origin=url):
            wait_for_sessions(url, 1)


def test_a_port_that_is_taken_is_named():
    with listen(ServeSettings(port=0)) as taken, pytest.raises(InputError, match=r"Change .*serve\.port"):
        listen(ServeSettings(port=taken.getsockname()[1]))


@contextmanager
def command(*settings):
    """`reflectgym serve` in a process of its own, which is stopped while it has a client."""
    words = [sys.executable, "-m", "reflectgym.cli", "serve", "serve.port=0", *settings]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        variables = {**os.environ, "PYTHONPATH": str(ROOT)}
        process = stack.enter_context(subprocess.Popen(words, cwd=ROOT, env=variables, **pipes))
        stack.callback(process.kill)
        banner = process.stdout.readline()
        assert banner, process.stderr.read()
        yield banner, (url := banner.split()[-1])
        with socket_to(url):
            wait_for_sessions(url, 1)
            process.terminate()
            assert (process.wait(PATIENCE), process.stderr.read()) == (130, "Stopped.\n")


def test_the_command_serves_the_train_split_on_loopback_with_the_usual_settings():
    made = gym.make("reflectgym/ToolWorld-v0", tools=30, rewards={"format": {"weight": 0.05}})
    with command("env=toolworld", "env.tools=30", "rewards.format.weight=0.05") as (banner, url):
        assert "train tasks of toolworld at http://127.0.0.1:" in banner
        with client_of(url) as client:
            assert_repeats(client, played(made, 4))
        exec(snippet("GenericEnvClient").replace("http://127.0.0.1:8000", url), names := {})
        assert names["result"].done


def test_the_example_runs(monkeypatch, capsys):
    text = (ROOT / "examples/openenv_client.py").read_text()
    with command(*re.search(r"^reflectgym serve (.*)", text, re.M)[1].split()) as (_, url):
        run_example("openenv_client.py", monkeypatch, url)
    assert capsys.readouterr().out.endswith("success 1.0\n")
