"""What OpenEnv leaves unbounded on a session's socket: the client's silence, and the size of a message."""

import asyncio
import json
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reflectgym.integrations.openenv.settings import ServeSettings


class SessionLimits:
    """ASGI middleware that answers a client over a limit with one of OpenEnv's error messages.

    OpenEnv's own time-out leaves the socket open, and may close a session in the middle of a slow step.
    """

    def __init__(self, app: ASGIApp, settings: ServeSettings) -> None:
        self.app, self.settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            await self.app(scope, receive, send)
        elif _is_from_a_web_page(scope):
            await PlainTextResponse("A web page may not open a session.", 403)(scope, receive, send)
        else:
            await self.app(scope, lambda: self._next_message(receive, send), send)

    async def _next_message(self, receive: Receive, send: Send) -> Message:
        """The app asks for a message only when it has answered the last, so a slow step is no silence."""
        seconds, most = self.settings.idle_seconds, self.settings.max_message_bytes
        while True:
            try:
                async with asyncio.timeout(seconds):
                    message = await receive()
            except TimeoutError:
                text = f"The session was closed after {seconds:g} seconds of silence (serve.idle_seconds)."
                await send(_error(text, "SESSION_ERROR"))
                return {"type": "websocket.disconnect", "code": 1001}
            if (size := len(message.get("bytes") or (message.get("text") or "").encode())) <= most:
                return message
            text = f"The message has {size:,} bytes, and the limit is {most:,} (serve.max_message_bytes)."
            await send(_error(text, "VALIDATION_ERROR"))


def _is_from_a_web_page(scope: Scope) -> bool:
    """A browser lets any page open a socket to loopback, where it could then call the tools."""
    origin = Headers(scope=scope).get("origin")
    return origin is not None and urlsplit(origin).hostname not in ("localhost", scope["server"][0])


def _error(text: str, code: str) -> Message:
    reply = {"type": "error", "data": {"message": text, "code": code}}
    return {"type": "websocket.send", "text": json.dumps(reply)}
