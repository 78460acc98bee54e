"""Answers from one or several OpenAI-compatible servers, which may fail or stall."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import openai

from draftsmith.data.rows import BadRow
from draftsmith.errors import UserError, first_line
from draftsmith.serving.messages import request_body
from draftsmith.serving.rewrite import Rewrite
from draftsmith.serving.server import Server

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 30.0
SERVER_STATUSES = (401, 403, 404, 408, 409, 429)  # like those from 500 on, these are no fault of the request


class Fleet:
    def __init__(
        self,
        servers: Sequence[Server],
        verifier: str,
        options: dict[str, Any],
        retries: int,
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self.options, self.retries, self.timeout = options, retries, timeout
        self.models = {server: server.model(verifier) for server in servers}
        for server, model in self.models.items():
            if model.rstrip("/").rpartition("/")[2] != verifier.rpartition("/")[2]:
                say(f"Warning: {server.url} calls its model '{model}'. Make sure that it is {verifier}.")
        self.lock, self.in_flight, self.failed_at = threading.Lock(), Counter[Server](), dict[Server, float]()

    def complete(self, rewrites: Sequence[Rewrite]) -> dict[Rewrite, BadRow]:
        """Answer all turns, and return what went wrong."""
        problems = {}
        for rewrite in rewrites:
            try:
                while rewrite.waiting:
                    rewrite.accept(*self._ask(request_body(rewrite.request, rewrite.script.image_root)))
            except BadRow as problem:
                problems[rewrite] = problem
        return problems

    def _ask(self, body: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        for attempt in range(self.retries + 1):
            if (rounds := attempt / len(self.models)) >= 1:
                time.sleep(min(FIRST_PAUSE_SECONDS * 2 ** min(rounds - 1, 16), LONGEST_PAUSE_SECONDS))
            with self.lock:
                server = min(self.models, key=self._burden)
                self.in_flight[server] += 1
            try:
                return self._send(server, self.options | body)
            except openai.APIStatusError as error:
                if error.status_code < 500 and error.status_code not in SERVER_STATUSES:
                    raise BadRow("the server refused it", first_line(error)[:500]) from None
                failure, self.failed_at[server] = first_line(error), time.monotonic()
            except (openai.APIError, ValueError, LookupError, TypeError, AttributeError) as error:
                failure, self.failed_at[server] = first_line(error), time.monotonic()
            finally:
                with self.lock:
                    self.in_flight[server] -= 1
        if not any(server.is_up("/v1/models") for server in self.models):
            raise UserError(f"{server.failure('no longer answers.')}\nRun the same command again to go on.")
        raise BadRow(f"no answer in {self.retries + 1} tries", failure[:500])

    def _burden(self, server: Server) -> tuple[float, int]:
        """A server that has just failed comes last."""
        failed_at = self.failed_at.get(server, -float("inf"))
        return max(0.0, failed_at + LONGEST_PAUSE_SECONDS - time.monotonic()), self.in_flight[server]

    def _send(self, server: Server, body: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        try:
            completion = server.client.chat.completions.create(
                model=self.models[server], messages=[], extra_body=body, timeout=self.timeout
            )
        except openai.BadRequestError as error:
            if "tools" in body and "tool_choice" not in body and re.search("tool.choice", error.message):
                # Without a tool parser, the tools still go into the prompt, and a call comes back as text.
                return self._send(server, body | {"tool_choice": "none"})
            if "max_tokens" in body and re.search("max_tokens|max_completion_tokens|context length", error.message):
                # The prompt leaves less room than that, and a server fills what there is.
                return self._send(server, {key: value for key, value in body.items() if key != "max_tokens"})
            raise
        choice = completion.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise ValueError(f"the server broke off its answer: {choice.finish_reason}")
        return choice.message.model_dump(warnings=False), choice.finish_reason
