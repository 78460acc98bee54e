"""An OpenAI-compatible server on loopback, which answers "re: " and the last message, or misbehaves as told."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ChatServer(ThreadingHTTPServer):
    """`behave(body)` may return a status, raw bytes, or an assistant's message. `release` ends its stalls."""

    request_queue_size = 128

    def __init__(self, behave=lambda body: None, port=0, handler=None):
        super().__init__(("127.0.0.1", port), handler or Handler)
        self.behave, self.bodies, self.release = behave, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.release.set()
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, address):
        """A client that gave up on a stalled request is expected."""


def last_text(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


class Handler(BaseHTTPRequestHandler):
    def reply(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def do_GET(self):
        self.reply({"data": [{"id": "served"}]}, 200 if self.path == "/v1/models" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        chosen = self.server.behave(body) or {"content": f"re: {last_text(body)}"}
        if isinstance(chosen, int):
            self.reply({"error": {"message": "not now"}}, chosen)
        elif isinstance(chosen, bytes):
            self.reply(chosen)
        else:
            self.reply({"choices": [{"finish_reason": chosen.pop("finish_reason", "stop"), "message": chosen}]})

    def log_message(self, *arguments):
        pass
