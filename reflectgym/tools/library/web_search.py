"""Web search through the user's SearXNG instance."""

import re
from typing import Any
from urllib.parse import urlsplit

import requests

from reflectgym.errors import InputError, ServiceError, ToolError
from reflectgym.masking import expand, mask_message
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

MAX_QUERY_CHARS = 500
MAX_RESULTS = 5

# At the start of a word, these pick an engine, a language or a time-out, or redirect to another site.
_COMMAND_PREFIX = re.compile(r"(?<!\S)[!:<]+")
_REMEDIES = {
    403: "Add json to search.formats in its settings.yml.",
    429: "It is out of quota. Wait, or turn its limiter off.",
}


def web_search_tool(address: str, *, seconds: float = 12.0) -> Tool:
    """A tool that asks the search service at this address."""
    written, address = mask_message(address), expand(address)
    if not re.match(r"https?://[^/\[\s]|https?://\[.+\]", address):
        raise InputError(
            f"{written} is not an address. Give SearXNG's, as in web_search:http://localhost:8888"
        )
    parts = urlsplit(address)
    endpoint = parts._replace(path=parts.path.rstrip("/").removesuffix("/search") + "/search").geturl()
    service = f"SearXNG at {parts.netloc.rpartition('@')[2]}"  # messages are saved, so without a password

    def web_search(query: str) -> str:
        """Search the web.

        Args:
            query: The words to search for.
        """
        words = _COMMAND_PREFIX.sub("", query).strip()
        if not 0 < len(words) <= MAX_QUERY_CHARS:
            raise ToolError(f"Give a query of 1 to {MAX_QUERY_CHARS} characters.")
        reply = _ask(service, endpoint, words, seconds)
        # When its engines are blocked or down, SearXNG still answers 200, with no results.
        if not reply["results"] and (failed := reply.get("unresponsive_engines")):
            raise ServiceError(f"{service} found nothing while engines were failing: {failed}.")
        found = (_entry(number, result) for number, result in enumerate(reply["results"][:MAX_RESULTS], 1))
        return "\n".join(found) or "No results."

    return tool_from_function(web_search)


def _entry(number: int, result: dict[str, Any]) -> str:
    title, snippet = result.get("title") or "", result.get("content") or ""
    return f"{number}. {title} ({result.get('url')})\n{snippet}".strip()


def _ask(service: str, endpoint: str, words: str, seconds: float) -> dict[str, Any]:
    try:
        query = {"q": words, "format": "json"}
        response = requests.get(endpoint, params=query, timeout=seconds, allow_redirects=False)
        if response.status_code != 200:
            remedy = _REMEDIES.get(response.status_code, "Check its address and its log.")
            raise ServiceError(f"{service} answered HTTP {response.status_code}. {remedy}")
        reply = response.json()
    except requests.JSONDecodeError:
        reply = None
    except requests.RequestException as error:
        raise ServiceError(
            f"{service} did not answer ({type(error).__name__}). Check that it runs."
        ) from error
    results = reply.get("results") if isinstance(reply, dict) else None
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise ServiceError(f"{service} did not answer with search results. Check its address.")
    return reply
