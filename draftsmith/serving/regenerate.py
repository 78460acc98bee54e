"""`regenerate`: the verifier rewrites the answers of a recipe's training data."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from pydantic import NonNegativeInt
from transformers import PreTrainedConfig

from draftsmith.data.rows import BadRow
from draftsmith.data.template import Template, recipe_template
from draftsmith.devices import default_device
from draftsmith.errors import UserError, counted
from draftsmith.files import user_path
from draftsmith.formats.serve import CONTEXT_THAT_FITS, image_options_note, serve_arguments
from draftsmith.recipe.arguments import Count, Seconds, Temperature, checked
from draftsmith.recipe.schema import Recipe
from draftsmith.serving.fleet import Fleet
from draftsmith.serving.journal import Journal, open_journal
from draftsmith.serving.local import LocalModel
from draftsmith.serving.originals import Originals, Outcome
from draftsmith.serving.server import Server, find_program, started
from draftsmith.spec import read_config
from draftsmith.training.display import SECONDS_BETWEEN_LINES
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.decoding import Decoding, greedy_decoding, read_generation_config
from draftsmith.verifier.loading import load_model

LOCAL_BATCH = 16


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
    """Write the rows of `data.train` to `out` with the verifier's own answers. Called again, it goes on.

    The answers come from the servers at `urls`, or else from a vLLM that is started here, or else from transformers.
    """
    out, config = user_path(out), read_config(recipe.verifier)
    if sum(map(bool, (urls, vllm or vllm_args, transformers))) > 1:
        raise UserError("Choose one of --url, --vllm and --transformers.")
    if out.suffix.lower() in (".gz", ".parquet"):
        raise UserError(f"`regenerate` writes plain JSONL. Give --out a name such as {out.stem.split('.')[0]}.jsonl.")
    template, rows = recipe_template(recipe, config), Originals(recipe.data, out)
    decoding = _decoding(recipe, config, template, max_tokens, temperature)
    options = {"max_tokens": decoding.max_tokens, "temperature": decoding.temperature} | decoding.options
    job = {
        "data": [(source.version, source.settings.columns) for source in rows.sources],
        "numbering (data.train's rows)": rows.numbering.starts,
        "verifier": [recipe.verifier.reference, recipe.verifier.revision],
        "image settings": recipe.verifier.mm_processor_kwargs,
        "template settings": [template.custom, template.arguments],
        "sampling": options,
    }

    with open_journal(out, json.loads(json.dumps(job))) as journal, ExitStack() as stack:
        todo = [number for number in range(1, len(rows) + 1) if number not in journal.offsets]
        say(f"{len(todo):,} of {len(rows):,} rows to answer, with {', '.join(f'{k} {v}' for k, v in options.items())}")
        if todo and (urls or vllm or vllm_args or (not transformers and find_program("vllm"))):
            servers = [Server(url) for url in dict.fromkeys(urls)]
            if not urls:
                log = out.with_name(f"{out.stem}.vllm.log")
                say(f"Starting vLLM; its log is {log}")
                file = recipe.data.chat_template and user_path(recipe.data.chat_template)
                arguments = [*serve_arguments(recipe.verifier, template=file), CONTEXT_THAT_FITS, *vllm_args]
                servers = [stack.enter_context(started(str(vllm or "vllm"), arguments, log))]
            elif recipe.verifier.mm_processor_kwargs:
                say(image_options_note(recipe.verifier.mm_processor_kwargs))
            # Markers of reasoning and tool calls can be special tokens, and are part of the answer.
            options |= {"skip_special_tokens": False}
            fleet = Fleet(servers, recipe.verifier.reference, options, retries, timeout, say)
            # Its threads are daemons, so Ctrl-C does not wait for a stalled request.
            pool = stack.enter_context(ThreadPool(min(len(todo), concurrency or 64 * len(servers))))
            _record(pool.imap_unordered(lambda n: rows.rewrite(fleet, [n]), todo), rows, journal, say)
        elif todo:
            say(f"Loading {recipe.verifier.name} in transformers, which is far slower than vLLM")
            torch.manual_seed(recipe.seed)
            verifier = Verifier(load_model(recipe.verifier, config, default_device()), [0])
            size = concurrency or LOCAL_BATCH
            batches = (todo[start : start + size] for start in range(0, len(todo), size))
            _record(map(partial(rows.rewrite, LocalModel(verifier, template, decoding)), batches), rows, journal, say)
        journal.sort()

    say(f"{out} holds {counted(len(journal.offsets), 'row')}")
    if failures := journal.failures:
        text = f"{counted(len(failures), 'row')} failed, such as {failures[0]}\n"
        text += f"They are listed in {journal.failed_path}, and the same command tries them again."
        if len(failures) > recipe.data.max_bad_share * len(rows) or not journal.offsets:
            raise UserError(text)
        say(text)
    return Regenerated(out, len(journal.offsets), len(failures))


def _decoding(
    recipe: Recipe, config: PreTrainedConfig, template: Template, max_tokens: int | None, temperature: float | None
) -> Decoding:
    published = read_generation_config(recipe.verifier, config)
    if temperature is None:
        temperature = float(bool(published.do_sample)) if published.temperature is None else published.temperature
    max_tokens = max_tokens or min(recipe.data.max_length, template.max_positions)
    return replace(greedy_decoding(published, template.tokenizer, max_tokens, 0), temperature=temperature)


def _record(batches: Iterator[list[Outcome]], rows: Originals, journal: Journal, say: Callable[[str], None]) -> None:
    began = last_line = time.monotonic()
    earlier = len(journal.offsets)
    for batch in batches:
        for number, outcome in batch:
            if isinstance(outcome, BadRow):
                journal.fail(number, rows.place(number), str(outcome))
            else:
                journal.add(number, outcome)
        if (now := time.monotonic()) - last_line >= SECONDS_BETWEEN_LINES:
            last_line, done, failed = now, len(journal.offsets), len(journal.failures)
            left = timedelta(seconds=round((now - began) * (len(rows) - done - failed) / (done + failed - earlier)))
            say(f"{done:,} of {len(rows):,} rows are done, and {failed:,} failed; {left} left")
