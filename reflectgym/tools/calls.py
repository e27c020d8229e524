"""Running one call: check its arguments, keep it to a deadline, and turn a failure into advice."""

import copy
import json
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from reflectgym.episode import Status, ToolSpec
from reflectgym.errors import InputError, ReflectGymError, ServiceError, ToolError, did_you_mean
from reflectgym.masking import mask, mask_message
from reflectgym.outages import http_status, in_network_code, is_outage
from reflectgym.tools.results import MAX_RESULT_CHARS, TOO_LONG, finished
from reflectgym.tools.running import RUNNING, RunningCall, Scope
from reflectgym.tools.tool import Tool, ToolResult

STUCK_SECONDS = 0.25  # a late call that stays this long in one request is waiting, and not working
_POLL_SECONDS = 0.1
# A 403 may be about what the policy asked for. With these words it is about the account.
_ABOUT_THE_ACCOUNT = re.compile(r"api.?key|token|credential|authenticat|quota|rate.?limit", re.IGNORECASE)
_SOCKET_READS = {"recv", "recv_into", "recvfrom"}
MAX_MESSAGE_CHARS = 300
# With any of these, a schema's top-level `properties` are not the whole list of arguments.
_OPEN_KEYWORDS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class ArgumentError(ToolError):
    """A tool that checks its own arguments found that they don't fit its schema."""


def argument_problem(spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
    """Check a call's arguments against its tool's schema.

    Args:
        spec: The tool's document.
        arguments: The call's arguments.

    Returns:
        A sentence that says what to mend, or None if they fit.
    """
    schema = spec.parameters
    names = schema.get("properties", {})
    unknown = [key for key in arguments if key not in names]
    if unknown and all(schema.get(keyword, False) is False for keyword in _OPEN_KEYWORDS):
        takes = ", ".join(names) or "none"
        return f"{spec.name} has no argument {unknown[0][:60]}. It takes: {takes}."
    # An empty registry keeps a `$ref` from being fetched.
    validator = validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())
    if (error := best_match(validator.iter_errors(arguments))) is None:
        return None
    where = ".".join(map(str, error.absolute_path))
    message = (
        error.message if len(error.message) <= MAX_MESSAGE_CHARS else "…" + error.message[-MAX_MESSAGE_CHARS:]
    )
    return f"Bad argument{f' {where}' if where else 's'} for {spec.name}: {message}."


def unknown_tool_message(name: str, candidates: list[str]) -> str:
    """What the policy is told when it calls a tool that does not exist."""
    hint = did_you_mean(name[:200], candidates) or f" The tools are: {', '.join(candidates) or 'none'}."
    return f"There is no tool {name[:60]}.{hint}"


def run_tool(
    tool: Tool,
    arguments: dict[str, Any],
    timeout: float,
    scope: Scope | None = None,
    watching: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> tuple[Status, ToolResult]:
    """The policy's failure is returned as an observation. An outage or a fault of the set-up is raised."""
    outcome: Future[ToolResult] = Future()
    running = RunningCall(scope, time.monotonic() + timeout)

    def work() -> None:
        RUNNING.set(running)
        try:
            with watching():
                # A copy, so that a tool can't rewrite the episode's record of its call.
                result = _as_result(finished(tool.function(**copy.deepcopy(arguments))))
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    # A pool's workers are joined at exit, where a tool that hangs would hold the process.
    (thread := threading.Thread(target=work, daemon=True)).start()
    while not outcome.done() and (left := running.deadline - time.monotonic()) > 0:
        wait([outcome], min(left, _POLL_SECONDS))
    if not outcome.done():
        if _waits_for_a_service(running, thread, outcome):
            raise ServiceError(
                f"{tool.spec.name} had no answer from its service in {timeout:g} seconds. "
                "Check the service, or raise env.tool_timeout."
            )
        return Status.TIMEOUT, ToolResult(f"{tool.spec.name} timed out.")
    if (error := outcome.exception()) is not None:
        return _failure(tool.spec.name, error)
    result = outcome.result()
    if len(result.text) > MAX_RESULT_CHARS:
        return Status.FAILED, ToolResult(TOO_LONG)
    return Status.OK, ToolResult(_clean(mask(result.text)), result.evidence)


def _waits_for_a_service(running: RunningCall, thread: threading.Thread, outcome: Future[Any]) -> bool:
    """A late call that is computing counts against the policy, which could else shed its hard tasks."""
    if running.service_is_down is not None:
        return running.service_is_down()

    def requests_under_way() -> set[FrameType]:
        top = sys._current_frames().get(thread.ident or 0)
        stack = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        found = {frame for frame in [*stack, *running.suspended()] if in_network_code([frame])}
        return found | {frame for frame in stack[:1] if _SOCKET_READS.intersection(frame.f_code.co_names)}

    if not (first := requests_under_way()):
        return False
    if wait([outcome], STUCK_SECONDS).done:
        return True  # the answer came too late, or the request's own time-out ended it
    return bool(first & requests_under_way())


def _failure(name: str, error: BaseException) -> tuple[Status, ToolResult]:
    if isinstance(error, ToolError):
        status = Status.BAD_ARGUMENTS if isinstance(error, ArgumentError) else Status.FAILED
        return status, ToolResult(_clean(mask_message(str(error), for_policy=True)))
    if isinstance(error, ReflectGymError | KeyboardInterrupt):
        error.args = tuple(mask_message(part) if isinstance(part, str) else part for part in error.args)
        raise error from None  # the set-up is at fault, and the policy is not
    text = _clean(mask_message(f"{type(error).__name__}: {error}"))[:MAX_MESSAGE_CHARS]
    if is_outage(error):
        raise ServiceError(f"{name} can't reach its service: {text}") from None
    if _rejects_the_account(error):
        raise InputError(
            f"The service behind {name} refused its credentials ({text}). Mend them. "
            "If the call's arguments were the cause, have the tool raise ToolError."
        ) from None
    if isinstance(error, TimeoutError):
        return Status.TIMEOUT, ToolResult(f"{name} timed out.")
    return Status.CRASHED, ToolResult(text)


def _rejects_the_account(error: BaseException) -> bool:
    if (status := http_status(error)) != 403:
        return status in (401, 407)
    # Only a body that was already read, since reading one could hang.
    body = getattr(getattr(error, "response", None), "_content", None) or b""
    return bool(_ABOUT_THE_ACCOUNT.search(re.sub(r"\w+://\S+", "", f"{error} {body[:2000]!r}")))


def _as_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    return ToolResult(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _clean(text: str) -> str:
    """Lone surrogates can't be tokenised."""
    return text.encode(errors="replace").decode()
