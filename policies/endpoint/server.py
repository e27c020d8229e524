"""Requests to an OpenAI-compatible server, and whose fault it is when one fails."""

import json
import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from reflectgym.errors import InputError, ServiceError
from reflectgym.masking import mask_message, secret_from
from reflectgym.outages import is_outage
from reflectgym.plugins import import_extra
from reflectgym.policies.dialogue import Rejected, ServerOverflow
from reflectgym.policies.endpoint.refusals import (
    is_busy,
    is_out_of_new_tokens,
    policy_failure,
    rejects_output,
    unsupported_fields,
)
from reflectgym.policies.settings import EndpointSettings
from reflectgym.progress import note

OPENAI_KEY = "OPENAI_API_KEY"
CHECK_SECONDS = 5
CUT = ("length", "model_length", "model_context_window_exceeded")  # the finish reasons of a cut reply
SET_UP_STATUSES = (402, 403, 404, 405)
_PLAIN_HEADERS = {
    *("host", "accept", "accept-encoding", "connection", "user-agent"),
    *("content-type", "content-length"),
}


class Credentials:
    """The key that the user named, or else OpenAI's if the server is OpenAI's."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._origin = scheme, host, _ = _origin(settings.url or "")
        self._is_openai = scheme == "https" and f".{host}".endswith(".api.openai.com")
        usual = OPENAI_KEY if self._is_openai and os.environ.get(OPENAI_KEY) else None
        self.variable = settings.key_variable or usual
        self.key = secret_from(self.variable).strip() if self.variable else ""

    def sign(self, request: Any) -> None:
        """Add the key to a request or a redirect, but only if it goes to the server that the user named.

        Headers that the client took from the environment are removed, unless the server is OpenAI's.
        """
        is_named_server = _origin(str(request.url)) == self._origin
        if not (is_named_server and self._is_openai):
            for name in set(request.headers) - _PLAIN_HEADERS:
                del request.headers[name]
        if is_named_server and self.key:
            request.headers["Authorization"] = f"Bearer {self.key}"

    @property
    def remedy(self) -> str:
        """What to do when the server refuses the key."""
        if self.variable or self._is_openai:
            return f"Put a valid key in ${self.variable or OPENAI_KEY}."
        return "No key was sent. Name the variable that holds one, with endpoint.key_variable=NAME."


def _origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


class Server:
    """A server that all episodes share.

    `ServerOverflow` and `Rejected` are the policy's failures. `ServiceError` is an outage, or a refusal that
    is not the policy's fault. Any other `InputError` is a fault of the set-up.
    """

    def __init__(self, settings: EndpointSettings, check: bool = True) -> None:
        self.settings, self.extra = settings, _typed(settings.extra)
        self.refused: set[str] = set()  # fields that it doesn't take
        self.has_answered, self._noting = False, threading.Lock()
        self._openai, self._credentials = import_extra("openai", "endpoint"), Credentials(settings)
        self._client = self._openai.OpenAI(
            base_url=settings.url,
            api_key="none",  # the client insists on one, and the hook puts the real one in its place
            timeout=settings.timeout,
            max_retries=settings.retries,
            http_client=self._openai.DefaultHttpxClient(event_hooks={"request": [self._credentials.sign]}),
        )
        if check:
            self._check()

    @property
    def limit_field(self) -> str:
        """The name under which the limit of new tokens is sent."""
        return "max_completion_tokens" if "max_tokens" in self.refused else self.settings.limit_field

    def complete(
        self, request: Mapping[str, Any], sampling: Mapping[str, Any], limit: int
    ) -> tuple[dict[str, Any], bool]:
        """Return the reply and whether it was cut. Near the context's end, it gets the room that is left."""
        reply, fits, too_many, asked = None, 0, limit + 1, limit
        # Not every server says how much room there is, so it is found by bisection.
        while asked > fits:
            try:
                reply = _, cut = self._send(request, sampling, asked)
            except ServerOverflow:
                if asked == 1:
                    raise
                too_many = asked
            else:
                if not cut:
                    break
                fits = asked
            asked = (fits + too_many) // 2
        assert reply is not None
        return reply

    def _send(
        self, request: Mapping[str, Any], sampling: Mapping[str, Any], limit: int
    ) -> tuple[dict[str, Any], bool]:
        fields = {name: value for name, value in sampling.items() if name not in self.refused}
        fields[self.limit_field] = limit
        body = {"model": self.settings.model, **request, **fields, **self.extra}
        try:
            response = self._client.post("/chat/completions", body=body, cast_to=str)
        except self._openai.OpenAIError as error:
            if getattr(error, "status_code", None) in (400, 422):
                if is_out_of_new_tokens(_said(error)):
                    self.has_answered = True
                    return {}, True
                optional = fields.keys() - {"max_completion_tokens"}
                if refused := unsupported_fields(_said(error), optional):
                    self._leave_out(refused)
                    return self._send(request, sampling, limit)
            raise self._failure(error) from None
        return self._read(response)

    def _read(self, body: str) -> tuple[dict[str, Any], bool]:
        try:
            choice = json.loads(body)["choices"][0]
            ending = choice.get("finish_reason") or ""
            if rejects_output(ending):
                raise Rejected(f"The server ended the reply with {ending}.")
            if ending in ("error", "abort", "insufficient_system_resource"):
                raise self._outage(f"it ended with {ending}")
            message = dict(choice["message"])
        except (AttributeError, LookupError, TypeError, ValueError):
            # A gateway may pass on its provider's refusal under the status 200.
            failure = self._of_the_policy(_status_within(body), body)
            raise failure or self._outage(f"it gave no reply: {body}") from None
        self.has_answered = True
        return message, ending in CUT

    def _failure(self, error: Exception) -> Exception:
        status, text = getattr(error, "status_code", None), _said(error)
        if status == 401:
            return self._key_refused()
        if failure := self._of_the_policy(status, text):
            return failure
        may_pass = is_outage(error) or is_busy(status, text)
        if not may_pass and (status in SET_UP_STATUSES or not self.has_answered):
            return InputError(
                f"{self.settings.url} refuses the request ({self._shown(text)}). "
                "Check endpoint.url, endpoint.model, the key and the other endpoint settings."
            )
        return self._outage(text)

    def _of_the_policy(self, status: int | None, text: str) -> Exception | None:
        failure = policy_failure(status, text)
        if failure == "rejected":
            return Rejected(f"The server rejected the reply ({self._shown(text)}).")
        if failure == "overflow":
            return ServerOverflow(
                f"A prompt is too long for the server ({self._shown(text)}). Serve a longer context."
            )
        return None

    def _leave_out(self, fields: list[str]) -> None:
        with self._noting:
            for name in set(fields) - self.refused:
                self.refused.add(name)
                note(f"The server refuses {name}, so it is not sent. The protocol records that.")

    def _check(self) -> None:
        """Check that the server answers. Not all list their models, so only a refused key is an error."""
        try:
            self._client.with_options(timeout=CHECK_SECONDS, max_retries=0).get("/models", cast_to=str)
        except self._openai.APIConnectionError as error:
            raise InputError(
                f"Can't reach endpoint.url={self.settings.url} ({self._shown(str(error))}). Is it running?"
            ) from None
        except self._openai.AuthenticationError:
            raise self._key_refused() from None
        except self._openai.APIStatusError:
            return

    def _key_refused(self) -> InputError:
        return InputError(f"{self.settings.url} wants a valid key. {self._credentials.remedy}")

    def _outage(self, text: str) -> ServiceError:
        return ServiceError(f"A request to {self.settings.url} failed: {self._shown(text)}")

    def _shown(self, text: str) -> str:
        """Mask and shorten a server's text, which may quote the key and is saved with the episode."""
        key = self._credentials.key
        return " ".join(mask_message(text.replace(key, "[key]") if key else text).split())[:300]


def _said(error: Exception) -> str:
    """The server's whole answer, since the client's message leaves out its codes."""
    response = getattr(error, "response", None)
    return (
        f"{type(error).__name__}: {error}" if response is None else f"{response.status_code} {response.text}"
    )


def _status_within(body: str) -> int | None:
    """The status of an error that came under 200. It is 400 if it has none, and None if there is no error."""
    try:
        error = json.loads(body)["error"]
    except (LookupError, TypeError, ValueError):
        return None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch("[45][0-9][0-9]", code) else 400


def _typed(value: Any) -> Any:
    """The command line gives every value as text. Text that is JSON stands for its value."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value, parse_constant=str)
    except ValueError:
        return value
