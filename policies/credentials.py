"""Which key goes to a model server. What the environment holds for OpenAI goes to OpenAI alone."""

import os
from typing import Any
from urllib.parse import urlsplit

from reflectgym.masking import secret_from
from reflectgym.policies.settings import EndpointSettings

OPENAI_KEY = "OPENAI_API_KEY"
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
        """A hook for every request and redirect. The client has added headers from the environment."""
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
