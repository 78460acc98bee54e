"""A `vllm` command that starts at once, gives the mock answers of `ChatServer`, and notes how it was started."""

import argparse
import json
import os
import shlex
import sys
import threading
from pathlib import Path

from tests.regeneration.chat_server import ChatServer

ROOT = Path(__file__).parents[2]


def install(folder, *flags):
    """Returns the program. Each of its starts leaves a record in `folder`."""
    program = folder / "vllm"
    command = shlex.join([sys.executable, "-E", "-m", "tests.support.mock_vllm", f"--records={folder}", *flags])
    program.write_text(f'#!/bin/sh\ncd {shlex.quote(str(ROOT))}\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def records(folder):
    """Of each server: its process, its arguments, its environment, and how many requests it has had."""
    found = []
    for file in folder.glob("server-*.jsonl"):
        start, *requests = file.read_text().splitlines()
        found.append(json.loads(start) | {"requests": len(requests)})
    return found


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--records", type=Path)
    parser.add_argument("--port", type=int)
    parser.add_argument("--unknown", help="a flag that this release lacks")
    parser.add_argument("--stall", action="store_true", help="never answer a request")
    options, arguments = parser.parse_known_args()
    if options.unknown in arguments:
        parser.error(f"unrecognized arguments: {options.unknown}")

    record = options.records / f"server-{options.port}.jsonl"
    record.write_text(json.dumps({"pid": os.getpid(), "arguments": arguments, "environment": dict(os.environ)}) + "\n")

    def note_request(body):
        with record.open("a") as file:
            file.write("{}\n")
        if options.stall:
            threading.Event().wait()

    ChatServer(note_request, options.port)
    threading.Event().wait()


if __name__ == "__main__":
    main()
