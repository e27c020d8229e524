"""One connection to a live MCP server, over stdio or streamable HTTP."""

import asyncio
import atexit
import json
import os
import sys
import threading
import weakref
from collections.abc import Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reflectgym.errors import InputError, ReflectGymError, ServiceError, ToolError
from reflectgym.masking import mask_message
from reflectgym.plugins import import_extra
from reflectgym.tools.running import RUNNING, on_release

START_SECONDS = 60.0
CLOSE_SECONDS = 10.0
PROBE_SECONDS = 5.0
# The client words every HTTP failure so, under the code that servers also use for a tool that raised.
_HTTP_FAILURE = "Server returned an error response"


@dataclass(frozen=True)
class Server:
    """A command or a URL. Only the label is fit for a message."""

    label: str
    command: tuple[str, ...] = field(default=(), repr=False)
    url: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)


class Connection:
    """The client is asynchronous, so it lives in a thread of its own and serves calls from any other."""

    def __init__(self, server: Server) -> None:
        self._mcp, self._server = import_extra("mcp", "mcp"), server
        if not hasattr(self._mcp, "Client"):
            raise InputError("MCP tools need mcp 2.4 or later. The extra openenv installs an older one.")
        self.is_open = False
        self.was_closed = False  # on purpose, as opposed to having failed
        self.is_stuck = False  # busy with a call that was given up
        self._status = 200  # of the last answer to a POST
        self._listed: Future[list[dict[str, Any]]] = Future()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._hold_open())
        self._thread = threading.Thread(target=self._run, name="mcp", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        on_release(object(), partial(_close_if_alive, weakref.ref(self)))
        try:
            self.documents = self._listed.result(START_SECONDS)
        except Exception as error:
            self.close()
            raise self._failure(f"did not start or answer ({_reason(error)}). Check it.") from None

    def call(self, name: str, seconds: float, /, **arguments: Any) -> str:
        """Call a tool, and give its result as text."""
        if not self.is_open:
            raise ServiceError(f"{self._server.label} has stopped. Start it again.")
        pending = asyncio.run_coroutine_threadsafe(self._client.call_tool(name, arguments), self._loop)
        if running := RUNNING.get():
            running.service_is_down = self._is_down
        try:
            result = pending.result(seconds)
        except TimeoutError:
            pending.cancel()
            if self._is_down():
                raise self._failure("has stopped answering. Check it.") from None
            raise TimeoutError(f"{name} gave no result in {seconds:g} seconds.") from None
        except (Exception, CancelledError) as error:
            if self._is_refusal(error):
                raise ToolError(str(error)) from None
            if self._server.command and isinstance(error, self._mcp.shared.exceptions.ConnectionClosedError):
                self.is_open = False  # so that the next episode starts a new one
            raise self._failure(f"failed ({_reason(error)}). Check that it runs.") from None
        text = _as_text(result)
        if result.is_error:
            raise ToolError(text or f"{name} failed.")
        return text

    def close(self) -> None:
        """Disconnect, and stop the server if this connection started it."""
        self.was_closed = True
        self.is_open = False
        atexit.unregister(self.close)
        with suppress(RuntimeError):  # the loop has closed already
            self._loop.call_soon_threadsafe(self._task.cancel)
        if self._thread is not threading.current_thread():
            self._thread.join(CLOSE_SECONDS)

    def _is_down(self) -> bool:
        """After a late call. A child that is deaf is busy with that call, which is no outage."""
        if not self.is_open:
            return self._server.url is not None
        probe = asyncio.run_coroutine_threadsafe(self._client.session.list_tools(), self._loop)
        try:
            probe.result(PROBE_SECONDS)
        except (Exception, CancelledError):
            probe.cancel()
            if self._server.url:
                return True
            self.is_stuck = True
        return False

    def _failure(self, what: str) -> ReflectGymError:
        if self._status in (401, 403):
            return InputError(
                f"{self._server.label} refused the credentials (HTTP {self._status}). "
                "Put its token in a variable, and write mcp:--token $NAME URL."
            )
        return ServiceError(f"{self._server.label} {what}")

    def _new_client(self) -> Any:
        if self._server.url is None:
            command, *arguments = self._server.command
            child = self._mcp.StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
            # A notebook's sys.stderr is not a file that a child can write to.
            transport = self._mcp.stdio_client(child, errlog=sys.__stderr__)
            return self._mcp.Client(transport, validate_tool_results=False)
        return self._mcp.Client(
            self._server.url, validate_tool_results=False, keep_open_on_network_error=True, auth=self._auth()
        )

    def _auth(self) -> Any:
        """The client follows no redirect to another origin, so the token goes to this server alone."""
        import httpx2

        connection, address = self, httpx2.URL(self._server.url or "")

        class Credentials(httpx2.Auth):
            def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
                if token := connection._server.token:
                    request.headers["Authorization"] = f"Bearer {token}"
                elif address.userinfo:
                    request = next(httpx2.BasicAuth(address.username, address.password).auth_flow(request))
                response = yield request
                if request.method == "POST":
                    connection._status = response.status_code

        return Credentials()

    def _run(self) -> None:
        self._loop.run_until_complete(asyncio.wait([self._task]))
        if calls := asyncio.all_tasks(self._loop):
            for call in calls:
                call.cancel()
            self._loop.run_until_complete(asyncio.wait(calls))
        self._loop.close()

    async def _hold_open(self) -> None:
        try:
            async with self._new_client() as self._client:
                documents = await self._list_tools()
                self.is_open = True
                self._listed.set_result(documents)
                await asyncio.Event().wait()
        except Exception as error:
            if not self._listed.done():
                self._listed.set_exception(error)
        finally:
            self.is_open = False

    async def _list_tools(self) -> list[dict[str, Any]]:
        documents, cursors = [], [None]
        while True:
            page = await self._client.list_tools(cursor=cursors[-1])
            documents += [tool.model_dump(mode="json", by_alias=True) for tool in page.tools]
            if page.next_cursor is None:
                return documents
            if page.next_cursor in cursors:
                raise ServiceError("its list of tools repeats a page")
            cursors.append(page.next_cursor)

    def _is_refusal(self, error: BaseException) -> bool:
        """Whether the server turned this call down, as opposed to being out of order."""
        from mcp.shared.exceptions import ConnectionClosedError, MCPError
        from mcp.types import INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR

        if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError):
            return False
        if self._status in (401, 403, 408, 429) or self._status > 500:
            return False
        broken = (INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR)
        return error.code not in broken and not error.message.startswith(_HTTP_FAILURE)


def _close_if_alive(reference: weakref.ref[Connection]) -> None:
    """The reference is weak, since a long run opens and closes a connection for each episode."""
    if connection := reference():
        connection.close()


def _as_text(result: Any) -> str:
    texts = [getattr(getattr(block, "resource", block), "text", None) for block in result.content]
    parts = [
        text if text is not None else f"({block.type}: {getattr(block, 'uri', 'not shown')})"
        for text, block in zip(texts, result.content, strict=True)
    ]
    structured = result.structured_content
    if structured is not None and not _repeats(structured, [text for text in texts if text]):
        parts.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(filter(None, parts))


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Servers are told to give it as text too. Their SDKs put what is no object under `result`."""
    wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    forms = [structured, structured["result"]] if wrapped else [structured]
    if any(_states(text, form) for text in texts for form in forms):
        return True
    items = forms[-1]
    return isinstance(items, list) and 0 < len(items) == len(texts) and all(map(_states, texts, items))


def _states(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return mask_message(str(error)) or type(error).__name__
