import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from reflectgym import InputError, ServiceError, ToolError
from reflectgym.tools.library.web_search import web_search_tool


class Searxng(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(urlsplit(self.path))
        status, body = self.server.reply
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Searxng) as server:
        server.asked = []
        server.search = web_search_tool(f"http://127.0.0.1:{server.server_port}/").function
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_query_stays_text(server):
    server.reply = 200, {"results": [{"title": "Tea", "url": "u", "content": "A drink."}]}
    assert server.search(query="!!tea &format=csv é!") == "1. Tea (u)\nA drink."
    assert server.asked[0].path == "/search"
    assert parse_qs(server.asked[0].query) == {"q": ["tea &format=csv é!"], "format": ["json"]}


def test_finding_nothing_is_a_result(server):
    server.reply = 200, {"results": [], "unresponsive_engines": []}
    assert server.search(query="tea") == "No results."
    with pytest.raises(ToolError):
        server.search(query=" ")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((429, ""), "quota"),
        ((403, ""), "search.formats"),
        ((502, ""), "502"),
        ((302, ""), "302"),
        ((200, "<html>"), "search results"),
        ((200, {"results": [], "unresponsive_engines": [["brave", "too many requests"]]}), "too many"),
    ],
)
def test_r6_a_failing_service_is_reported(server, reply, message):
    server.reply = reply
    with pytest.raises(ServiceError, match=message):
        server.search(query="tea")
    assert len(server.asked) == 1


@pytest.mark.parametrize("listening", [True, False])
def test_r6_a_hung_or_stopped_service_is_reported(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        with pytest.raises(ServiceError, match="did not answer"):
            web_search_tool(f"http://127.0.0.1:{port.getsockname()[1]}", seconds=0.1).function(query="tea")


def test_an_address_needs_its_scheme():
    with pytest.raises(InputError, match="http://"):
        web_search_tool("localhost:8888")
