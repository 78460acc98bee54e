"""What is measured on one server."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from draftsmith.data.conversation import Conversation
from draftsmith.data.prompts import Script, play
from draftsmith.errors import UserError
from draftsmith.scoring.counters import Counters
from draftsmith.serving.client import Client, Reply
from draftsmith.serving.messages import request_body

LENGTH_BOUNDS = (128, 512, 2048, 8192, 32768)


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    category: str
    first_reply: Reply  # the verifier's, without a head

    @property
    def length_group(self) -> str:
        bound = next((bound for bound in LENGTH_BOUNDS if self.first_reply.prompt_tokens <= bound), None)
        return f"up to {bound:,}" if bound else f"over {LENGTH_BOUNDS[-1]:,}"


@dataclass(frozen=True)
class Pass:
    """All requests, once. The first replies are the requests', in order; any further ones only keep up the load."""

    replies: list[Reply]
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(reply.output_tokens for reply in self.replies) / self.seconds


def settle_requests(client: Client, scripts: Sequence[Script], concurrency: int) -> tuple[list[Request], list[str]]:
    """Play the scripts once, so that every server gets the same later turns. Also returns the refusals."""
    requests, refused = [], []

    def send(asked: dict[int, Conversation]) -> dict[int, str]:
        bodies, texts = [request_body(request, scripts[n].image_root) for n, request in asked.items()], {}
        for number, body, reply in zip(asked, bodies, client.send_all(bodies, concurrency), strict=True):
            if reply.error:
                refused.append(f"{scripts[number].place}: {reply.error}")
            else:
                requests.append(Request(body, scripts[number].category, reply))
                texts[number] = reply.text
        return texts

    play(scripts, send)
    if not requests:
        raise UserError(f"The server refused every prompt, such as {refused[0]}")
    return sorted(requests, key=lambda request: request.first_reply.prompt_tokens), refused


def count_acceptance(client: Client, requests: Sequence[Request], concurrency: int) -> dict[tuple[str, str], Counters]:
    """By (category, length group). vLLM's counters are the whole server's, so each group is sent by itself."""
    groups = defaultdict(list)
    for request in requests:
        groups[request.category, request.length_group].append(request.body)
    counted, before = {}, head_counters(client)
    for group, bodies in groups.items():
        # A failed request would leave this draft length with other prompts than the rest.
        if errors := [reply.error for reply in client.send_all(bodies, concurrency) if reply.error]:
            raise client.server.failure(f"failed a request that the verifier alone had served: {errors[0]}")
        after = head_counters(client)
        counted[group], before = after - before, after
    return counted


def head_counters(client: Client) -> Counters:
    if (counters := client.server.counters()) is None:
        raise client.server.failure(
            "reports no speculative decoding. Start it with the head, and without --disable-log-stats."
        )
    return counters


def time_passes(client: Client, requests: Sequence[Request], concurrency: int, repeats: int) -> list[Pass]:
    bodies = list(islice(cycle(request.body for request in requests), max(len(requests), concurrency)))
    client.send_all(bodies[:concurrency], concurrency)  # warms up this batch size
    passes = []
    for _ in range(repeats):
        start = time.perf_counter()
        replies = client.send_all(bodies, concurrency)
        passes.append(Pass(replies, time.perf_counter() - start))
        if all(reply.error for reply in replies):
            raise client.server.failure(f"failed every request: {replies[0].error}")
    return passes
