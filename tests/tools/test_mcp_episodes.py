import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from reflectgym import InputError, ServiceError, Status, Stop
from reflectgym.tools.mcp import client
from reflectgym.tools.running import releasing_tools
from reflectgym.tools.sources import load_tools
from tests.helpers import answer
from tests.tools.playing import begin, env_of, result_of, text_of
from tests.tools.shop_server import TOKEN

COMMAND = [sys.executable, str(Path(__file__).with_name("shop_server.py"))]
STDIO = f"mcp:{shlex.join(COMMAND)}"


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("SHOP_ENTRY", TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = subprocess.Popen([*COMMAND, "http", str(listener.fileno())], pass_fds=[listener.fileno()])
    yield address
    server.kill()
    server.wait()


def test_each_episode_has_a_server_that_is_closed_however_it_ends():
    def outage():
        raise ServiceError("down")

    env = env_of(STDIO, outage)
    sessions = [begin(env) for _ in range(3)]
    for session in sessions:
        text_of(session, "put")
    assert [text_of(session, "count") for session in sessions] == ["1"] * 3
    pids = [int(text_of(session, "pid")) for session in sessions]
    sessions[0].step(answer("1"))
    sessions[1].end(Stop.TOKEN_BUDGET)
    with pytest.raises(ServiceError):
        text_of(sessions[2], "outage")
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_summary_comes_with_its_structured_content_and_a_mirror_comes_once():
    tools = {tool.spec.name: tool.function for tool in load_tools(STDIO)}
    assert tools["report"]() == 'Found 2 pears.\n{"pears": ["Bosc", "Comice"]}'
    assert tools["mirrored"]() == "Bosc"


def test_a_variable_reaches_the_command_and_no_result_shows_it(monkeypatch):
    monkeypatch.setenv("SHOP_ENTRY", "two words 'n 42")
    env = env_of(f"{STDIO} --key $SHOP_ENTRY")
    first, second = (text_of(begin(env), "started_with") for _ in range(2))
    assert first.startswith("${SHOP_ENTRY} of 15 in ")
    assert first == second  # one process serves a read-only tool


def test_a_token_comes_from_a_variable_and_a_refusal_is_the_set_ups_fault(url):
    with pytest.raises(InputError, match=r"HTTP 401.*--token \$NAME"):
        load_tools(f"mcp:{url}")
    with pytest.raises(InputError, match="VARIABLE") as caught:
        load_tools(f"mcp:--token {TOKEN} {url}")
    assert TOKEN not in str(caught.value)
    env = env_of(f"mcp:--token $SHOP_ENTRY {url}")
    assert [text_of(begin(env), "count") for _ in range(2)] == ["0", "0"]

    text_of(begin(env), "put")
    with pytest.raises(InputError, match="different results for one call of count"):
        text_of(begin(env), "count")


def test_a_slow_call_is_scored_until_the_server_stops_answering(url, monkeypatch):
    env = env_of(f"mcp:--stateless --token $SHOP_ENTRY {url}", tool_timeout=0.5)
    session = begin(env)
    assert result_of(session, "hang").status == Status.TIMEOUT
    monkeypatch.setattr(client, "PROBE_SECONDS", 0.2)
    monkeypatch.setattr(client, "CLOSE_SECONDS", 0.2)
    with pytest.raises(ServiceError, match="no answer"):
        result_of(session, "freeze")


def test_releasing_stops_every_server_and_a_later_call_starts_one():
    with releasing_tools():
        tools = {tool.spec.name: tool.function for tool in load_tools(f"{STDIO} ''")}
        pids = [tools["pid"](), text_of(session := begin(env_of(STDIO)), "pid")]
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)
    session.close()
    with releasing_tools():
        assert tools["pid"]() not in pids
