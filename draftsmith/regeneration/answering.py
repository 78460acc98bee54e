"""Who writes the verifier's answers: running servers, vLLM servers that are started here, or transformers."""

import gc
import logging
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.data.chat.loops import NEVER_CUT, REPETITION_DETECTION
from draftsmith.data.chat.template import Template
from draftsmith.data.media.reading import data_url
from draftsmith.data.prompts import request_batches
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.writing import request_body
from draftsmith.data.size import USUAL_ANSWER_TOKENS
from draftsmith.devices import out_of_memory
from draftsmith.engine.chat import ChatClient, Written, chat_client
from draftsmith.engine.launch import describe_start, find_program, started_together
from draftsmith.engine.pool import ServerPool
from draftsmith.engine.server import Server
from draftsmith.engine.support import CONTEXT_THAT_FITS, dtype_arguments, serve_arguments
from draftsmith.errors import UserError
from draftsmith.files import user_path
from draftsmith.pretrained import read_generation_config
from draftsmith.progress import Log
from draftsmith.recipe.schema import EngineSettings, Recipe
from draftsmith.regeneration.clients import AnswerRow, answer_on_servers
from draftsmith.regeneration.rows import Outcome, Rewrite, SourceRows
from draftsmith.verifier.answers import Answer, Decoding, default_temperature, generate_answers, greedy_decoding
from draftsmith.verifier.loading import load_model
from draftsmith.verifier.placement import place_servers
from draftsmith.verifier.server_proof import MediaProof, ServerProof

LOCAL_BATCH = 16
LONG_ANSWER_TOKENS = 1024  # batches are sized for this, because most answers end long before their limit
LONGEST_ANSWER = 32768  # by default. It is what the makers of reasoning models advise.
# For the estimate of transformers' time: the device's speed in a batch's decoding step.
CPU_FLOPS = 5e10
GPU_BYTES_PER_SECOND = 1e12
SHORTEST_STEP_SECONDS = 0.03
# Row numbers -> the rows as they are finished, a few at a time. A number is taken only when there is room for its row,
# so that faster nodes take more of a shared job.
Ask = Callable[[Iterator[int]], Generator[list[Outcome], None, None]]


def has_vllm(engine: EngineSettings) -> bool:
    return bool(engine.urls or engine.vllm or engine.args or find_program("vllm"))


def answer_decoding(recipe: Recipe, config: PreTrainedConfig, template: Template) -> Decoding:
    """The sampling of the verifier's generation config, with the overrides in the recipe's `engine`."""
    engine = recipe.engine
    published = read_generation_config(recipe.verifier, config)
    temperature = default_temperature(published) if engine.temperature is None else engine.temperature
    max_tokens = engine.max_tokens or min(LONGEST_ANSWER, recipe.data.length_limit, template.max_positions)
    return replace(greedy_decoding(published, template.tokenizer, max_tokens, 0), temperature=temperature)


def hours_in_transformers(rows: int, max_tokens: int, parameters: int, device: torch.device) -> float:
    """A rough estimate. A step is bound by arithmetic on a CPU, and by reading the weights on a GPU."""
    if device.type == "cpu":
        step_seconds = 2 * parameters * LOCAL_BATCH / CPU_FLOPS
    else:
        step_seconds = 2 * parameters / GPU_BYTES_PER_SECOND
    steps = rows * min(max_tokens, USUAL_ANSWER_TOKENS) / LOCAL_BATCH
    return steps * max(step_seconds, SHORTEST_STEP_SECONDS) / 3600


def request_options(decoding: Decoding) -> dict[str, Any]:
    return {"max_tokens": decoding.max_tokens, "temperature": decoding.temperature} | decoding.options


