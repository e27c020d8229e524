"""Any OpenAI-compatible server as a chat model."""

import copy
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reflectgym.actions import END_THINK, THINK, closes_a_thought
from reflectgym.errors import InputError, ServiceError
from reflectgym.inference.tokens import Segment
from reflectgym.io.cache import stable_number
from reflectgym.policies.dialogue import Ask, Dialogue, OnDone, Rejected, ServerOverflow
from reflectgym.policies.endpoint.native_calls import NativeCalls
from reflectgym.policies.endpoint.server import Server
from reflectgym.policies.settings import EndpointSettings, PolicySettings

PROBE, PROBE_TOKENS = "What is 1 + 1? Give the number alone.", 2048


class Endpoint:
    """A model behind an OpenAI-compatible server.

    Args:
        settings: The server and the model's name on it.
        decoding: The temperature and the most tokens in an action.

    Raises:
        InputError: The server or the model is not named, the server can't be reached, or it refuses the key.
    """

    def __init__(self, settings: EndpointSettings, decoding: PolicySettings) -> None:
        if not (settings.url and settings.model):
            raise InputError(
                "Name the server and its model: endpoint.url=http://localhost:8000/v1 endpoint.model=NAME."
            )
        self.settings, self.decoding = settings, decoding
        self._server = Server(settings)
        self._probing, self._probed = threading.Lock(), list[bool]()

    def describe(self) -> dict[str, Any]:
        """The model's part of a protocol. Call it after playing, since a server may refuse a field."""
        refused = sorted(self._server.refused)
        decoding = {
            "temperature": None if "temperature" in refused else self.decoding.temperature,
            "max_action_tokens": self.decoding.max_action_tokens,
        }
        server: dict[str, Any] = {"url": self.settings.url, "native_calls": self.settings.native_calls}
        server |= {
            key: value for key, value in (("extra", self._server.extra), ("refused", refused)) if value
        }
        return {"policy": "endpoint", "model": self.settings.model, "endpoint": server, "decoding": decoding}

    def at_temperature(self, temperature: float) -> "Endpoint":
        """The same server and model, sampled at another temperature."""
        other = copy.copy(self)
        other.decoding = replace(self.decoding, temperature=temperature)
        return other

    def converse(self, dialogues: Sequence[Dialogue], seed: int, on_done: OnDone) -> None:
        """Answer each dialogue to its end. The segments hold no ids, and say only whether a reply was cut.

        Raises:
            InputError: Prompts overflow the server's context, and it has had room for none.
        """
        starting, stopped = threading.Lock(), threading.Event()
        overflows: dict[int, ServerOverflow] = {}

        def talk(index: int) -> list[Segment]:
            dialogue, segments = dialogues[index], list[Segment]()
            earlier: dict[str, dict[str, Any]] = {}
            with suppress(StopIteration):
                with starting:  # the first episode may build an index that all share
                    ask = next(dialogue)
                while not stopped.is_set():
                    own_seed = stable_number(seed, index, len(segments)) % 2**31
                    try:
                        reply, cut = self._reply(ask, own_seed, earlier)
                    except (ServiceError, ServerOverflow, Rejected) as error:
                        if isinstance(error, ServerOverflow):
                            overflows[index] = error
                        ask = dialogue.throw(error)
                    else:
                        segments.append(Segment([], step=ask.step, cut=cut))
                        ask = dialogue.send(reply)
            return segments

        workers = ThreadPoolExecutor(self.settings.concurrency)
        try:
            futures = {workers.submit(talk, index): index for index in range(len(dialogues))}
            # An overflow is the policy's miss only once some prompt has fitted, so it waits until then.
            held: dict[int, list[Segment]] = {}
            for future in as_completed(futures):
                index, segments = futures[future], future.result()
                if index in overflows:
                    held[index] = segments
                else:
                    on_done(index, segments)
                while held and self._server.has_answered:
                    on_done(*held.popitem())
            if held:
                raise InputError(
                    f"No episode's first prompt fits, so nothing is scored. {overflows[min(held)]}"
                )
        finally:
            stopped.set()
            workers.shutdown(wait=False, cancel_futures=True)

    def _reply(self, ask: Ask, seed: int, earlier: dict[str, dict[str, Any]]) -> tuple[str, bool]:
        calls = NativeCalls(ask.tools if self.settings.native_calls else ())
        sampling = {"temperature": self.decoding.temperature, "seed": seed}
        request = calls.request(ask.turns, earlier)
        message, cut = self._server.complete(request, sampling, self.decoding.max_action_tokens)
        try:
            reply = calls.action(message)
        except (AttributeError, LookupError, TypeError) as error:
            raise ServiceError(f"{self.settings.url} gave a reply in an unknown form ({error!r}).") from None
        if cut and reply and THINK not in reply and END_THINK not in reply and self._opens_thoughts():
            reply = THINK + reply
        earlier[reply] = message
        return reply, cut

    def _opens_thoughts(self) -> bool:
        """Whether the server's chat template opens <think>. A reply that was cut can't show that."""
        with self._probing:
            if not self._probed:
                calls, sampling = NativeCalls(()), {"temperature": 0, "seed": 0}
                message, _ = self._server.complete(calls.request([PROBE]), sampling, PROBE_TOKENS)
                self._probed.append(closes_a_thought(calls.action(message)))
            return self._probed[0]
