"""A real MCP server for the tests: on stdio, or on the listening socket whose descriptor is given."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

NAMES = ["greet", "pid", "refuse", "reject", "hang"]


async def list_tools(context, parameters):
    page = int(parameters.cursor or 0) if parameters else 0
    tool = types.Tool(name=NAMES[page], input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page + 1 < len(NAMES) else None)


async def call_tool(context, call):
    if call.name == "hang":
        await asyncio.Event().wait()
    if call.name == "reject":
        raise MCPError(types.INVALID_PARAMS, "Give a city.")
    if call.name == "pid":
        return types.CallToolResult(content=[], structured_content={"pid": os.getpid()})
    text = f"Hello, {call.arguments['name']}." if call.name == "greet" else "No such city."
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=call.name == "refuse")


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


async def serve_http(descriptor):
    app = server.streamable_http_app()

    async def with_quota(scope, receive, send):
        if scope["type"] == "http" and os.path.exists(sys.argv[2]):
            await send({"type": "http.response.start", "status": 429})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    await uvicorn.Server(uvicorn.Config(with_quota, log_level="error")).serve(
        [socket.socket(fileno=descriptor)]
    )


if __name__ == "__main__":
    asyncio.run(serve_http(int(sys.argv[1])) if sys.argv[1:] else serve_stdio())
