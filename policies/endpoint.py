"""Any OpenAI-compatible server as a chat model."""

import copy
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reflectgym.cache import stable_number
from reflectgym.errors import InputError, ServiceError
from reflectgym.policies.dialogue import Ask, Dialogue, OnDone
from reflectgym.policies.native_calls import NativeCalls
from reflectgym.policies.rollout import Segment
from reflectgym.policies.settings import EndpointSettings, PolicySettings
from reflectgym.tools.extras import import_extra

CHECK_SECONDS = 5


class Endpoint:
    def __init__(self, settings: EndpointSettings, decoding: PolicySettings) -> None:
        if not (settings.url and settings.model):
            raise InputError(
                "Name the server and its model: endpoint.url=http://localhost:8000/v1 endpoint.model=NAME."
            )
        self.settings, self.decoding = settings, decoding
        self._openai = import_extra("openai", "endpoint")
        self._key = os.environ.get(settings.key_variable, "").strip()
        self._client = self._openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",  # the client insists on one, and a local server wants none
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self._check()

    def describe(self) -> dict[str, Any]:
        decoding = {
            "temperature": self.decoding.temperature,
            "max_action_tokens": self.decoding.max_action_tokens,
        }
        server = {"url": self.settings.url, "native_calls": self.settings.native_calls}
        return {"policy": "endpoint", "model": self.settings.model, "endpoint": server, "decoding": decoding}

    def at_temperature(self, temperature: float) -> "Endpoint":
        other = copy.copy(self)
        other.decoding = replace(self.decoding, temperature=temperature)
        return other

    def converse(self, dialogues: Sequence[Dialogue], seed: int, on_done: OnDone) -> None:
        """Its segments have no ids. They say only whether a reply was cut."""
        starting, stopped = threading.Lock(), threading.Event()

        def talk(index: int) -> list[Segment]:
            dialogue, segments = dialogues[index], list[Segment]()
            with suppress(StopIteration):
                with starting:  # the first episode may build an index that all share
                    ask = next(dialogue)
                while not stopped.is_set():
                    try:
                        reply, cut = self._reply(ask, stable_number(seed, index, len(segments)) % 2**31)
                    except ServiceError as error:
                        ask = dialogue.throw(error)
                    else:
                        segments.append(Segment([], step=ask.step, cut=cut))
                        ask = dialogue.send(reply)
            return segments

        workers = ThreadPoolExecutor(self.settings.concurrency)
        try:
            futures = {workers.submit(talk, index): index for index in range(len(dialogues))}
            for future in as_completed(futures):
                on_done(futures[future], future.result())
        finally:
            stopped.set()
            workers.shutdown(wait=False, cancel_futures=True)

    def _reply(self, ask: Ask, seed: int) -> tuple[str, bool]:
        calls = NativeCalls(ask.tools if self.settings.native_calls else ())
        request = {
            "model": self.settings.model,
            "temperature": self.decoding.temperature,
            self.settings.limit_field: self.decoding.max_action_tokens,
            "seed": seed,
            **calls.request(ask.turns),
        }
        try:
            choice = self._client.chat.completions.create(**request).choices[0]
            if choice.finish_reason in ("content_filter", "error", "abort"):
                raise ValueError(f"it ended with {choice.finish_reason}")
            return calls.action(choice.message), choice.finish_reason == "length"
        except (self._openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ServiceError(f"A request to {self.settings.url} failed: {self._explain(error)}") from None

    def _check(self) -> None:
        """Not every server lists its models, so any answer but a refused key will do."""
        try:
            self._client.with_options(timeout=CHECK_SECONDS, max_retries=0).models.with_raw_response.list()
        except self._openai.APIConnectionError as error:
            raise InputError(
                f"Can't reach endpoint.url={self.settings.url} ({self._explain(error)}). Is it running?"
            ) from None
        except self._openai.AuthenticationError:
            raise InputError(
                f"{self.settings.url} wants a valid key. Put it in ${self.settings.key_variable}."
            ) from None
        except self._openai.APIStatusError:
            return

    def _explain(self, error: Exception) -> str:
        """A server may quote the key, and errors are saved with their episodes."""
        text = f"{type(error).__name__}: {error}"
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]
