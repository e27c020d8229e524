import asyncio
import http.client
import socket
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import httpx2
import openai
import pytest
import requests

from reflectgym import InputError, ServiceError, Status, ToolError
from tests.tools.playing import begin, env_of, result_of


class Answers(BaseHTTPRequestHandler):
    """The path begins with the status to answer, or with `drop`."""

    def do_GET(self):
        if (status := self.path.split("/")[1]) != "drop":
            self.send_response(int(status))
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


async def with_async_httpx(url, seconds):
    async with httpx.AsyncClient(timeout=seconds, verify=False) as client:
        (await client.get(url)).raise_for_status()


CLIENTS = {
    "urllib": lambda url, seconds: urllib.request.urlopen(url, timeout=seconds).close(),
    "requests": lambda url, seconds: requests.get(url, timeout=seconds).raise_for_status(),
    "httpx": lambda url, seconds: httpx.get(url, timeout=seconds, verify=False).raise_for_status(),
    "httpx2": lambda url, seconds: httpx2.get(url, timeout=seconds, verify=False).raise_for_status(),
    "async": with_async_httpx,
    "openai": lambda url, seconds: openai.OpenAI(
        base_url=url, api_key="none", max_retries=0, timeout=seconds
    ).models.list(),
}


def fetch(client, url, seconds=20, **settings):
    def get():
        return CLIENTS[client](url, seconds)

    return result_of(begin(env_of(get, **settings)), "get")


def raising(error):
    def fail():
        raise error

    return result_of(begin(env_of(fail)), "fail")


@pytest.mark.parametrize("client", CLIENTS)
def test_one_rule_holds_whatever_the_library(client, address, silent):
    for path in ("408", "429", "503", "drop"):
        with pytest.raises(ServiceError):
            fetch(client, f"{address}/{path}")
    with pytest.raises(ServiceError):
        fetch(client, silent, seconds=0.05)
    with socket.socket() as closed, pytest.raises(ServiceError):
        closed.bind(("127.0.0.1", 0))
        fetch(client, f"http://127.0.0.1:{closed.getsockname()[1]}")
    for path in ("400", "403", "404"):
        assert fetch(client, f"{address}/{path}").status == Status.CRASHED
    with pytest.raises(InputError, match="credentials"):
        fetch(client, f"{address}/401")


@pytest.mark.parametrize("client", ["urllib", "requests", "async"])
def test_a_service_that_hangs_past_the_deadline_is_an_outage(client, silent):
    with pytest.raises(ServiceError, match="no answer"):
        fetch(client, silent, tool_timeout=0.5)


def test_a_call_that_works_past_the_deadline_is_scored(address):
    done = threading.Event()

    def count():
        while not done.is_set():
            sum(range(1000))

    def page():
        while not done.wait(0.001):
            urllib.request.urlopen(f"{address}/200").close()

    session = begin(env_of(count, page, tool_timeout=0.1))
    try:
        assert [result_of(session, name).status for name in ("page", "count")] == [Status.TIMEOUT] * 2
    finally:
        done.set()


def caused(error, cause):
    error.__cause__ = cause
    return error


def test_a_wrapped_outage_is_one_unless_the_tool_blames_the_call():
    cut = http.client.IncompleteRead(b"")
    for error in (caused(RuntimeError("no"), cut), ExceptionGroup("all", [KeyError(), socket.gaierror()])):
        with pytest.raises(ServiceError):
            raising(error)
    assert raising(caused(ToolError("No such host."), socket.gaierror())).status == Status.FAILED
    assert raising(TimeoutError("The proof took too long.")).status == Status.TIMEOUT


def test_a_cancelled_coroutine_gives_an_observation():
    async def cancelled():
        raise asyncio.CancelledError

    result = result_of(begin(env_of(cancelled)), "cancelled")
    assert (result.status, result.text) == (Status.CRASHED, "CancelledError: ")


def test_no_key_is_in_a_result_or_an_error(monkeypatch):
    monkeypatch.setenv("TIDES_API_KEY", key := "Zq81-long-tide-key-77")

    def settings():
        return {"key": key}

    assert result_of(begin(env_of(settings)), "settings").text == '{"key": "${TIDES_API_KEY}"}'
    # The first key stands across the place where a message is cut.
    for error in (ValueError("x" * 280 + key), ToolError(key), ValueError("GET /tides?api_key=Zq81other")):
        assert "Zq81" not in raising(error).text
    for error in (ConnectionError(key), ServiceError(key)):
        with pytest.raises(ServiceError) as caught:
            raising(error)
        assert "Zq81" not in str(caught.value)