@dataclass(frozen=True, kw_only=True)
class Answering:
    recipe: Recipe
    config: PreTrainedConfig
    in_vllm: bool  # or else in transformers
    device: torch.device
    log_file: Path  # of the servers that are started here
    log: Log
    ranks_on_node: int = 1
    concurrency: int | None = None
    retries: int = 5
    timeout: float = 1800
    patience: float = 0  # for how many seconds to wait for a server at a URL that does not answer

    @contextmanager
    def started(self, rows: SourceRows) -> Iterator[Ask]:
        """The verifier's memory is free again after the block."""
        if rows.store.template.refusal:
            raise UserError(rows.store.template.refusal)
        with ExitStack() as stack:
            if self.in_vllm:
                pool = self._servers(stack)
                connect = partial(self._connect, pool, rows)
                yield lambda numbers: answer_on_servers(list(pool.models), connect, numbers, self.concurrency, self.log)
                return
            self.log(f"Loading {self.recipe.verifier.name} in transformers, which is far slower than vLLM")
            torch.manual_seed(self.recipe.seed)
            # The model is held in a list, so that clearing the list frees it even if the caller keeps the function.
            loaded = [load_model(self.recipe.verifier, self.config, self.device)]
            stack.callback(_free_memory, loaded)
            yield lambda numbers: self._in_transformers(loaded[0], rows, numbers)

    def _servers(self, stack: ExitStack) -> ServerPool:
        verifier = self.recipe.verifier
        engine = self.recipe.engine
        servers = [Server(url) for url in dict.fromkeys(engine.urls)]
        if not servers:
            placements = place_servers(self.recipe, self.config, self.device, ranks=self.ranks_on_node)
            self.log(describe_start(self.log_file, len(placements)))
            template = user_path(self.recipe.data.chat_template) if self.recipe.data.chat_template else None
            arguments = [*serve_arguments(verifier, template=template), CONTEXT_THAT_FITS]
            arguments += [*dtype_arguments(verifier), *engine.args]
            servers = stack.enter_context(started_together(engine.vllm or "vllm", arguments, placements, self.log_file))
        pool = ServerPool(servers, self.retries, self.log, patience=self.patience if engine.urls else 0)
        if engine.urls:
            pool.keep(ServerProof(verifier, self.config, pool, self.log).models())
        return pool

    @asynccontextmanager
    async def _connect(self, pool: ServerPool, rows: SourceRows, server: Server) -> AsyncIterator[AnswerRow]:
        # Markers of reasoning and tool calls can be special tokens, and are part of the answer.
        options = request_options(rows.store.decoding) | {"skip_special_tokens": False, "return_token_ids": True}
        if options["max_tokens"] > NEVER_CUT:
            options["repetition_detection"] = REPETITION_DETECTION
        if options["max_tokens"] >= rows.store.template.max_positions:
            del options["max_tokens"]  # vLLM would refuse it. Without it, an answer has the room that is left.
        async with chat_client(pool, server, options, self.timeout) as client:
            yield partial(_answer_on_a_server, client, rows, MediaProof(self.recipe.verifier, rows.store.template))

    def _in_transformers(
        self, model: PreTrainedModel, rows: SourceRows, numbers: Iterator[int]
    ) -> Generator[list[Outcome], None, None]:
        while True:
            batch = {number: rows.begin(number) for number in islice(numbers, self.concurrency or LOCAL_BATCH)}
            if not batch:
                return
            unreadable = [row for row in batch.values() if isinstance(row, Outcome)]
            rewrites = {number: row for number, row in batch.items() if isinstance(row, Rewrite)}
            problems = _answer_in_transformers(model, rows.store.template, rows.store.decoding, rewrites)
            finished = [rows.finish(number, rewrite, problems.get(number)) for number, rewrite in rewrites.items()]
            yield unreadable + finished


def _free_memory(loaded: list[PreTrainedModel]) -> None:
    loaded.clear()
    gc.collect()
    torch.cuda.empty_cache()


async def _answer_on_a_server(client: ChatClient, rows: SourceRows, proof: MediaProof, number: int) -> Outcome:
    rewrite = rows.begin(number, check_image=data_url)
    if isinstance(rewrite, Outcome):
        return rewrite
    try:
        while rewrite.waiting:
            request = rows.store.template.as_sent(rewrite.request)
            written = await client.ask(request_body(request) | rewrite.conversation.constraints)
            proof.require_same_size(rewrite.request, written)
            rewrite.accept(written)
    except BadRow as problem:
        return rows.finish(number, rewrite, problem)
    return rows.finish(number, rewrite)


@out_of_memory("answering", "Lower --concurrency or --max-tokens, or use vLLM. The same command goes on.")
def _answer_in_transformers(
    model: PreTrainedModel, template: Template, decoding: Decoding, rewrites: dict[int, Rewrite]
) -> dict[int, BadRow]:
    """Answer every turn of these rows. Returns the problems of those that have failed, by their numbers."""
    # transformers warns when a batch runs past the verifier's context for its shortest prompt. Answers are cut below.
    logging.getLogger("transformers.generation.stopping_criteria").setLevel(logging.ERROR)
    problems: dict[int, BadRow] = {}
    for number, rewrite in rewrites.items():
        for name, value in rewrite.conversation.constraints.items():
            if name != "stop" and (name, value) != ("tool_choice", "none"):
                problems[number] = BadRow(f"only vLLM can keep its `{name}`")

    expected_tokens = min(decoding.max_tokens, LONG_ANSWER_TOKENS)
    while True:  # each round answers one turn of every unfinished row
        requests = {}
        for number, rewrite in rewrites.items():
            if rewrite.waiting and number not in problems:
                requests[number] = rewrite.request
        if not requests:
            return problems
        batches, bad_rows = request_batches(requests, template, expected_tokens)
        problems |= bad_rows
        for batch in batches:
            answers = generate_answers(model, batch, decoding, ends_loops=True)
            for number, prompt, answer in zip(batch.keys, batch.samples, answers, strict=True):
                rewrite = rewrites[number]
                stop_texts = rewrite.conversation.constraints.get("stop", [])
                written = _as_written(prompt.input_ids, answer, stop_texts, template, decoding)
                try:
                    rewrite.accept(written)
                except BadRow as problem:
                    problems[number] = problem


def _as_written(
    prompt_ids: list[int], answer: Answer, stop_texts: str | list[str], template: Template, decoding: Decoding
) -> Written:
    """The answer as a server would return it: cut at the end of the context, and at the request's `stop` texts."""
    room = template.max_positions - len(prompt_ids)
    tokens = answer.tokens[: min(answer.length, room)]
    has_stopped = tokens[-1] in decoding.stop
    text = template.tokenizer.decode(tokens[:-1] if has_stopped else tokens)

    stops = [stop_texts] if isinstance(stop_texts, str) else map(str, stop_texts)
    stop_offsets = [text.index(stop) for stop in stops if stop and stop in text]
    if stop_offsets:
        return Written({"content": text[: min(stop_offsets)]}, "length", token_count=len(tokens))
    finish_reason = "stop" if has_stopped else "length"
    return Written({"content": text}, finish_reason, prompt_ids, tokens, len(tokens))
