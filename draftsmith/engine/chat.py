"""Asking servers for the verifier's answers, hundreds at a time.

This uses asyncio and aiohttp, because with threads and the openai client a request takes several times as much CPU.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from pydantic_core import PydanticSerializationError, to_json

from draftsmith.data.read.rows import BadRow
from draftsmith.engine.capture import discard
from draftsmith.engine.pool import FAILURES, Attempts, ServerPool
from draftsmith.engine.replies import Completion
from draftsmith.engine.server import ErrorStatus, Server, extend_reply
from draftsmith.errors import first_line

IDLE_SECONDS = 2  # vLLM closes a connection after 5, and a request that was sent just then would fail


class Written(NamedTuple):
    """One answer of the verifier."""

    message: dict[str, Any]
    finish_reason: str | None
    prompt_ids: list[int] | None = None  # a server other than vLLM gives no token ids
    token_ids: list[int] | None = None
    token_count: int = 0
    server_url: str | None = None  # None if transformers wrote it


@dataclass(frozen=True)
class ChatClient:
    """Asks its own server, and the pool's others only where that one fails."""

    pool: ServerPool
    server: Server
    options: dict[str, Any]  # for every request
    session: aiohttp.ClientSession

    async def ask(self, body: dict[str, Any]) -> Written:
        attempts = Attempts(self.pool, preferred=self.server)
        while True:
            try:
                with attempts.next_server() as server:
                    return await self._send(server, {"model": self.pool.models[server]} | self.options | body)
            except FAILURES as error:
                pause = await asyncio.to_thread(attempts.pause_after, server, error)
                await asyncio.sleep(pause)

    async def _send(self, server: Server, body: dict[str, Any]) -> Written:
        try:
            content = to_json(body)
        except PydanticSerializationError as error:
            raise BadRow("it cannot be sent as JSON", first_line(error)) from None
        async with self.session.post(f"{server.url}/v1/chat/completions", data=content) as response:
            reply = bytearray()
            async for piece in response.content.iter_any():
                extend_reply(reply, piece)
        if not response.ok:
            error_status = ErrorStatus(response.status, bytes(reply))
            easier = _easier_request(body, error_status)
            if easier:
                return await self._send(server, easier)
            raise error_status
        completion = Completion.model_validate_json(reply)
        if completion.states_file:
            await asyncio.to_thread(discard, completion.states_file, server)
        return _written(completion, server)


@asynccontextmanager
async def chat_client(
    pool: ServerPool, server: Server, options: dict[str, Any], timeout: float
) -> AsyncIterator[ChatClient]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=server.certificates),
        headers=server.headers,
        timeout=aiohttp.ClientTimeout(total=timeout),
        proxy=server.proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield ChatClient(pool, server, options, session)


def _easier_request(body: dict[str, Any], refusal: ErrorStatus) -> dict[str, Any] | None:
    """A changed request that avoids the server's reason for refusing this one, or None if we know of none."""
    if refusal.status != 400:
        return None
    if "tools" in body and "tool_choice" not in body and re.search("tool.choice", str(refusal)):
        # Without a tool parser, the tools still go into the prompt, and a call comes back as text.
        return body | {"tool_choice": "none"}
    if "max_tokens" in body and re.search("max_tokens|max_completion_tokens|context length", str(refusal)):
        # The prompt leaves less room than `max_tokens`. Without it, the server uses the room that is left.
        return {key: value for key, value in body.items() if key != "max_tokens"}
    return None


def _written(completion: Completion, server: Server) -> Written:
    choice = completion.choices[0]
    if choice.finish_reason == "content_filter":
        raise BadRow("a filter has cut off the verifier's answer")
    if choice.finish_reason not in ("stop", "length", "repetition", "tool_calls", "function_call"):
        raise ValueError(f"the server broke off its answer: its finish_reason is {choice.finish_reason!r:.40}")
    # A loop and a request's own `stop` texts end an answer without a stop token, as the length limit does.
    is_cut_short = isinstance(choice.stop_reason, str) or choice.finish_reason == "repetition"
    finish_reason = "length" if is_cut_short else choice.finish_reason
    count = len(choice.token_ids or ())
    if not count and completion.usage:
        count = completion.usage.completion_tokens or 0
    return Written(choice.message, finish_reason, completion.prompt_token_ids, choice.token_ids, count, server.url)
