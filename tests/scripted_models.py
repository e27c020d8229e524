"""Stand-ins for a chat model: one in this process, and one behind a server on loopback."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from reflectgym.inference.tokens import Segment


class ScriptedModel:
    """Gives its replies in order, and keeps what it was asked."""

    def __init__(self, *replies):
        self.replies, self.asks = list(replies), []

    def converse(self, dialogues, seed, on_done):
        for index, dialogue in enumerate(dialogues):
            written = []
            with suppress(StopIteration):
                ask = next(dialogue)
                while True:
                    self.asks.append(ask)
                    written.append(Segment([], step=ask.step, adapter=ask.adapter))
                    reply = self.reply(ask)
                    ask = dialogue.throw(reply) if isinstance(reply, Exception) else dialogue.send(reply)
            on_done(index, written)

    def reply(self, ask):
        return self.replies.pop(0)

    def at_temperature(self, temperature):
        return self

    def describe(self):
        return {}

    @property
    def prompts(self):
        return ["\n".join(ask.turns) for ask in self.asks]


class RespondingModel(ScriptedModel):
    """Replies with a function of the last turn."""

    def __init__(self, respond):
        super().__init__()
        self.reply = lambda ask: respond(ask.turns[-1])


def write_part(request):
    """A part of a two-page question."""
    if asked := re.search(r"\nSubject: (.+)\nAnswer: (.+)", request):
        return f"What of {asked[1]} is {asked[2][::-1]} backwards?"
    if read := re.search(r"\nQuestion: .* is (.+) backwards", request):
        return read[1][::-1]
    if linked := re.search(r"\nWhat is (.+) to (.+)\?$", request):
        return f"{linked[1]} is the one in {linked[2]}."
    return f"Kind: {re.search(r' is an? ([a-z]*)', request)[1]}"


@contextmanager
def chat_server(respond):
    """Yields (url, requests). `respond(request)` gives a text, a message, or (status, body[, location])."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(404, {})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            headers = {name.lower(): value for name, value in self.headers.items()}
            request |= {"authorization": headers.get("authorization"), "headers": headers}
            requests.append(request)
            reply = respond(request)
            if not isinstance(reply, tuple):
                message = {"content": reply} if isinstance(reply, str) else reply
                reply = (
                    200,
                    {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": "stop"}]},
                )
            self.answer(*reply)

        def answer(self, status, body, location=None):
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("retry-after-ms", "1")
                if location:
                    self.send_header("Location", location)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
