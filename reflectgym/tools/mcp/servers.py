"""An MCP server as tools whose state is private to an episode."""

import json
import os
import shlex
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint
from reflectgym.masking import expand
from reflectgym.progress import warn
from reflectgym.tools.documents import parse_tools
from reflectgym.tools.mcp.client import Connection, Server
from reflectgym.tools.running import Scope, current_scope, off_the_clock, on_release
from reflectgym.tools.tool import Tool

_FORM = "Write mcp:COMMAND ARGUMENTS, with any quotes closed, or mcp:URL."

_connections: dict[tuple[int, Server], Connection] = {}
_connecting = threading.Lock()


def mcp_tools(source: str, *, seconds: float = 30.0) -> list[Tool]:
    """`source` is a URL or a command line, after the options `--token $NAME` and `--stateless` if any."""
    server, stateless = _read_source(source)
    connection = _common_connection(server)
    specs = parse_tools(connection.documents)
    if not specs:
        raise InputError(f"{server.label} offers no tools.")
    if len(specs) > len({document["name"] for document in connection.documents}):
        raise InputError(f"{server.label} lists different tools under one name, so a call is ambiguous.")
    hints = {document["name"]: document.get("annotations") or {} for document in connection.documents}
    traces = _Traces(server, hints) if server.url and not stateless else None

    def function_of(name: str) -> Callable[..., str]:
        def call(**arguments: Any) -> str:
            if (scope := current_scope()) is None:
                chosen = _common_connection(server) if connection.was_closed else connection
                return chosen.call(name, seconds, **arguments)
            # Starting a process is slow, and a process that was only read from is as good as new.
            harmless = stateless or (hints[name].get("readOnlyHint") and server not in scope.held)
            if harmless and not server.url:
                with off_the_clock():
                    chosen = _common_connection(server)
            else:
                chosen = scope.own(server, lambda: closing(Connection(server)))
            if traces is None:
                return chosen.call(name, seconds, **arguments)
            traces.before(scope, name)
            text = chosen.call(name, seconds, **arguments)
            traces.after(scope, name, arguments, text)
            return text

        return call

    return [Tool(spec, function_of(spec.name)) for spec in specs]


def _read_source(source: str) -> tuple[Server, bool]:
    try:
        words = [source] if source.startswith(("http://", "https://")) else shlex.split(source)
    except ValueError:
        raise InputError(_FORM) from None
    token, stateless = None, False
    while words and words[0].startswith("-"):
        if (option := words.pop(0)) == "--stateless":
            stateless = True
        elif option == "--token" and words and words[0].startswith(("$", "<")):
            token = expand(words.pop(0))
        else:
            raise InputError("Before an MCP server, write only --stateless, or --token $NAME_OF_A_VARIABLE.")
    if not words:
        raise InputError(_FORM)
    # Each word by itself, so that a value's spaces and quotes stay in it.
    expanded = tuple(expand(word) for word in words)
    if not expanded[0].startswith(("http://", "https://")):
        if token:
            raise InputError("--token is for a URL. A command reads its own variables, or takes $NAME.")
        return Server(f"The MCP server {words[0]}", command=expanded), stateless
    if len(words) > 1:
        raise InputError("Write the options of an MCP server before its URL: mcp:--token $NAME URL.")
    name = words[0].partition("?")[0].rpartition("://")[2].rpartition("@")[2]  # without what may hold a key
    return Server(f"The MCP server {name}", url=expanded[0], token=token), stateless


def _common_connection(server: Server) -> Connection:
    key = (os.getpid(), server)  # a forked process has none of its parent's threads
    with _connecting:
        if key in _connections and _connections[key].is_stuck:
            _connections[key].close()  # so that other episodes don't wait behind one's call
        if key not in _connections or not _connections[key].is_open:
            _connections[key] = Connection(server)
            on_release(key, lambda: _connections.pop(key, None))
        return _connections[key]


class _Traces:
    """A server at a URL can't be started anew, so it is watched for what one episode leaves to another."""

    def __init__(self, server: Server, hints: dict[str, dict[str, Any]]) -> None:
        self._label, self._hints = server.label, hints
        self._writer: tuple[Scope, str] | None = None  # of the last call that says it writes
        self._callers: list[Scope] = []  # the first two episodes whose calls may have written
        self._results: dict[str, tuple[int, str]] = {}  # by call: the first episode's number, and its result
        self._lock = threading.Lock()

    def before(self, scope: Scope, name: str) -> None:
        hints = self._hints[name]
        with self._lock:
            if self._writer and self._writer[0] is not scope:
                raise self._leak(f"says that {self._writer[1]} changes it")
            if hints.get("readOnlyHint"):
                return
            if hints.get("readOnlyHint") is False or hints.get("destructiveHint"):
                self._writer = scope, name
            if scope not in self._callers and len(self._callers) < 2:
                self._callers.append(scope)
                if len(self._callers) == 2:
                    warn(
                        f"{self._label} serves all episodes, and doesn't mark {name} as read-only. "
                        "The run stops if they get different results for one call."
                    )

    def after(self, scope: Scope, name: str, arguments: dict[str, Any], text: str) -> None:
        call, result = fingerprint([name, json.dumps(arguments, sort_keys=True)]), fingerprint([text])
        with self._lock:
            number, first = self._results.setdefault(call, (scope.number, result))
            if number != scope.number and first != result and self._callers:
                raise self._leak(f"gave two episodes different results for one call of {name}")

    def _leak(self, evidence: str) -> InputError:
        return InputError(
            f"{self._label} serves all episodes, and {evidence}, so one episode's score may depend on "
            "another's calls. Name its command, as mcp:COMMAND, and each episode gets a server of its own. "
            "If it keeps nothing from one session to the next, write mcp:--stateless URL."
        )
