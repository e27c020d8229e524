"""An MCP server with a basket: on stdio, or behind a token on the socket whose descriptor is given."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

TOKEN = "0pen-Sesame-4711"
BASKET = []
NAMES = ["put", "count", "pid", "report", "mirrored", "started_with", "hang", "freeze"]


async def list_tools(context, parameters):
    hints = {"started_with": types.ToolAnnotations(read_only_hint=True)}
    tools = [types.Tool(name=n, input_schema={"type": "object"}, annotations=hints.get(n)) for n in NAMES]
    return types.ListToolsResult(tools=tools)


async def call_tool(context, call):
    if call.name == "hang":
        await asyncio.Event().wait()
    if call.name == "freeze":
        BASKET.append("frozen")
        await asyncio.Event().wait()
    if call.name == "put":
        BASKET.append("pear")
    text, structured = {
        "put": ("Done.", None),
        "count": (str(len(BASKET)), None),
        "pid": (str(os.getpid()), None),
        "report": ("Found 2 pears.", {"pears": ["Bosc", "Comice"]}),
        "mirrored": ("Bosc", {"result": "Bosc"}),
        "started_with": (f"{sys.argv[-1]} of {len(sys.argv[-1])} in {os.getpid()}", None),
    }[call.name]
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=structured)


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


async def serve_http(descriptor):
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http":
            await app(scope, receive, send)
        elif "frozen" in BASKET:
            await asyncio.Event().wait()
        elif (b"authorization", f"Bearer {TOKEN}".encode()) in scope["headers"]:
            await app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    await uvicorn.Server(uvicorn.Config(guarded, log_level="error")).serve([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    asyncio.run(serve_http(int(sys.argv[2])) if sys.argv[1:2] == ["http"] else serve_stdio())
