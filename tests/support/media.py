"""Small videos, and a server on loopback that hands out files, or misbehaves as told."""

import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

from tests.support.rows import picture


def write_video(path, frames=30, fps=10, size=(96, 64), seed=0):
    """Each frame is another picture."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, size)
    for number in range(frames):
        writer.write(np.array(picture(*size, seed=1000 * seed + number))[..., ::-1].copy())
    writer.release()
    return path


class MediaServer(ThreadingHTTPServer):
    """`files` maps a path to its bytes, to a status, or to the URL that it redirects to."""

    request_queue_size = 64

    def __init__(self, files, before_reply=lambda: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.before_reply, self.asked = files, before_reply, Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, address):
        """A client that gives up on a large or slow file is expected."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked[path] += 1
        self.server.before_reply()
        given = self.server.files.get(path, 404)
        self.send_response(given if isinstance(given, int) else 302 if isinstance(given, str) else 200)
        if isinstance(given, str):
            self.send_header("Location", given)
        if isinstance(given, bytes) and "unsized" not in path:
            self.send_header("Content-Length", str(len(given) + 9 * ("half" in path)))
        self.end_headers()
        for start in range(0, len(given) if isinstance(given, bytes) else 0, 100 if "slow" in path else 1 << 20):
            self.wfile.write(given[start : start + (100 if "slow" in path else 1 << 20)])
            time.sleep(0.05 * ("slow" in path))

    def log_message(self, *arguments):
        pass
