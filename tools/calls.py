"""Running one call: check its arguments, keep it to a deadline, and turn a failure into advice."""

import copy
import json
import threading
from concurrent.futures import Future
from typing import Any

import requests
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from reflectgym.episode import Status, ToolSpec
from reflectgym.errors import ReflectGymError, ServiceError, ToolError, did_you_mean
from reflectgym.tools.tool import Tool, ToolResult

MAX_RESULT_CHARS = 1_000_000
MAX_MESSAGE_CHARS = 300
# With any of these, a schema's top-level `properties` are not the whole list of arguments.
_OPEN_KEYWORDS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


def argument_problem(spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
    """What to mend in the arguments, or None when they fit the tool's schema."""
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
    hint = did_you_mean(name[:200], candidates) or f" The tools are: {', '.join(candidates) or 'none'}."
    return f"There is no tool {name[:60]}.{hint}"


def run_tool(tool: Tool, arguments: dict[str, Any], timeout: float) -> tuple[Status, ToolResult]:
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            # A copy, so that a tool can't rewrite the episode's record of its call.
            outcome.set_result(tool.function(**copy.deepcopy(arguments)))
        except BaseException as error:
            outcome.set_exception(error)

    # A pool's workers are joined at exit, where a tool that hangs would hold the process.
    threading.Thread(target=work, daemon=True).start()
    try:
        result = _as_result(outcome.result(timeout))
    except TimeoutError:
        return Status.TIMEOUT, ToolResult(f"{tool.spec.name} timed out.")
    except ToolError as error:
        return Status.FAILED, ToolResult(_clean(str(error)))
    except ReflectGymError:
        raise  # the set-up is at fault, and the policy is not
    except (ConnectionError, requests.ConnectionError) as error:
        raise ServiceError(f"{tool.spec.name} can't reach its service: {error}") from error
    except (Exception, SystemExit) as error:
        return Status.CRASHED, ToolResult(_clean(f"{type(error).__name__}: {error}")[:MAX_MESSAGE_CHARS])
    if len(result.text) > MAX_RESULT_CHARS:
        return Status.FAILED, ToolResult(f"The result is over {MAX_RESULT_CHARS:,} characters. Ask for less.")
    return Status.OK, ToolResult(_clean(result.text), result.evidence)


def _as_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    return ToolResult(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _clean(text: str) -> str:
    """Lone surrogates can't be tokenised."""
    return text.encode(errors="replace").decode()
