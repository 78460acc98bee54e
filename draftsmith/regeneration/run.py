"""`regenerate`: the verifier rewrites the answers of a recipe's training data."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from pydantic import NonNegativeInt
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.data.chat.conversation import request_body
from draftsmith.data.chat.template import Template, check_arguments, data_template
from draftsmith.data.prompts import request_batches
from draftsmith.data.read.rows import BATCH_REPLY, NOT_CHAT, BadRow
from draftsmith.data.read.unpacking import OPENERS, SHEET_SUFFIXES, TABLE_SUFFIXES
from draftsmith.data.report import causes
from draftsmith.devices import default_device, out_of_memory
from draftsmith.engine.client import ServerPool
from draftsmith.engine.server import Server, find_program, started
from draftsmith.engine.support import CONTEXT_THAT_FITS, media_arguments, media_options_note, serve_arguments
from draftsmith.errors import UserError, counted
from draftsmith.files import user_path
from draftsmith.pretrained import read_generation_config
from draftsmith.progress import Meter, Say
from draftsmith.recipe.arguments import Count, Seconds, Temperature, checked
from draftsmith.recipe.schema import Recipe
from draftsmith.regeneration.journal import Journal, open_journal
from draftsmith.regeneration.rows import Outcome, Rewrite, SourceRows
from draftsmith.verifier.answers import Decoding, default_temperature, generate_answers, greedy_decoding
from draftsmith.verifier.config import read_config
from draftsmith.verifier.loading import load_model

LOCAL_BATCH = 16
USUAL_ANSWER_TOKENS = 1024  # batches are sized for this, because most answers end long before their limit


@dataclass(frozen=True)
class Regenerated:
    file: Path
    rows: int
    failed_rows: int


@checked
def regenerate(
    recipe: Recipe,
    out: str | Path,
    *,
    urls: Sequence[str] = (),
    vllm: str | Path | None = None,
    vllm_args: Sequence[str] = (),
    transformers: bool = False,
    concurrency: Count | None = None,
    max_tokens: Count | None = None,
    temperature: Temperature | None = None,
    retries: NonNegativeInt = 5,
    timeout: Seconds = 1800,
    say: Callable[[str], None] = print,
) -> Regenerated:
    """Write the rows of `data.train` to `out` with the verifier's own answers. A second call resumes.

    The answers come from the servers at `urls`, or else from a vLLM that is started here, or else from transformers.
    """
    out, config = user_path(out), read_config(recipe.verifier)
    if sum(map(bool, (urls, vllm or vllm_args, transformers))) > 1:
        raise UserError("Choose one of --url, --vllm and --transformers.")
    if out.suffix.lower() in (*OPENERS, *SHEET_SUFFIXES, *TABLE_SUFFIXES):
        raise UserError(f"`regenerate` writes plain JSONL. Give --out a name such as {out.stem.split('.')[0]}.jsonl.")
    template, rows = data_template(recipe.data, recipe.verifier, config), SourceRows(recipe.data, out)
    for warning in check_arguments(template):
        say(warning)
    decoding = _decoding(recipe, config, template, max_tokens, temperature)
    options = {"max_tokens": decoding.max_tokens, "temperature": decoding.temperature} | decoding.options
    job = {
        "data": [(version, source.columns) for version, source in zip(rows.versions, recipe.data.train, strict=True)],
        "splits": [(source.config, source.split) for source in recipe.data.train],
        "numbering (data.train's rows)": rows.numbering.starts,
        "verifier": [recipe.verifier.reference, recipe.verifier.revision],
        "image settings": recipe.verifier.mm_processor_kwargs,
        "video settings": [recipe.verifier.media_io_kwargs, recipe.verifier.outer_video_markers],
        "template settings": [template.custom, template.arguments],
        "sampling": options,
    }

    with open_journal(out, json.loads(json.dumps(job)), rows) as journal, ExitStack() as stack:
        todo = [number for number in range(1, len(rows) + 1) if number not in journal.offsets]
        say(f"{len(todo):,} of {len(rows):,} rows to answer, with {', '.join(f'{k} {v}' for k, v in options.items())}")
        if todo:
            rows.fetch_media()
        if todo and (urls or vllm or vllm_args or (not transformers and find_program("vllm"))):
            servers = [Server(url) for url in dict.fromkeys(urls)]
            if not urls:
                log = out.with_name(f"{out.stem}.vllm.log")
                say(f"Starting vLLM; its log is {log}")
                file = recipe.data.chat_template and user_path(recipe.data.chat_template)
                arguments = [*serve_arguments(recipe.verifier, template=file), CONTEXT_THAT_FITS, *vllm_args]
                servers = [stack.enter_context(started(str(vllm or "vllm"), arguments, log))]
            elif media_arguments(recipe.verifier):
                say(media_options_note(recipe.verifier))
            # Markers of reasoning and tool calls can be special tokens, and are part of the answer.
            options |= {"skip_special_tokens": False}
            pool = ServerPool(servers, recipe.verifier.reference, options, retries, timeout, say)
            answer = partial(_answer_on_servers, pool)
            # These threads are daemons, so Ctrl-C does not wait for a stalled request.
            threads = stack.enter_context(ThreadPool(min(len(todo), concurrency or 64 * len(servers))))
            _write_rows(threads.imap_unordered(lambda n: rows.rewrite(answer, [n]), todo), rows, journal, say)
        elif todo:
            say(f"Loading {recipe.verifier.name} in transformers, which is far slower than vLLM")
            torch.manual_seed(recipe.seed)
            model = load_model(recipe.verifier, config, default_device())
            ignored = Counter[str]()
            answer = partial(_answer_in_transformers, model, template, decoding, ignored)
            size = concurrency or LOCAL_BATCH
            batches = (todo[start : start + size] for start in range(0, len(todo), size))
            _write_rows(map(partial(rows.rewrite, answer), batches), rows, journal, say)
            for name, count in ignored.items():
                say(f"Warning: only vLLM can keep `{name}`. It was ignored in {counted(count, 'row')}.")
        journal.sort()

    say(f"{out} holds {counted(len(journal.offsets), 'row')}")
    if failures := journal.failures.total():
        examples = causes(journal.failures, journal.examples)
        text = f"{counted(failures, 'row')} failed" + (
            f":\n{examples}\n" if len(journal.failures) > 1 else f", such as {examples}\n"
        )
        text += f"They are listed in {journal.failed_path}, and the same command tries them again."
        if failures - journal.failures[NOT_CHAT] > recipe.data.max_bad_share * len(rows) or not journal.offsets:
            raise UserError(text)
        say(text)
    return Regenerated(out, len(journal.offsets), failures)


def _decoding(
    recipe: Recipe, config: PreTrainedConfig, template: Template, max_tokens: int | None, temperature: float | None
) -> Decoding:
    published = read_generation_config(recipe.verifier, config)
    temperature = default_temperature(published) if temperature is None else temperature
    max_tokens = max_tokens or min(recipe.data.max_length, template.max_positions)
    return replace(greedy_decoding(published, template.tokenizer, max_tokens, 0), temperature=temperature)


def _answer_on_servers(pool: ServerPool, rewrites: Sequence[Rewrite]) -> dict[Rewrite, BadRow]:
    problems = {}
    for rewrite in rewrites:
        try:
            while rewrite.waiting:
                rewrite.accept(*pool.ask(request_body(rewrite.request) | rewrite.conversation.constraints))
        except BadRow as problem:
            problems[rewrite] = problem
    return problems


@out_of_memory("answering", "Lower --concurrency or --max-tokens, or use vLLM. The same command goes on.")
def _answer_in_transformers(
    model: PreTrainedModel, template: Template, decoding: Decoding, ignored: Counter[str], rewrites: Sequence[Rewrite]
) -> dict[Rewrite, BadRow]:
    """`ignored` counts the rows with each kind of constraint that only a server can keep."""
    ignored.update(name for rewrite in rewrites for name in rewrite.conversation.constraints if name != "stop")
    # transformers warns when a batch runs past the verifier's context for its shortest prompt. Answers are cut below.
    logging.getLogger("transformers.generation.stopping_criteria").setLevel(logging.ERROR)
    problems: dict[int, BadRow] = {}
    usual = min(decoding.max_tokens, USUAL_ANSWER_TOKENS)
    while live := {n: r.request for n, r in enumerate(rewrites) if r.waiting and n not in problems}:
        for batch in request_batches(live, template, usual, problems.__setitem__):
            answers = generate_answers(model, batch, decoding)
            for number, prompt, answer in zip(batch.keys, batch.samples, answers, strict=True):
                tokens = answer.tokens[: min(answer.length, template.max_positions - len(prompt.input_ids))]
                stopped = tokens[-1] in decoding.stop
                text = template.tokenizer.decode(tokens[:-1] if stopped else tokens)
                end = _first_stop(text, rewrites[number].conversation.constraints.get("stop", []))
                try:
                    rewrites[number].accept({"content": text[:end]}, "stop" if stopped and end is None else "length")
                except BadRow as problem:
                    problems[number] = problem
    return {rewrites[number]: problem for number, problem in problems.items()}


def _first_stop(text: str, stops: str | list[str]) -> int | None:
    """Where the first of a request's `stop` texts begins."""
    texts = [stops] if isinstance(stops, str) else map(str, stops)
    return min((text.index(stop) for stop in texts if stop and stop in text), default=None)


def _write_rows(batches: Iterator[list[Outcome]], rows: SourceRows, journal: Journal, say: Say) -> None:
    meter = Meter("row", len(rows), work=len(rows) - len(journal.offsets), unit="rows", say=say)
    done = len(journal.offsets)
    for batch in batches:
        for number, outcome in batch:
            if not isinstance(outcome, BadRow):
                journal.add(number, outcome)
            elif outcome.reason != BATCH_REPLY:
                journal.fail(number, rows.place(number), outcome)
        done += len(batch)
        meter.advance(done, len(batch), f"{journal.failures.total():,} failed")
