"""Whose failure is it? One rule tells an outage from a bad request, whatever library made the request."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from reflectgym.errors import ServiceError, ToolError

# Classes are known by their package and name, so that no library has to be imported. Subclasses count.
_HTTPX = ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError")
_LOST = {
    "builtins": ("ConnectionError",),
    "socket": ("gaierror", "herror"),
    "ssl": ("SSLError",),
    "http": ("IncompleteRead", "BadStatusLine"),
    "urllib": ("ContentTooShortError",),
    "urllib3": ("TimeoutError", "ProtocolError", "ProxyError", "SSLError"),
    "requests": ("ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"),
    **dict.fromkeys(("httpx", "httpx2", "httpcore", "httpcore2"), _HTTPX),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    **dict.fromkeys(("openai", "anthropic"), ("APIConnectionError",)),
    "botocore": ("ConnectionError", "HTTPClientError"),
    "redis": ("ConnectionError", "TimeoutError"),
    "pymongo": ("ConnectionFailure",),
}
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT)
_NETWORK_PACKAGES = {*_LOST, "grpc", "websockets"} - {"builtins"}


def is_outage(error: BaseException) -> bool:
    """Whether a connection was lost, the network timed out, or a server answered 408, 429 or 5xx."""
    for cause in _causes(error):
        if (status := _status_of(cause)) is not None:
            if status in (408, 429) or status >= 500:
                return True
        elif isinstance(cause, ServiceError) or _is_lost_connection(cause) or _is_network_timeout(cause):
            return True
    return False


def http_status(error: BaseException) -> int | None:
    """The status that a server answered with, if that is what this error or a cause of it reports."""
    return next((status for cause in _causes(error) if (status := _status_of(cause)) is not None), None)


def in_network_code(frames: Iterable[FrameType]) -> bool:
    """Whether any of these frames belongs to a library that talks to a server."""
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return any(
        module == "asyncio.streams"
        or (module.partition(".")[0] in _NETWORK_PACKAGES and module != "urllib.parse")
        for module in modules
    )


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps. A `ToolError` and a server's answer settle what lies beneath them."""
    waiting, seen = [error], set()
    while waiting:
        current = waiting.pop()
        if id(current) in seen or isinstance(current, ToolError):
            continue
        seen.add(id(current))
        yield current
        if _status_of(current) is None:
            context = None if current.__suppress_context__ else current.__context__
            members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
            wrapped = (context, getattr(current, "reason", None), *members, current.__cause__)
            waiting += [inner for inner in wrapped if isinstance(inner, BaseException)]


def _status_of(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status <= 599:
                return status
    return None


def _is_lost_connection(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _UNREACHABLE:
        return True
    return any(
        kind.__name__ in _LOST.get(kind.__module__.partition(".")[0], ()) for kind in type(error).__mro__
    )


def _is_network_timeout(error: BaseException) -> bool:
    """Sockets share `TimeoutError` with deadlines on a computation, which are no outage."""
    if not isinstance(error, TimeoutError):
        return False
    frames = (frame for cause in _causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    return str(error).endswith("operation timed out") or str(error) == "timed out" or in_network_code(frames)
