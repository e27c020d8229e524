"""The server that offers an environment through OpenEnv."""

import ipaddress
import socket
from functools import partial

import uvicorn
from fastapi import FastAPI
from openenv.core.env_server import HTTPEnvServer, ServerMode
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from reflectgym.envs import ToolEnv
from reflectgym.errors import InputError
from reflectgym.integrations.openenv.environment import ServedEnv, TextAction, TextObservation
from reflectgym.integrations.openenv.limits import SessionLimits
from reflectgym.integrations.openenv.settings import ServeSettings
from reflectgym.integrations.player import shareable
from reflectgym.progress import warn

# A message up to this many times the limit is read, so that it can be answered. A larger one ends its socket.
READ_FACTOR = 2
SHUTDOWN_SECONDS = 5


def listen(settings: ServeSettings) -> socket.socket:
    """Take the port.

    Raises:
        InputError: The address is unknown or in use.
    """
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InputError(
            f"Can't listen on {settings.host}:{settings.port} ({error.strerror}). "
            "Change serve.host or serve.port."
        ) from error
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warn(f"The server asks for no password, so whoever reaches {settings.host} can call its tools.")
    return listener


def address_of(listener: socket.socket) -> str:
    """The address that a client is given."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def build_server(env: ToolEnv, settings: ServeSettings) -> uvicorn.Server:
    """Make the server. Its `run(sockets=[listener])` serves until it is stopped."""
    config = uvicorn.Config(
        _build_app(shareable(env), settings),
        log_level="warning",
        ws_max_size=READ_FACTOR * settings.max_message_bytes,
        # A trainer that is busy with an update answers no pings, so silence alone ends a session.
        ws_ping_interval=None,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def _build_app(shared: ToolEnv, settings: ServeSettings) -> FastAPI:
    app = FastAPI(title="reflectgym", docs_url=None, redoc_url=None)
    session = partial(ServedEnv, shared, {task.id for task in shared.tasks})
    sessions = HTTPEnvServer(
        session, TextAction, TextObservation, settings.max_sessions, env_name=shared.name
    )
    # The other mode adds /reset and /step over plain HTTP, which keep no episode between two requests.
    sessions.register_routes(app, ServerMode.PRODUCTION)
    # We offer no MCP tools, and a session that is opened by a POST to /mcp would never be freed.
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) != "/mcp"]
    app.add_api_route("/sessions", sessions.get_capacity_status)
    app.add_middleware(SessionLimits, settings)
    app.add_middleware(RequestBodyLimitMiddleware, settings.max_message_bytes)
    return app
