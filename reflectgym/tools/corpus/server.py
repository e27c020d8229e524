"""A retrieval server like Search-R1's. Queries go in batches, and one request at a time."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter, Retry

from reflectgym.errors import InputError, ServiceError
from reflectgym.io.cache import cache_root, fingerprint
from reflectgym.tools.corpus.reader import NEAR_TITLE_POOL, Pages, Passage, folded
from reflectgym.tools.corpus.wikipedia import read_passage
from reflectgym.tools.running import off_the_clock

PROBE = "history of the world"  # its hits stand for a server's corpus and retriever in the protocol
RETRIES = 2
QUERIES_PER_TIMEOUT = 64  # a request gets `env.tool_timeout` once for every so many of its queries

Hits = list[Passage]


class _BadReply(ServiceError):
    """The server answered, but with no hits. One query of the batch may be the cause."""


class _Client:
    """The queries that wait for one server. Whoever needs an answer first sends them all."""

    def __init__(self, url: str, seconds: float) -> None:
        self.url, self.seconds = url, seconds
        self._waiting: dict[int, dict[str, Future[Hits]]] = {}  # by the number of hits
        self._queueing, self._sending = threading.Lock(), threading.Lock()

    def queue(self, query: str, k: int) -> Future[Hits]:
        with self._queueing:
            return self._waiting.setdefault(k, {}).setdefault(query, Future())

    def hits(self, ticket: Future[Hits]) -> Hits:
        # The wait for other episodes' queries is no time-out for the policy to learn from.
        with off_the_clock():
            while not ticket.done():
                if self._sending.acquire(timeout=0.05):
                    try:
                        if not ticket.done():
                            self._send_waiting()
                    finally:
                        self._sending.release()
        if isinstance(error := ticket.exception(), ServiceError):
            raise ServiceError(str(error))  # a copy, since many threads raise it
        return ticket.result()

    def _send_waiting(self) -> None:
        # Search-R1's server has no lock around FAISS, so other ranks and other runs must wait too.
        lock = cache_root() / "servers" / f"{fingerprint([urlsplit(self.url).netloc])}.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            with self._queueing:
                batches, self._waiting = self._waiting, {}
            try:
                for k, tickets in batches.items():
                    for ticket, found in zip(tickets.values(), self._fetch(list(tickets), k), strict=True):
                        if isinstance(found, ServiceError):
                            ticket.set_exception(found)
                        else:
                            ticket.set_result(found)
            finally:
                for ticket in (one for tickets in batches.values() for one in tickets.values()):
                    if not ticket.done():
                        ticket.set_exception(ServiceError(f"The request to {self.url} was interrupted."))

    def _fetch(self, queries: Sequence[str], k: int) -> Sequence[Hits | ServiceError]:
        """A batch that a working server refuses is halved, so that a bad query fails only its episode."""
        try:
            return self._post(queries, k)
        except ServiceError as error:
            if len(queries) == 1 or not isinstance(error, _BadReply) or not self._works():
                return [error] * len(queries)
        half = len(queries) // 2
        return [*self._fetch(queries[:half], k), *self._fetch(queries[half:], k)]

    def _works(self) -> bool:
        return not isinstance(self._fetch([PROBE], 1)[0], ServiceError)

    def _post(self, queries: Sequence[str], k: int) -> list[Hits]:
        statuses = (429, 500, 502, 503, 504)
        retry = Retry(RETRIES, read=0, allowed_methods=None, status_forcelist=statuses, raise_on_status=False)
        request = {"queries": queries, "topk": k, "return_scores": True}
        seconds = self.seconds * math.ceil(len(queries) / QUERIES_PER_TIMEOUT)
        try:
            with requests.Session() as session:
                session.mount(self.url, HTTPAdapter(max_retries=retry))
                reply = session.post(self.url, json=request, timeout=seconds)
            reply.raise_for_status()
            results = reply.json()["result"]
            if len(results) != len(queries):
                raise ValueError(f"{len(results)} results for {len(queries)} queries")
            return [[read_passage(hit["document"]) for hit in hits[:k]] for hits in results]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _BadReply(f"{self.url} did not answer as a Search-R1 server does ({error!r}).") from error
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            kind = ServiceError if error.response is None else _BadReply
            raise kind(f"The search server {self.url} did not answer ({cause}).") from error


# A client holds locks, so it lives apart from the environments, which are copied and pickled.
_client = cache(_Client)


class ServedCorpus(Pages):
    """The passages behind a server. Its ranking is kept as it comes."""

    ordered = ()

    def __init__(self, url: str, seconds: float) -> None:
        parts = urlsplit(url)
        self.url = parts._replace(path=parts.path.rstrip("/") or "/retrieve").geturl()
        self.seconds = seconds
        try:
            self._probe = fingerprint(passage.key for passage in self.ranked(PROBE, 3))
        except ServiceError as error:
            raise InputError(f"{error} Check env.search_url=.") from error

    def with_folded_title(self, title: str) -> Hits:
        return [passage for passage in self.ranked(title, NEAR_TITLE_POOL) if folded(passage.title) == title]

    def search(self, query: str, k: int) -> Hits:
        return self.ranked(query, k)

    def ranked(self, query: str, k: int) -> Hits:
        if not query.strip():
            return []
        client = _client(self.url, self.seconds)
        return client.hits(client.queue(query, k))

    def describe(self) -> dict[str, Any]:
        return {
            "corpus": "served",
            "corpus_fingerprint": self._probe,
            "corpus_retriever": {"name": "server"},
        }
