"""python benchmarks/long_context.py RACE HEAD: a head's acceptance in vLLM, when other chats precede the prompts.

RACE is the race's folder. Its training chats make the history, and its evaluation prompts follow that. The head is
scored as it is, and again with its sliding window taken off.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure
from race_job import MAX_TOKENS, add_vllm_arguments
from transformers import AutoTokenizer

from draftsmith.data.prompts import read_prompts
from draftsmith.data.shapes.writing import openai_message, request_body
from draftsmith.engine.client import Client
from draftsmith.engine.launch import started
from draftsmith.engine.support import drafting_arguments, serve_arguments
from draftsmith.evaluation.measure import head_counters
from draftsmith.files import read_json, write_json
from draftsmith.formats.folder import read_folder
from draftsmith.recipe.prompts import prompts_source

CONCURRENCY = 16


def history_of(race: Path, verifier: str, tokens: int) -> list[dict]:
    """Whole chats, until they have so many tokens."""
    tokenizer = AutoTokenizer.from_pretrained(verifier)
    chats = iter(read_prompts(prompts_source(race / "train.jsonl")).rows)
    history: list[dict] = []
    while tokens and (not history or len(tokenizer.apply_chat_template(history)["input_ids"]) < tokens):
        history += [openai_message(message, iter(())) for message in next(chats).conversation.messages]
    return history


def acceptance_by_context(head: Path, options: argparse.Namespace, log_file: Path) -> dict[int, float]:
    """The acceptance length, by the tokens in the shortest prompt with its history."""
    rows = read_prompts(prompts_source(options.race / "eval.jsonl")).rows
    prompts = [request_body(row.request([]))["messages"] for row in rows]
    files = read_folder(head)
    verifier, _ = files.read_verifier(None, trust_remote_code=False)
    drafting = drafting_arguments(str(head.resolve()), "eagle3", 3, files.record)
    arguments = [*serve_arguments(verifier, drafting), *options.vllm_args, "--max-model-len=8192"]

    lengths = {}
    with started(options.vllm, arguments, log_file) as server:
        client = Client(server, {"max_tokens": MAX_TOKENS, "temperature": 0})
        for tokens in options.history:
            history = history_of(options.race, verifier.name, tokens)
            before = head_counters(client)
            # With one salt, the first request leaves the history in the prefix cache for the others.
            first, *others = ({"messages": history + prompt, "cache_salt": "shared"} for prompt in prompts)
            replies = client.send_all([first], 1) + client.send_all(others, CONCURRENCY)
            assert not any(reply.error for reply in replies), [reply.error for reply in replies]

            counters = head_counters(client) - before
            shortest = min(reply.prompt_tokens for reply in replies)
            print(f"{head.name}, from {shortest:,} tokens: {counters}", flush=True)
            lengths[shortest] = counters.acceptance_length
    return lengths


def copy_without_window(head: Path, copy: Path) -> Path:
    shutil.copytree(head, copy)
    config = read_json(copy / "config.json")
    for key in ("layer_types", "sliding_window", "use_sliding_window"):
        del config["transformer_layer_config"][key]
    write_json(copy / "config.json", config)
    return copy


def draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.subplots()
    for label, lengths in curves.items():
        axes.plot(list(lengths), list(lengths.values()), marker="o", label=label)
    axes.set(xlabel="tokens of context", ylabel="acceptance length in vLLM", ylim=(1, 2))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", type=Path)
    parser.add_argument("head", type=Path)
    parser.add_argument("--history", type=int, nargs="+", default=[0, 1000, 7000], help="in tokens")
    parser.add_argument("--plot", type=Path, help="a picture to draw the figures in")
    add_vllm_arguments(parser, default="vllm")
    options = parser.parse_args()

    log_file = options.head.parent / "vllm.log"
    curves = {"the default head, with its window": acceptance_by_context(options.head, options, log_file)}
    with TemporaryDirectory() as scratch:
        copy = copy_without_window(options.head, Path(scratch) / "without-window")
        curves["the same head without a window"] = acceptance_by_context(copy, options, log_file)
    if options.plot:
        draw(curves, options.plot)


if __name__ == "__main__":
    main()
