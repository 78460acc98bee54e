"""Who writes the verifier's answers: running servers, a vLLM that is started here, or transformers."""

import gc
import logging
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.data.chat.conversation import request_body
from draftsmith.data.chat.template import Template
from draftsmith.data.prompts import request_batches
from draftsmith.data.read.rows import BadRow
from draftsmith.devices import default_device, out_of_memory
from draftsmith.engine.client import ServerPool, Written
from draftsmith.engine.placement import Placement
from draftsmith.engine.server import Server, find_program, started
from draftsmith.engine.support import CONTEXT_THAT_FITS, media_arguments, media_options_note, serve_arguments
from draftsmith.errors import counted
from draftsmith.files import user_path
from draftsmith.pretrained import read_generation_config
from draftsmith.progress import Say
from draftsmith.recipe.schema import EngineSettings, Recipe
from draftsmith.regeneration.rows import Outcome, Rewrite, SourceRows
from draftsmith.verifier.answers import Decoding, default_temperature, generate_answers, greedy_decoding
from draftsmith.verifier.loading import load_model

LOCAL_BATCH = 16
USUAL_ANSWER_TOKENS = 1024  # batches are sized for this, because most answers end long before their limit


def has_vllm(engine: EngineSettings) -> bool:
    return bool(engine.urls or engine.vllm or engine.args or find_program("vllm"))


def answer_decoding(recipe: Recipe, config: PreTrainedConfig, template: Template, max_tokens: int) -> Decoding:
    """The verifier's own sampling, but for what the recipe's `engine` says. `max_tokens` is the default."""
    published, engine = read_generation_config(recipe.verifier, config), recipe.engine
    temperature = default_temperature(published) if engine.temperature is None else engine.temperature
    max_tokens = engine.max_tokens or min(max_tokens, template.max_positions)
    return replace(greedy_decoding(published, template.tokenizer, max_tokens, 0), temperature=temperature)


def request_options(decoding: Decoding) -> dict[str, Any]:
    return {"max_tokens": decoding.max_tokens, "temperature": decoding.temperature} | decoding.options


@dataclass(frozen=True, kw_only=True)
class Answering:
    recipe: Recipe
    config: PreTrainedConfig
    template: Template
    decoding: Decoding
    in_vllm: bool  # or else in transformers
    log: Path  # of a vLLM that is started here
    say: Say
    placement: Placement | None = None
    concurrency: int | None = None
    retries: int = 5
    timeout: float = 1800
    patience: float = 0  # for how many seconds to wait for a server at a URL that does not answer

    @contextmanager
    def outcomes(self, rows: SourceRows, numbers: list[int]) -> Iterator[Iterator[list[Outcome]]]:
        """The rows as they are finished, a few at a time. The verifier's memory is free again after the block."""
        rows.fetch_media()
        with ExitStack() as stack:
            if self.in_vllm:
                pool = self._servers(stack)
                # These threads are daemons, so Ctrl-C does not wait for a stalled request.
                threads = stack.enter_context(ThreadPool(min(len(numbers), self.concurrency or self._requests(pool))))
                answer = partial(_answer_on_servers, pool, self.template)
                yield threads.imap_unordered(lambda number: rows.rewrite(answer, [number]), numbers)
            else:
                stack.callback(_free_memory)
                yield stack.enter_context(closing(self._in_transformers(rows, numbers)))

    def _requests(self, pool: ServerPool) -> int:
        arguments = self.placement.arguments if self.placement else []
        copies = int(arguments[-1]) if "--data-parallel-size" in arguments else 1
        return 64 * len(pool.models) * copies

    def _servers(self, stack: ExitStack) -> ServerPool:
        verifier, engine, file = self.recipe.verifier, self.recipe.engine, self.recipe.data.chat_template
        servers = [Server(url) for url in dict.fromkeys(engine.urls)]
        if not servers:
            self.say(f"Starting vLLM; its log is {self.log}")
            placed, variables = self.placement or ([], {})
            arguments = [*serve_arguments(verifier, template=file and user_path(file)), CONTEXT_THAT_FITS, *placed]
            server = started(engine.vllm or "vllm", [*arguments, *engine.args], self.log, variables)
            servers = [stack.enter_context(server)]
        elif media_arguments(verifier):
            self.say(media_options_note(verifier))
        # Markers of reasoning and tool calls can be special tokens, and are part of the answer.
        options = request_options(self.decoding) | {"skip_special_tokens": False, "return_token_ids": True}
        patience = self.patience if engine.urls else 0
        return ServerPool(servers, verifier.reference, options, self.retries, self.timeout, self.say, patience)

    def _in_transformers(self, rows: SourceRows, numbers: list[int]) -> Generator[list[Outcome], None, None]:
        self.say(f"Loading {self.recipe.verifier.name} in transformers, which is far slower than vLLM")
        torch.manual_seed(self.recipe.seed)
        model, ignored = load_model(self.recipe.verifier, self.config, default_device()), Counter[str]()
        answer = partial(_answer_in_transformers, model, self.template, self.decoding, ignored)
        size = self.concurrency or LOCAL_BATCH
        for start in range(0, len(numbers), size):
            yield rows.rewrite(answer, numbers[start : start + size])
        for name, count in ignored.items():
            self.say(f"Warning: only vLLM can keep `{name}`. It was ignored in {counted(count, 'row')}.")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _answer_on_servers(pool: ServerPool, template: Template, rewrites: Sequence[Rewrite]) -> dict[Rewrite, BadRow]:
    problems = {}
    for rewrite in rewrites:
        try:
            while rewrite.waiting:
                rewrite.accept(pool.ask(request_body(rewrite.request) | rewrite.conversation.constraints), template)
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
                ids = (prompt.input_ids, tokens) if end is None else ()
                try:
                    rewrites[number].accept(
                        Written({"content": text[:end]}, "stop" if stopped and ids else "length", *ids), template
                    )
                except BadRow as problem:
                    problems[number] = problem
    return {rewrites[number]: problem for number, problem in problems.items()}


def _first_stop(text: str, stops: str | list[str]) -> int | None:
    """Where the first of a request's `stop` texts begins."""
    texts = [stops] if isinstance(stops, str) else map(str, stops)
    return min((text.index(stop) for stop in texts if stop and stop in text), default=None)
