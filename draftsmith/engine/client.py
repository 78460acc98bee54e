"""Chat requests to vLLM: timed on one server, or retried over several servers that may fail or stall."""

import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import openai

from draftsmith.data.read.rows import BadRow
from draftsmith.engine.capture import discard
from draftsmith.engine.server import Server
from draftsmith.errors import ServerLost, first_line
from draftsmith.progress import Say

T = TypeVar("T")
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 30.0
SERVER_STATUSES = (401, 403, 404, 408, 409, 429)  # like the statuses from 500 on, these are no fault of the request


@dataclass(frozen=True)
class Reply:
    text: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    error: str | None = None

    @property
    def seconds_per_token(self) -> float | None:
        """The mean time between the tokens after the first."""
        return (self.seconds - self.first_token_seconds) / (self.output_tokens - 1) if self.output_tokens > 1 else None


class Client:
    """Times requests to one server as a streaming user sees them."""

    def __init__(self, server: Server, options: dict[str, Any]) -> None:
        self.server, self.options, self.model = server, options, server.model()

    def send_all(self, bodies: Sequence[dict[str, Any]], concurrency: int) -> list[Reply]:
        pool = ThreadPoolExecutor(concurrency)
        try:
            replies = list(pool.map(self._send, bodies))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if any(reply.error for reply in replies) and not self.server.is_up():
            raise self.server.failure("died during the evaluation.")
        return replies

    def _send(self, body: dict[str, Any]) -> Reply:
        # A new salt keeps the prefix cache from making a repeated prompt cheaper than a fresh one.
        extra = self.options | {"cache_salt": uuid.uuid4().hex}
        arguments = extra.get("chat_template_kwargs", {}) | body.get("chat_template_kwargs", {})
        extra |= body | ({"chat_template_kwargs": arguments} if arguments else {})
        # "none" still puts the tools into the prompt, and needs no tool parser on the server.
        extra |= {"tool_choice": "none"} if "tools" in body else {}
        start, first, pieces, usage = time.perf_counter(), None, [], None
        try:
            streamed: Any = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": extra}
            for chunk in self.server.client.chat.completions.create(model=self.model, messages=[], **streamed):
                for choice in chunk.choices:
                    # vLLM sends the opening chunk together with the first token.
                    first = first or time.perf_counter()
                    pieces += [getattr(choice.delta, "reasoning", None) or "", choice.delta.content or ""]
                usage = chunk.usage or usage
        except Exception as error:  # a stream that breaks off raises whatever the transport raises
            return Reply(error=first_line(error))
        if usage is None or first is None:
            return Reply(error="the reply broke off")
        seconds = time.perf_counter() - start
        return Reply("".join(pieces), usage.prompt_tokens, usage.completion_tokens, first - start, seconds)


class Written(NamedTuple):
    """One answer of the verifier."""

    message: dict[str, Any]
    finish_reason: str | None
    prompt_ids: list[int] | None = None  # a server other than vLLM gives no token ids
    token_ids: list[int] | None = None


