"""An OpenAI-compatible chat server on loopback, whose responses a test scripts."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TIMEOUT = object()  # as a response: the server sends nothing


def get_prompted_topic(payload):
    return json.loads(payload["messages"][-1]["content"])


def write_keyword_reply(payload):
    keywords = get_prompted_topic(payload)["keywords"]
    return f"Title: {keywords[0].title()} questions\nDescription: Texts about {keywords[0]} and {keywords[1]}."


class MockChatServer(ThreadingHTTPServer):
    """Sends the entries of `responses` in order, and then the result of `write_keyword_reply`.

    An entry is the content of a reply, a function of the payload that returns it, `(status, body)` or `TIMEOUT`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.responses, self.requests, self.closed = [], [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, dict(self.headers), payload))
        response = self.server.responses.pop(0) if self.server.responses else write_keyword_reply
        if response is TIMEOUT:
            self.server.closed.wait()
            return
        if not isinstance(response, tuple):
            content = response(payload) if callable(response) else response
            response = 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]})
        status, body = response[0], response[1].encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
