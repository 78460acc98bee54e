"""A stand-in for `vllm serve` that misbehaves on request. tests/engine runs `evaluate` against the real one.

With a head, every request takes 2 rounds of which 1 is accepted in full, and a token takes `--head-delay` seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--host", "--port", "--speculative-config", "--fault", "--trace", "--bodies"):
    parser.add_argument(flag)
parser.add_argument("--head-delay", type=float, default=0)
parser.add_argument("--served-model-name", default="m")
parser.add_argument("--release", default="1.2.3")
options, _ = parser.parse_known_args()
drafts = json.loads(options.speculative_config or "{}").get("num_speculative_tokens", 0)
served = []


class Handler(BaseHTTPRequestHandler):
    def reply(self, text, status=200):
        self.send_response(status)
        if text.startswith("{"):
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        name, lines = "vllm:spec_decode_num", []
        for engine in range(2 if drafts else 0):
            count = len(served[engine::2])
            lines.append(f'{name}_drafts_total{{engine="{engine}"}} {2 * count}')
            lines += [
                f'{name}_accepted_tokens_per_pos_total{{engine="{engine}",position="{n}"}} {count}'
                for n in range(drafts)
            ]
        pages = {
            "/version": json.dumps({"version": options.release}),
            "/v1/models": json.dumps({"data": [{"id": options.served_model_name}]}),
            "/metrics": "\n".join(lines),
        }
        self.reply(pages.get(self.path, "") + "\n")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if "refuse me" in body:
            return self.reply('{"error": {"message": "too long"}}', 400)
        if options.fault == "dies" and drafts and len(served) == 1:
            print("torch.OutOfMemoryError: CUDA out of memory\nRuntimeError: The engine is dead", flush=True)
            os._exit(1)
        if not json.loads(body).get("stream"):  # a run asks for the verifier's own answers
            return self.reply(json.dumps({"choices": [{"message": {"content": "an answer"}, "finish_reason": "stop"}]}))
        served.append(body)
        if options.bodies:
            with Path(options.bodies).open("a") as file:
                file.write(body + "\n")
        if options.fault == "flaky" and drafts and len(served) % 4 == 0:
            return self.reply('data: {"choices": [{"delta": {"content": "broken off"}}]}\n\n')
        self.reply('data: {"choices": [{"delta": {"content": "a"}}]}\n\n')
        time.sleep(600 if options.fault == "stalls" else options.head_delay * bool(drafts))
        usage = {"prompt_tokens": len(json.dumps(json.loads(body)["messages"])), "completion_tokens": 2}
        self.wfile.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode())
        return None


print(options.speculative_config, flush=True)
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
with Path(options.trace).open("a") as trace:
    trace.write(f"{os.getpid()} {worker.pid} ")
if options.fault == "crashes":
    sys.exit("WARNING ImportError: harmless\nValueError: max_model_len is too large\nRuntimeError: TrainStep failed")
ThreadingHTTPServer((options.host, int(options.port)), Handler).serve_forever()