class ServerPool:
    """Sends each request to the least busy server, and tries another one after a failure.

    A request is given up after `retries` more tries. If no server answers at all, it is tried for `patience` seconds.
    """

    def __init__(
        self,
        servers: Sequence[Server],
        verifier: str,
        options: dict[str, Any],
        retries: int,
        timeout: float,
        say: Say,
        patience: float = 0,
    ) -> None:
        self.options, self.retries, self.timeout, self.patience = options, retries, timeout, patience
        deadline = time.monotonic() + patience
        for server in (server for server in servers if patience and not server.is_up("/v1/models")):
            say(f"Waiting up to {patience:,.0f} seconds for the server at {server.url}")
            while time.monotonic() < deadline and not server.is_up("/v1/models"):
                time.sleep(1)
        live = [server for server in servers if not patience or server.is_up("/v1/models")] or servers
        for server in (server for server in servers if server not in live):
            say(f"Warning: {server.url} does not answer, so the run goes on with the other servers.")
        self.models = {server: server.model(verifier) for server in live}
        for server, model in self.models.items():
            if model.rstrip("/").rpartition("/")[2] != verifier.rpartition("/")[2]:
                say(f"Warning: {server.url} calls its model '{model}'. Make sure that it is {verifier}.")
        self.lock, self.in_flight, self.failed_at = threading.Lock(), Counter[Server](), dict[Server, float]()
        self.give_up = threading.Event()  # once it is set, a request that fails is not tried again

    def only(self, server: Server) -> "ServerPool":
        alone = copy(self)
        alone.models = {server: self.models[server]}
        return alone

    def ask(self, body: dict[str, Any]) -> Written:
        return self.retried(lambda server: self._send(server, self.options | body))

    def retried(self, send: Callable[[Server], T]) -> T:
        """Raises `BadRow` if the fault is the request's, and `ServerLost` if no server answers any more."""
        attempt, down_since = 0, None
        while True:
            with self.lock:
                server = min(self.models, key=self._load)
                self.in_flight[server] += 1
            try:
                return send(server)
            except openai.APIStatusError as error:
                if error.status_code < 500 and error.status_code not in SERVER_STATUSES:
                    raise BadRow("the server refused it", first_line(error)[:500]) from None
                failure, self.failed_at[server] = first_line(error), time.monotonic()
            except (openai.APIError, ValueError, LookupError, TypeError, AttributeError) as error:
                failure, self.failed_at[server] = first_line(error), time.monotonic()
            finally:
                with self.lock:
                    self.in_flight[server] -= 1
            attempt += 1
            is_last = attempt > self.retries or self.give_up.is_set()
            if (is_last or self.patience) and not any(server.is_up("/v1/models") for server in self.models):
                down_since = down_since or time.monotonic()
                if self.give_up.is_set() or time.monotonic() - down_since >= self.patience:
                    raise ServerLost(f"{server.failure('no longer answers.')}\nRun the same command again to go on.")
                attempt = 0  # those tries say nothing of the request
                self.give_up.wait(FIRST_PAUSE_SECONDS)
            elif is_last:
                raise BadRow(f"no answer in {attempt} tries", failure[:500])
            elif (rounds := attempt / len(self.models)) >= 1:
                self.give_up.wait(min(FIRST_PAUSE_SECONDS * 2 ** min(rounds - 1, 16), LONGEST_PAUSE_SECONDS))

    def _load(self, server: Server) -> tuple[float, int]:
        """A server that has just failed comes last."""
        failed_at = self.failed_at.get(server, -float("inf"))
        return max(0.0, failed_at + LONGEST_PAUSE_SECONDS - time.monotonic()), self.in_flight[server]

    def _send(self, server: Server, body: dict[str, Any]) -> Written:
        try:
            create = server.client.chat.completions.create
            completion = create(model=self.models[server], messages=[], extra_body=body, timeout=self.timeout)
        except openai.BadRequestError as error:
            if "tools" in body and "tool_choice" not in body and re.search("tool.choice", error.message):
                # Without a tool parser, the tools still go into the prompt, and a call comes back as text.
                return self._send(server, body | {"tool_choice": "none"})
            if "max_tokens" in body and re.search("max_tokens|max_completion_tokens|context length", error.message):
                # The prompt leaves less room than `max_tokens`. Without it, the server uses the room that is left.
                return self._send(server, {key: value for key, value in body.items() if key != "max_tokens"})
            raise
        if path := (getattr(completion, "kv_transfer_params", None) or {}).get("hidden_states_path"):
            discard(path, server)
        choice = completion.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise ValueError(f"the server broke off its answer: {choice.finish_reason}")
        # An answer that one of the request's `stop` texts has ended has no stop token, like one that is cut short.
        by_text = isinstance(getattr(choice, "stop_reason", None), str)
        ids = getattr(completion, "prompt_token_ids", None), getattr(choice, "token_ids", None)
        return Written(choice.message.model_dump(warnings=False), "length" if by_text else choice.finish_reason, *ids)
