"""python benchmarks/store.py: the time and the memory of the store of answers, from 100,000 to 1,000,000 requests.

Each size runs in a process of its own. An answer has 400 tokens, with their ids and their text.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from draftsmith import load_recipe
from draftsmith.data.chat.template import data_template
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.regeneration.answering import answer_decoding
from draftsmith.regeneration.store import AnswerStore
from draftsmith.verifier.config import read_config
from draftsmith.verifier.identity import identify
from tests.support.rows import chat
from tests.support.verifiers import save_verifier

ANSWER = {"role": "assistant", "content": "word " * 400, "tokens": {"ids": list(range(10_000, 10_400)), "check": ""}}
WRITERS = 8


def measure(verifier, folder, requests):
    os.environ["DRAFTSMITH_CACHE"] = folder
    recipe = load_recipe("default", [f"verifier.name={verifier}", "data.train=bundled:sample"])
    config = read_config(recipe.verifier)
    template = data_template(recipe.data, recipe.verifier, config)
    store = AnswerStore(recipe, identify(recipe.verifier), template, answer_decoding(recipe, config, template))

    def key_of(number):
        return store.key(parse_conversation(chat(f"Question {number}: " + "word " * 50)))

    started = time.process_time()
    for writer in range(WRITERS):
        for number in range(writer, requests, WRITERS):
            store.put(key_of(number), ANSWER, 400)
        store.shards.close()
    written = time.process_time()

    tracemalloc.start()
    store.shards.refresh()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    opened = time.process_time()

    found = sum(store.get(key_of(number)) == ANSWER for number in range(requests))
    return {
        "requests": requests,
        "found": found,
        "write_seconds": round(written - started, 2),
        "open_seconds": round(opened - written, 3),
        "read_seconds": round(time.process_time() - opened, 2),
        "held_mb": round(held / 1e6, 1),
        "peak_mb": round(peak / 1e6, 1),
        "disk_mb": round(sum(file.stat().st_size for file in store.shards.folder.iterdir()) / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        verifier = save_verifier("qwen3", Path(scratch))
        for requests in options.requests:
            with TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(1) as pool:
                print(json.dumps(pool.apply(measure, (verifier, folder, requests))), flush=True)


if __name__ == "__main__":
    main()
