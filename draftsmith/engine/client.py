"""Chat requests to one server, timed as a streaming user sees them."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import openai

from draftsmith.engine.server import Server
from draftsmith.errors import first_line

STREAM_SECONDS = 900


@dataclass(frozen=True)
class Reply:
    text: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    error: str | None = None
    is_refused: bool = False  # the error is the request's fault, and would come again

    @property
    def seconds_per_token(self) -> float | None:
        """The mean time between the tokens after the first."""
        if self.output_tokens <= 1:
            return None
        return (self.seconds - self.first_token_seconds) / (self.output_tokens - 1)


class Client:
    def __init__(self, server: Server, options: dict[str, Any]) -> None:
        self.server = server
        self.options = options
        self.model = next(iter(server.models()))
        self.api = openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key=server.key,
            default_headers={"Authorization": server.headers["authorization"]},
            max_retries=0,
            timeout=STREAM_SECONDS,
            http_client=openai.DefaultHttpxClient(proxy=server.proxy, trust_env=False, verify=server.certificates),
        )

    def send_all(self, bodies: Sequence[dict[str, Any]], concurrency: int) -> list[Reply]:
        """The requests share the prefix cache as in real traffic, but none finds a copy of itself there.

        vLLM shares no cache entries between salts, so each call, and each repeat of a request, gets a new salt.
        """
        call = uuid.uuid4().hex
        repeats = Counter[int]()
        salted = []
        for body in bodies:
            salted.append(body | {"cache_salt": f"{call}-{repeats[id(body)]}"})
            repeats[id(body)] += 1
        pool = ThreadPoolExecutor(concurrency)
        try:
            replies = list(pool.map(self._send, salted))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if any(reply.error for reply in replies) and not self.server.is_up():
            raise self.server.failure("died during the evaluation.")
        return replies

    def _send(self, body: dict[str, Any]) -> Reply:
        extra = self.options | body
        template_kwargs = self.options.get("chat_template_kwargs")
        if template_kwargs:
            extra["chat_template_kwargs"] = template_kwargs | body.get("chat_template_kwargs", {})
        if "tools" in body:
            # "none" still puts the tools into the prompt, and needs no tool parser on the server.
            extra["tool_choice"] = "none"

        pieces = []
        usage = None
        first_token_at = None
        start = time.perf_counter()
        try:
            streamed: Any = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": extra}
            for chunk in self.api.chat.completions.create(model=self.model, messages=[], **streamed):
                for choice in chunk.choices:
                    # vLLM sends the opening chunk together with the first token.
                    first_token_at = first_token_at or time.perf_counter()
                    pieces += [getattr(choice.delta, "reasoning", None) or "", choice.delta.content or ""]
                usage = chunk.usage or usage
        except Exception as error:  # a stream that breaks off raises whatever the transport raises
            return Reply(error=first_line(error), is_refused=isinstance(error, openai.BadRequestError))
        if usage is None or first_token_at is None:
            return Reply(error="the reply broke off")
        seconds = time.perf_counter() - start
        return Reply("".join(pieces), usage.prompt_tokens, usage.completion_tokens, first_token_at - start, seconds)
