"""Telling a retrieval server of a whole turn's searches, before the first episode waits for its own."""

import threading

from reflectgym.envs import ToolEnv
from reflectgym.envs.data.passages import PassageEnv
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.tokens import Segment


def searches_a_server(env: ToolEnv) -> bool:
    """Whether the environment's searches go to a retrieval server."""
    return isinstance(env, PassageEnv) and env.settings.search_url is not None


class OpenTurns:
    """The turns that an engine is writing, in the episodes that search a server."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._lock = chat, threading.Lock()
        self._turns: list[tuple[PassageEnv, Segment]] = []

    def add(self, session: ToolEnv, segment: Segment) -> None:
        """Note a turn that is about to be written."""
        if isinstance(session, PassageEnv) and searches_a_server(session):
            with self._lock:
                self._turns.append((session, segment))

    def announce(self) -> None:
        """Queue the searches of every turn that has been written to its end."""
        with self._lock:
            turns, self._turns = self._turns, []
            for session, segment in turns:
                if segment.cut or self._chat.stop_tokens.intersection(segment.sampled[-1:]):
                    session.expect(self._chat.text(segment.sampled))
                else:
                    self._turns.append((session, segment))
