"""The tools of a live MCP server, over stdio or streamable HTTP."""

import asyncio
import atexit
import json
import os
import shlex
import sys
import threading
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from reflectgym.errors import InputError, ServiceError, ToolError
from reflectgym.tools.documents import parse_tools
from reflectgym.tools.extras import import_extra
from reflectgym.tools.tool import Tool

START_SECONDS = 60.0
CLOSE_SECONDS = 10.0
# The client words every HTTP failure so, under the code that servers also use for a tool that raised.
_HTTP_FAILURE = "Server returned an error response"

_connections: dict[tuple[int, str], "Connection"] = {}
_connecting = threading.Lock()


def mcp_tools(server: str, *, seconds: float = 30.0) -> list[Tool]:
    """`server` is a URL or a command line. A process connects to each server once."""
    key = (os.getpid(), server)  # a forked process has none of its parent's threads
    with _connecting:
        if key not in _connections or not _connections[key].is_open:
            _connections[key] = Connection(server)
        connection = _connections[key]
    specs = parse_tools(connection.documents)
    if not specs:
        raise InputError(f"{connection.label} offers no tools.")
    if len(specs) > len({document["name"] for document in connection.documents}):
        raise InputError(f"{connection.label} lists different tools under one name, so a call is ambiguous.")
    return [Tool(spec, partial(connection.call, spec.name, seconds)) for spec in specs]


class Connection:
    """The client is asynchronous, so it lives in a thread of its own and serves calls from any other."""

    def __init__(self, server: str) -> None:
        self._mcp = import_extra("mcp", "mcp")
        transport, name = self._transport(server)
        self.label = f"The MCP server {name}"
        self.is_open, self._is_child = False, not isinstance(transport, str)
        self._listed: Future[list[dict[str, Any]]] = Future()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._hold_open(transport))
        self._thread = threading.Thread(target=self._run, name="mcp", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self.documents = self._listed.result(START_SECONDS)
        except Exception as error:
            self.close()
            raise ServiceError(
                f"{self.label} did not start or answer ({_reason(error)}). Check it."
            ) from error

    def call(self, name: str, seconds: float, /, **arguments: Any) -> str:
        if not self.is_open:
            raise ServiceError(f"{self.label} has stopped. Start it again.")
        pending = asyncio.run_coroutine_threadsafe(self._client.call_tool(name, arguments), self._loop)
        try:
            result = pending.result(seconds)
        except TimeoutError:
            pending.cancel()
            raise TimeoutError(f"{name} gave no result in {seconds:g} seconds.") from None
        except (Exception, CancelledError) as error:
            if self._is_refusal(error):
                raise ToolError(str(error)) from None
            if self._is_child and isinstance(error, self._mcp.shared.exceptions.ConnectionClosedError):
                self.is_open = False  # so that the next environment starts a new one
            raise ServiceError(f"{self.label} failed ({_reason(error)}). Check that it runs.") from error
        text = _as_text(result)
        if result.is_error:
            raise ToolError(text or f"{name} failed.")
        return text

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join(CLOSE_SECONDS)

    def _transport(self, server: str) -> tuple[Any, str]:
        """Also a name for messages, which leaves out what may hold a key."""
        if server.startswith(("http://", "https://")):
            return server, server.partition("?")[0].partition("://")[2].rpartition("@")[2]
        try:
            command, *arguments = shlex.split(server)
        except ValueError:
            raise InputError("Write mcp:COMMAND ARGUMENTS, with any quotes closed, or mcp:URL.") from None
        parameters = self._mcp.StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
        # A notebook's sys.stderr is not a file that a child can write to.
        return self._mcp.stdio_client(parameters, errlog=sys.__stderr__), command

    def _run(self) -> None:
        self._loop.run_until_complete(asyncio.wait([self._task]))
        if calls := asyncio.all_tasks(self._loop):
            for call in calls:
                call.cancel()
            self._loop.run_until_complete(asyncio.wait(calls))

    async def _hold_open(self, transport: Any) -> None:
        options = {} if self._is_child else {"keep_open_on_network_error": True}
        try:
            async with self._mcp.Client(transport, validate_tool_results=False, **options) as self._client:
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
        broken = (INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR)
        return error.code not in broken and not error.message.startswith(_HTTP_FAILURE)


def _as_text(result: Any) -> str:
    texts = [getattr(getattr(block, "resource", block), "text", None) for block in result.content]
    if not any(texts) and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(
        text if text is not None else f"({block.type}: {getattr(block, 'uri', 'not shown')})"
        for text, block in zip(texts, result.content, strict=True)
    )


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
